"""Our kernels for one filter on each channel."""

from torchplan.candidates.conv.native import NativeCandidate
from torchplan.candidates.conv.problem import ConvProblem
from torchplan.native.conv import Geometry, Schedule


class Depthwise(NativeCandidate):
    def gradient(self, problem: ConvProblem, geometry: Geometry) -> tuple[str, Schedule]:
        return "depthwise", Schedule(1, shared=False)


CANDIDATES = [Depthwise("depthwise")]
