"""1x1 convolutions by one level of Strassen's algorithm, on pairs of neighbouring pixels.

Linear layers have a kernel of their own. Their rows are often independent, or padding, and here one
row's rounding errors would follow the size of the next.
"""

from torchplan.candidates.conv.native import NativeCandidate
from torchplan.candidates.conv.problem import ConvProblem
from torchplan.common.shapes import Layout

_FEWEST_CHANNELS, _FEWEST_PIXELS = 128, 48


class Strassen(NativeCandidate):
    ops = ("conv2d",)
    directions = ("forward",)

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        batch, outputs, height, width = problem.output
        if min(problem.input[1], outputs) < _FEWEST_CHANNELS:
            return "on so few channels, its additions cost more than the product that it saves"
        few = batch * (height * width - 1) < _FEWEST_PIXELS
        return "on so few pixels, its larger weights cost too much" if few else ""


CANDIDATES = [Strassen("strassen.pixels"), Strassen("strassen.channels")]
