"""Our Winograd kernels: F(2,3), F(4,3) and F(6,3) do 2.25, 4 and 5.06 times fewer products."""

from collections.abc import Iterator

from torchplan.candidate import needs
from torchplan.candidates.conv.native import NativeCandidate, geometry_of, mirrored
from torchplan.candidates.conv.problem import ConvProblem, needs_ones
from torchplan.native.conv import Blocking, Filters, Geometry, NativeConv, Schedule
from torchplan.problem import Direction, Layout
from torchplan.units import format_option, format_shape

_GRADIENT_BYTES = 3 << 20  # the most that a gradient's transformed tiles may take, for each thread
_SHARED_GRADIENT_BYTES = 8 << 20  # and for all, where the order of sums must not depend on them
_GRADIENT_TILES = {Blocking.LARGE: 64, Blocking.SMALL: 24, Blocking.SHARED: 128}
_MOST_TAPS = 15
_FEWEST_TILES = 9
_STEM_CHANNELS = 32

_SCHEDULES = {"large": Blocking.LARGE, "small": Blocking.SMALL, "shared": Blocking.SHARED}


def count_tiles(geometry: Geometry, side: int) -> int:
    height = side if geometry.filter[0] > 1 else 1
    return geometry.batch * -(-geometry.output[0] // height) * -(-geometry.output[1] // side)


class Winograd(NativeCandidate):
    def __init__(self, tile: int, schedule: str) -> None:
        self.name = f"winograd.f{tile}.{schedule}"
        self._tile, self._blocking = tile, _SCHEDULES[schedule]

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        yield from self._filter_refusals(problem)
        yield from needs_ones(problem, "stride", "dilation", "groups")

    def _filter_refusals(self, problem: ConvProblem) -> Iterator[str]:
        if problem.in_2d().filter[-2:] not in ((3, 3), (1, 3)):
            wanted = format_shape((*problem.filter[:-2], *[3] * min(problem.rank, 2)))
            yield f"needs a {wanted} filter, got {format_shape(problem.filter)}"

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        geometry = geometry_of(problem)
        tiles, points = count_tiles(geometry, self._tile), (self._tile + 2) ** 2
        if self._tile > 2 and problem.rank == 2 and tiles * points >= 16 * count_tiles(geometry, 2):
            return "on so small an image, smaller tiles need no more products"
        return ""

    def _kernel(self, geometry: Geometry) -> str:
        return f"winograd{self._tile}" + "_row" * (geometry.filter[0] == 1)

    def convolution(self, problem: ConvProblem, geometry: Geometry, layout: Layout) -> NativeConv:
        kernel = self._kernel(geometry)
        if problem.scatters:
            filters = Filters.REVERSED | Filters.EXCHANGED
            return NativeConv(kernel, mirrored(geometry), self._blocking, layout, filters)
        return NativeConv(kernel, geometry, self._blocking, layout)

    def gradient(self, problem: ConvProblem, geometry: Geometry) -> tuple[str, Schedule]:
        shared = self._blocking is Blocking.SHARED
        channels = geometry.in_channels + geometry.out_channels + 32
        room = (_SHARED_GRADIENT_BYTES if shared else _GRADIENT_BYTES) // (
            4 * (self._tile + 2) ** 2
        )
        block = min(_GRADIENT_TILES[self._blocking], room // channels)
        return self._kernel(geometry), Schedule(max(block, 1), shared)


class InParts(Winograd):
    """A larger filter as a sum of shifted 3x3 ones. A 5x5 takes 9 products, not 25."""

    directions = ("forward", "grad_input")

    def __init__(self, schedule: str) -> None:
        super().__init__(4, schedule)
        self.name = f"winograd.parts.{schedule}"

    def _filter_refusals(self, problem: ConvProblem) -> Iterator[str]:
        taps = problem.filter[-2:]
        if not 3 < max(taps) <= _MOST_TAPS:
            yield f"needs a filter with 4 to {_MOST_TAPS} taps on a side, got {format_shape(taps)}"


class _Special(NativeCandidate):
    """A kernel for one kind of 2-D filter. Its tiles have `side` outputs on a side."""

    ops = ("conv2d",)
    directions: tuple[Direction, ...] = ("forward",)
    variant: str
    kernel: str
    side: int
    taps: range
    stride: int

    def __init__(self, schedule: str) -> None:
        self.name, self._blocking = f"winograd.{self.variant}.{schedule}", _SCHEDULES[schedule]

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        if min(problem.filter) < self.taps[0] or max(problem.filter) > self.taps[-1]:
            wanted = " to ".join(map(str, sorted({self.taps[0], self.taps[-1]})))
            yield f"needs a filter with {wanted} taps on a side, got {format_shape(problem.filter)}"
        yield from needs("stride", str(self.stride), format_option(problem.stride))
        yield from needs_ones(problem, "dilation", "groups")

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        few = count_tiles(geometry_of(problem), self.side) < _FEWEST_TILES
        return "on so small an image, the time would go to reading its filters" if few else ""

    def convolution(self, problem: ConvProblem, geometry: Geometry, layout: Layout) -> NativeConv:
        return NativeConv(self.kernel, geometry, self._blocking, layout)


class FiveTaps(_Special):
    """F(4,5): 4 products for each output, not 25."""

    variant, kernel, side, taps, stride = "five", "winograd_five", 4, range(4, 6), 1


class Strided(_Special):
    """3x3 at stride 2: 5.06 products for each output, not 9."""

    variant, kernel, side, taps, stride = "strided", "winograd_strided", 4, range(3, 4), 2


class Stem(_Special):
    """A wide filter at stride 2 on a few channels: 16 or 10.2 products for each output, not 49."""

    variant, taps, stride = "stem", range(5, 9), 2

    def __init__(self, side: int) -> None:
        super().__init__("small")
        self.name, self.kernel = f"winograd.stem.f{side}", f"winograd{side}_stem"
        self.side = side

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        if problem.input[1] > _STEM_CHANNELS:
            yield f"needs at most {_STEM_CHANNELS} input channels, got {problem.input[1]}"


CANDIDATES = [
    *(Winograd(tile, schedule) for tile in (4, 2, 6) for schedule in _SCHEDULES),
    *(kind(schedule) for kind in (FiveTaps, Strided) for schedule in _SCHEDULES),
    *map(Stem, (3, 5)),
    *map(InParts, ("small", "shared")),
]
