"""Call: all that one of our operators needs to know besides its tensors.

Graphs and packages hold it as JSON, which cpp/src/operators.cpp reads too.
"""

import collections
import functools
from typing import Any, TypeVar

import msgspec

from torchplan.candidates import OPERATIONS
from torchplan.common.shapes import Layout
from torchplan.errors import UsageError, suggest
from torchplan.nouns.operation import Operation, Options
from torchplan.nouns.problem import Direction

FORMAT = 1  # raise it when a package would be misread

_T = TypeVar("_T")


class Norm(msgspec.Struct, frozen=True):
    """(x - mean) / sqrt(variance + epsilon) * weight + bias, with the vectors that it names."""

    vectors: tuple[str, ...]
    epsilon: float = 0.0


class Stage(msgspec.Struct, frozen=True, omit_defaults=True):
    """Pointwise work on one side of a kernel. A residual comes between norms and activation."""

    norms: tuple[Norm, ...] = ()
    activation: str = ""
    low: float | None = None  # a clamp's limits, or a leaky ReLU's slope
    high: float | None = None

    @property
    def vectors(self) -> int:
        return sum(len(norm.vectors) for norm in self.norms)

    def __bool__(self) -> bool:
        return bool(self.norms or self.activation)


class Call(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    op: str
    options: tuple[Any, ...] | dict[str, Any] = ()
    format: int = 0
    candidate: str = ""  # if no layer's plan picks one
    or_stock: bool = False  # runs the sizes that the candidate refuses
    direction: Direction = "forward"
    layout: Layout = "contiguous"  # of the result that stock PyTorch gives
    changing: bool = False  # the weight is computed, or being trained
    bias: bool = False  # for a gradient: whether the forward call had one
    indices: bool = False  # the backward pass wants them, though the caller does not

    # For a joint operation: each operand that is not a tensor, and the role of each that is.
    operands: tuple[str | float | None, ...] = ()
    dense: bool = False  # its results are contiguous, whatever stock's are

    held: bool = False  # a chain's result is channels_last
    schedule: tuple[int, bool] | None = None  # the one that was timed

    # Only release 0.1 wrote these.
    may_hold: bool = False
    may_fuse: bool = False
    before: Stage = Stage()
    after: Stage = Stage()
    kernel: str = ""

    @property
    def operation(self) -> Operation[Any]:
        return OPERATIONS[self.op]

    @property
    def result_layout(self) -> Layout:
        return "channels_last" if self.held else self.layout

    def split(self, tensors: list[_T]) -> tuple[list[_T], list[_T]]:
        """A chain's parts, and the vectors that its norms name."""
        parts = len(tensors) - self.before.vectors - self.after.vectors
        if parts < 1:
            raise UsageError("A chain needs an input, and then each vector that its norms name.")
        return tensors[:parts], tensors[parts:]

    def decoded_options(self) -> Options:
        options = self.options
        if isinstance(options, dict):
            return _record(tuple(options))(*map(_tuples, options.values()))
        return _tuples(options)

    def but(self, **changes: Any) -> "Call":
        return msgspec.structs.replace(self, **changes)

    def text(self) -> str:
        return msgspec.json.encode(self.but(format=FORMAT)).decode()


def encoded_options(options: Any) -> tuple[Any, ...] | dict[str, Any]:
    """Symbolic numbers become the plain ones that they stand for."""
    values = constant(options)
    return (
        dict(zip(options._fields, values, strict=True)) if hasattr(options, "_fields") else values
    )


def constant(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(constant, value))
    plain = {"SymInt": int, "SymFloat": float, "SymBool": bool}.get(type(value).__name__)
    return plain(value) if plain else value


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Call:
    try:
        call = msgspec.json.decode(text, type=Call)
    except msgspec.DecodeError as error:
        raise UsageError(
            f"A torchplan operator cannot read its call {text[:200]!r}: {error}. If it comes from "
            "a package, export the model again."
        ) from None
    if call.op not in OPERATIONS:
        raise UsageError(f"There is no operation {call.op!r}.{suggest(call.op, OPERATIONS)}")
    return call


@functools.cache
def _record(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Options", fields)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, tuple | list) else value
