"""1x1 convolutions by one level of Strassen's algorithm, on pairs of neighbouring pixels.

Linear layers have a kernel of their own. Their rows are often independent, or padding, and here one
row's rounding errors would follow the size of the next.
"""

from collections.abc import Iterator

from torchplan.candidate import needs
from torchplan.candidates.conv.native import NativeCandidate
from torchplan.candidates.conv.problem import ConvProblem, needs_ones
from torchplan.native.conv import Blocking, Geometry, NativeConv
from torchplan.problem import Layout
from torchplan.units import format_option, format_shape

_UNIT = 32  # channels
_FEWEST_CHANNELS, _FEWEST_PIXELS = 128, 48


class Strassen(NativeCandidate):
    ops = ("conv2d",)
    directions = ("forward",)

    def __init__(self, variant: str, shared: bool) -> None:
        self.name, self._shared = f"strassen.{variant}", shared

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        yield from needs("a filter of", "1x1", format_shape(problem.filter))
        yield from needs("padding", "0", format_option(problem.padding))
        yield from needs_ones(problem, "groups")
        inputs, outputs = problem.input[1], problem.output[1]
        if inputs % _UNIT or outputs % _UNIT:
            yield f"needs multiples of {_UNIT} channels, got {inputs} and {outputs}"

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        batch, outputs, height, width = problem.output
        if min(problem.input[1], outputs) < _FEWEST_CHANNELS:
            return "on so few channels, its additions cost more than the product that it saves"
        few = batch * (height * width - 1) < _FEWEST_PIXELS
        return "on so few pixels, its larger weights cost too much" if few else ""

    def convolution(self, problem: ConvProblem, geometry: Geometry, layout: Layout) -> NativeConv:
        blocking = Blocking.SHARED if self._shared else Blocking.LARGE
        return NativeConv("strassen", geometry, blocking, layout)


CANDIDATES = [Strassen("pixels", shared=False), Strassen("channels", shared=True)]
