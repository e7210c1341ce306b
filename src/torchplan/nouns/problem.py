"""Problem: one operation in one direction, described without tensors."""

import math
from typing import Literal, TypeVar

import msgspec

from torchplan.common.shapes import Layout, Shape
from torchplan.common.units import format_shape

# "backward" is forward and backward together, for operations whose backward pass depends on what
# their forward pass saved.
Direction = Literal["forward", "grad_input", "grad_weight", "backward"]

DIRECTIONS: tuple[Direction, ...] = ("forward", "grad_input", "grad_weight", "backward")

GRADIENTS: tuple[Direction, ...] = ("grad_input", "grad_weight")

_Self = TypeVar("_Self", bound="Problem")


class Problem(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """What every operation's problems share. Each operation adds its own fields.

    Defaults are left out of plan files, so changing one changes the file format.
    """

    op: str
    direction: Direction
    device: str
    dtype: str
    input: Shape
    layout: Layout = "contiguous"  # of the result that stock PyTorch gives
    changing_weights: bool = False  # they are computed or being trained: no use keeping them packed

    @property
    def itemsize(self) -> int:
        return {"float64": 8, "float16": 2, "bfloat16": 2}.get(self.dtype, 4)

    @property
    def packs_in_each_call(self) -> bool:
        """To see whether weights on a GPU have changed, the host would have to wait for it."""
        return self.changing_weights or self.device != "cpu"

    def is_valid(self) -> bool:
        """Whether stock PyTorch accepts these sizes."""
        return min(self.input, default=0) >= 0

    def work(self) -> float:
        """Arithmetic operations by the definition, where there are far more than elements."""
        return 0.0

    def details(self) -> str:
        """The operation's own fields in a few words."""
        return ""

    def towards(self: _Self, direction: Direction) -> _Self:
        return msgspec.structs.replace(self, direction=direction)

    def general(self) -> "Problem":
        """The problem that such a call poses. An older plan may name sizes that it leaves open."""
        return self

    def resized(self, *shapes: Shape) -> "Problem":
        """The same call on operands of these shapes, weights apart."""
        return msgspec.structs.replace(self, input=shapes[0])

    def sizeless(self) -> "Problem":
        """What this problem shares with the same call on an input of another size."""
        return msgspec.structs.replace(self, input=(0,) * len(self.input), layout="contiguous")

    def distance(self, other: "Problem") -> float:
        """How far apart the sizes are, given equal `sizeless` forms."""
        pairs = zip(self.input, other.input, strict=True)
        return sum(abs(math.log((a + 1) / (b + 1))) for a, b in pairs)

    def describe(self) -> str:
        dtype = "" if self.dtype == "float32" else self.dtype
        device = "" if self.device == "cpu" else self.device
        return " ".join(filter(None, [format_shape(self.input), self.details(), dtype, device]))

    def __str__(self) -> str:
        return f"{self.op} {self.direction} {self.describe()}"
