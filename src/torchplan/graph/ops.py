"""The operations that the executor has. readers.py finds them in torch calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Node

from torchplan.common.shapes import Shape
from torchplan.graph.functions import Arguments
from torchplan.graph.sizes import Dims
from torchplan.native.pointwise import Activation

CACHE = "cache"  # a key of a node's meta: it adds positions to keys or values that the caller keeps


@dataclass(eq=False)
class Value:
    """A tensor in a graph. Nothing writes to it."""

    node: Node
    shape: Dims
    constant: bool = False  # it is a weight, or is computed from weights alone


@dataclass(eq=False)
class Op:
    input: Value
    result: Value = field(init=False)

    def operands(self) -> Iterator[Value]:
        """Those that it reads in every call."""
        yield self.input


@dataclass(eq=False)
class Planned(Op):
    """A call whose kernel the plan chooses."""

    weight: Value | None = None
    bias: Value | None = None
    axis: int = 1  # of the channels


@dataclass(eq=False, kw_only=True)
class Attend(Planned):
    """The input is the query."""

    key: Value
    value: Value
    mask: Value | None
    causal: bool
    scale: float

    def operands(self) -> Iterator[Value]:
        yield from filter(None, (self.input, self.key, self.value, self.mask))


@dataclass(eq=False)
class Rotate(Op):
    cosines: Value
    sines: Value

    def operands(self) -> Iterator[Value]:
        yield from (self.input, self.cosines, self.sines)


@dataclass(eq=False)
class Affine(Op):
    """input * scale + shift, where `fold` makes both from the vectors, which lie along `axis`."""

    name: str
    fold: Callable[..., tuple[Any, Any]]
    vectors: tuple[Value | None, ...] = ()
    axis: int | None = None


@dataclass(eq=False, kw_only=True)
class BatchNorm(Affine):
    """The vectors are the running mean and variance, the weight and the bias."""

    epsilon: float
    training: bool = False  # it takes the batch's moments, so it cannot be folded
    momentum: float = 0.0


@dataclass(eq=False)
class Dropout(Op):
    """Only a graph for training has it."""

    rate: float


@dataclass(eq=False)
class Activate(Op):
    activation: Activation


COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE = range(5)  # csrc/core.h's Arithmetic


@dataclass(eq=False)
class Arithmetic(Op):
    other: Value
    kind: int

    def operands(self) -> Iterator[Value]:
        yield from (self.input, self.other)


@dataclass(eq=False)
class Cat(Op):
    """Of images, along the channels."""

    parts: list[Value]

    def operands(self) -> Iterator[Value]:
        yield from self.parts


@dataclass(eq=False)
class Shuffle(Cat):
    """The same, then a channel shuffle. There is a part for each group, or one for all."""

    groups: int


@dataclass(eq=False)
class Join(Op):
    """Any other concatenation."""

    parts: list[Value]
    axis: int

    def operands(self) -> Iterator[Value]:
        yield from self.parts


class Reshape(Op):
    """The same elements in the same order."""


@dataclass(eq=False)
class Select(Op):
    """A view that any strides allow, or a tuple of them. `order` is a permutation's."""

    apply: Callable[[Any], Any]
    order: Shape | None = None


class Mean(Op):
    """Over the pixels of each image."""


@dataclass(eq=False)
class Pad(Op):
    amounts: Shape  # left, right, top, bottom
    mode: str


@dataclass(eq=False)
class Resize(Op):
    along: Callable[[Tensor, int], Tensor]  # the same call on an image that has only one axis
    repeats: bool = False  # each pixel a whole number of times, so a longer image starts alike


@dataclass(eq=False)
class LayerNorm(Op):
    weight: Value | None
    bias: Value | None
    epsilon: float
    centres: bool = True


@dataclass(eq=False)
class Function(Op):
    """A row of functions.py."""

    kernel: str
    arguments: Arguments


@dataclass(eq=False)
class Lookup(Op):
    """The input has the indices."""

    table: Value
