"""The shape of an attention call."""

import math

import msgspec

from torchplan.common.shapes import Shape
from torchplan.nouns.problem import Problem

ANY_LENGTH = 0
_LONG_CACHE = 4096  # keys, for which memory is given where there may be any number


class AttentionProblem(Problem, frozen=True, kw_only=True):
    """The operands are query, key, value, mask, the dropout probability and the scale.

    `input` is the query's shape. The key has it too, but for its length and perhaps fewer heads.
    For a single query that length is ANY_LENGTH, so that all steps of decoding are one problem.
    """

    key: Shape
    value_size: int
    mask: str = ""  # "bool", "float", or "learnt" if it needs a gradient
    causal: bool = False
    dropout: bool = False
    stock: str = "aten.math"  # what stock PyTorch picks, given the strides and the user's flags

    @property
    def keys(self) -> int:
        """For estimates. Only the operands are sure to have the real number."""
        return self.key[-2] or _LONG_CACHE

    @property
    def scores(self) -> Shape:
        return (*self.input[:-1], self.keys)

    @property
    def repeats(self) -> int:
        """How many query heads share a key head."""
        return math.prod(self.input[:-2]) // math.prod(self.key[:-2])

    def elements(self) -> int:
        rows = math.prod(self.input[:-1]) + math.prod(self.key[:-2]) * self.keys
        masks = math.prod(self.scores) * (self.mask in ("float", "learnt"))
        return rows * (self.input[-1] + self.value_size) + masks

    def is_valid(self) -> bool:
        query, key = self.input, self.key
        if len(query) < 2 or len(key) != len(query):
            return False
        least_keys = ANY_LENGTH if query[-2] == 1 else 1
        if key[-2] < least_keys or min(*key[:-2], key[-1], self.value_size) < 1:
            return False
        heads_fit = len(query) == 2 or query[-3] % key[-3] == 0
        alike = query[:-3] == key[:-3] and query[-1] == key[-1]
        return heads_fit and alike and not (self.mask and self.causal) and super().is_valid()

    def general(self) -> "AttentionProblem":
        if self.input[-2] != 1:
            return self
        return msgspec.structs.replace(self, key=(*self.key[:-2], ANY_LENGTH, self.key[-1]))

    def resized(self, *shapes: Shape) -> Problem:
        return msgspec.structs.replace(self, input=shapes[0], key=shapes[1]).general()

    def sizeless(self) -> Problem:
        return msgspec.structs.replace(super().sizeless(), key=self.key[-1:])

    def distance(self, other: Problem) -> float:
        assert isinstance(other, AttentionProblem)
        return super().distance(other) + abs(math.log(self.keys / other.keys))

    def details(self) -> str:
        length = self.key[-2] or "a cache"
        words = [f"over {length}", "masked" * bool(self.mask), "causal" * self.causal]
        return " ".join(filter(None, [*words, "dropout" * self.dropout]))
