"""Our Winograd kernels: F(2,3), F(4,3) and F(6,3) do 2.25, 4 and 5.06 times fewer products."""

from torchplan.candidates.conv.native import NativeCandidate, geometry_of
from torchplan.candidates.conv.problem import ConvProblem
from torchplan.common.shapes import Layout
from torchplan.native.conv import Geometry, Schedule
from torchplan.nouns.problem import Direction

_GRADIENT_BYTES = 3 << 20  # the most that a gradient's transformed tiles may take, for each thread
_SHARED_GRADIENT_BYTES = 8 << 20  # and for all, where the order of sums must not depend on them
_GRADIENT_TILES = {"large": 64, "small": 24, "shared": 128}
_FEWEST_TILES = 9


def count_tiles(geometry: Geometry, side: int) -> int:
    height = side if geometry.filter[0] > 1 else 1
    return geometry.batch * -(-geometry.output[0] // height) * -(-geometry.output[1] // side)


class Winograd(NativeCandidate):
    def __init__(self, tile: int, schedule: str) -> None:
        self.name = f"winograd.f{tile}.{schedule}"
        self._tile, self._schedule = tile, schedule

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        geometry = geometry_of(problem)
        tiles, points = count_tiles(geometry, self._tile), (self._tile + 2) ** 2
        if self._tile > 2 and problem.rank == 2 and tiles * points >= 16 * count_tiles(geometry, 2):
            return "on so small an image, smaller tiles need no more products"
        return ""

    def gradient(self, problem: ConvProblem, geometry: Geometry) -> tuple[str, Schedule]:
        shared = self._schedule == "shared"
        channels = geometry.in_channels + geometry.out_channels + 32
        room = (_SHARED_GRADIENT_BYTES if shared else _GRADIENT_BYTES) // (
            4 * (self._tile + 2) ** 2
        )
        block = min(_GRADIENT_TILES[self._schedule], room // channels)
        return self.recipe(problem, geometry).kernel, Schedule(max(block, 1), shared)


class InParts(Winograd):
    """A larger filter as a sum of shifted 3x3 ones. A 5x5 takes 9 products, not 25."""

    directions = ("forward", "grad_input")

    def __init__(self, schedule: str) -> None:
        super().__init__(4, schedule)
        self.name = f"winograd.parts.{schedule}"


class Special(NativeCandidate):
    """A kernel for one kind of 2-D filter. Its tiles have `side` outputs on a side."""

    ops = ("conv2d",)
    directions: tuple[Direction, ...] = ("forward",)

    def __init__(self, variant: str, side: int) -> None:
        self.name, self._side = f"winograd.{variant}", side

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        few = count_tiles(geometry_of(problem), self._side) < _FEWEST_TILES
        return "on so small an image, the time would go to reading its filters" if few else ""


CANDIDATES = [
    *(Winograd(tile, schedule) for tile in (4, 2, 6) for schedule in _GRADIENT_TILES),
    # F(4,5) has 4 products for each output, not 25. A 3x3 at stride 2 has 5.06, not 9.
    *(Special(f"{kind}.{it}", 4) for kind in ("five", "strided") for it in _GRADIENT_TILES),
    # A wide filter at stride 2 on a few channels has 16 or 10.2, not 49.
    *(Special(f"stem.f{side}", side) for side in (3, 5)),
    *map(InParts, ("small", "shared")),
]
