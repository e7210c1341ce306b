"""The shape of an interpolation."""

import msgspec

from torchplan.candidates.planewise import PlaneProblem
from torchplan.common.shapes import Shape
from torchplan.common.units import format_shape
from torchplan.nouns.problem import Problem

_RANKS = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "trilinear": (3,),
}


class InterpolateProblem(PlaneProblem, frozen=True, kw_only=True):
    size: Shape  # of the output
    mode: str
    scales: tuple[float, ...] = ()  # if they, and not the sizes, say where the samples fall
    align_corners: bool = False
    antialias: bool = False

    @property
    def output(self) -> Shape:
        return (*self.input[:2], *self.size)

    @property
    def is_nearest(self) -> bool:
        return self.mode.startswith("nearest")

    def is_valid(self) -> bool:
        return (
            self.rank in _RANKS.get(self.mode, ())
            and len(self.size) == self.rank
            and len(self.scales) in (0, self.rank)
            and min(self.size) >= 1
            and not (self.antialias and self.mode not in ("bilinear", "bicubic"))
            and super().is_valid()
        )

    def along(self, axis: int, planes: int) -> "InterpolateProblem":
        """Any axis is put last: with antialias, ATen is wrong on images of width 1."""
        ones = (1,) * (self.rank - 1)
        return msgspec.structs.replace(
            self,
            direction="forward",
            input=(1, planes, *ones, self.input[2 + axis]),
            size=(*ones, self.size[axis]),
            scales=self.scales and (*map(float, ones), self.scales[axis]),
        )

    def sizeless(self) -> Problem:
        return msgspec.structs.replace(super().sizeless(), size=())

    def details(self) -> str:
        return f"->{format_shape(self.size)} {self.mode}" + " antialias" * self.antialias
