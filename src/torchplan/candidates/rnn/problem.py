"""The shape of a recurrent layer."""

import msgspec

from torchplan.common.shapes import Shape
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.problem import Problem

NAMES = ("lstm", "gru", "rnn")
_GATES = {"lstm": 4, "gru": 3, "rnn": 1}


class RnnProblem(Problem, frozen=True, kw_only=True):
    """The operands are input, batch_sizes, h, c, the dropout probability, then the weights.

    batch_sizes is None unless the input is packed, and c is None except in an LSTM. The result is
    output and h, and c in an LSTM.
    """

    hidden: int
    layers: int = 1
    bidirectional: bool = False
    biases: bool = True
    projection: int = 0
    relu: bool = False  # in place of tanh, in a plain RNN
    batch_first: bool = False
    packed: int = 0  # the number of sequences, if they are packed
    uneven: bool = False  # and differ in length
    training: bool = False
    dropout: bool = False

    @property
    def batch(self) -> int:
        return self.packed or self.input[0 if self.batch_first else 1]

    @property
    def steps(self) -> int:
        """The length of the sequences, unless they are uneven."""
        return self.input[0] // self.packed if self.packed else self.input[self.batch_first]

    @property
    def ways(self) -> int:
        return 1 + self.bidirectional

    @property
    def width(self) -> int:
        """Of the output, for one way."""
        return self.projection or self.hidden

    def weight_shapes(self) -> list[Shape]:
        gates, shapes = _GATES[self.op] * self.hidden, list[Shape]()
        for layer in range(self.layers):
            features = self.ways * self.width if layer else self.input[-1]
            one: list[Shape] = [(gates, features), (gates, self.width)]
            one += [(gates,)] * (2 * self.biases)
            one += [(self.projection, self.hidden)] * bool(self.projection)
            shapes += one * self.ways
        return shapes

    def is_valid(self) -> bool:
        sized = min(self.hidden, self.layers) >= 1 and min(self.projection, self.packed) >= 0
        return sized and len(self.input) == (2 if self.packed else 3) and super().is_valid()

    def sizeless(self) -> Problem:
        return msgspec.structs.replace(super().sizeless(), packed=min(self.packed, 1))

    def details(self) -> str:
        words = [f"->{self.hidden}", f"x{self.layers}" * (self.layers > 1)]
        words += ["bidirectional" * self.bidirectional, "packed" * bool(self.packed)]
        words += [f"proj{self.projection}" * bool(self.projection), "dropout" * self.dropout]
        return " ".join(filter(None, words))


class RnnCandidate(Candidate[RnnProblem]):
    ops: tuple[str, ...] = NAMES
    directions = ("forward", "backward")
