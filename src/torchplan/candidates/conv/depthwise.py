"""Our kernels for one filter on each channel."""

from collections.abc import Iterator

from torchplan.candidate import needs
from torchplan.candidates.conv.native import NativeCandidate, mirrored
from torchplan.candidates.conv.problem import ConvProblem
from torchplan.native.conv import Blocking, Filters, Geometry, NativeConv, Schedule
from torchplan.problem import Layout

_BLOCKING = Blocking.LARGE  # which these kernels ignore


class Depthwise(NativeCandidate):
    name = "depthwise"

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        yield from needs("groups", problem.input[1], problem.groups)
        if problem.groups == problem.input[1]:
            yield from needs("output channels", problem.groups, problem.output[1])

    def convolution(self, problem: ConvProblem, geometry: Geometry, layout: Layout) -> NativeConv:
        if not problem.scatters:
            return NativeConv("depthwise", geometry, _BLOCKING, layout)
        if geometry.stride == (1, 1):
            return NativeConv("depthwise", mirrored(geometry), _BLOCKING, layout, Filters.REVERSED)
        return NativeConv("depthwise_transposed", geometry, _BLOCKING, layout)

    def gradient(self, problem: ConvProblem, geometry: Geometry) -> tuple[str, Schedule]:
        return "depthwise", Schedule(1, shared=False)


CANDIDATES = [Depthwise()]
