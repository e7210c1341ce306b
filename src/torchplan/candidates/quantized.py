"""Linear layers and convolutions on our kernels for narrow formats, in csrc/kernels/quantize.h.

Inputs and outputs stay float32. Each small block of an input gets its scale in the call, so there
is no calibration, and no input overflows.
"""

from collections.abc import Iterator
from typing import Any

from torchplan.candidate import Candidate
from torchplan.candidates.conv.native import NativeCandidate
from torchplan.candidates.conv.problem import PLAIN, ConvProblem, needs_ones
from torchplan.candidates.linear.gemm import Adaptive
from torchplan.candidates.linear.problem import LinearProblem
from torchplan.native import extension
from torchplan.native.conv import Blocking, Geometry, NativeConv
from torchplan.problem import Direction, Layout

INT16 = "int16.gemm"

# The kernel, and the instructions that it needs.
_KERNELS = {
    INT16: ("int16", ""),
    "bfloat16.gemm": ("bfloat16", "bfloat16"),
    "int8.vnni": ("int8_vnni", "vnni"),
    "int8.gemm": ("int8", ""),
    "weights8.gemm": ("weights8", ""),
    "weights4.gemm": ("weights4", ""),
}
_FEWEST_CHANNELS, _MOST_DECODING_ROWS = 16, 8


class Quantized(Candidate[Any]):
    directions: tuple[Direction, ...] = ("forward",)

    def __init__(self, name: str) -> None:
        self.name, self.lowers_to = name, name.partition(".")[0]
        self._kernel, self._needs = _KERNELS[name]

    def _kernel_here(self) -> str:
        """With and without VNNI, int16 gives the same bits."""
        return "int16_vnni" if self.name == INT16 and extension.has("vnni") else self._kernel

    def _lacks(self) -> Iterator[str]:
        if self._needs and extension.kernels and not extension.has(self._needs):
            yield f"needs a processor with {self._needs.replace('vnni', 'VNNI')} instructions"

    def _doubt(self, rows: int, channels: int) -> str:
        if channels < _FEWEST_CHANNELS:
            return f"under {_FEWEST_CHANNELS} input channels, its vectors are mostly empty"
        if self.lowers_to.startswith("weights") and rows > _MOST_DECODING_ROWS:
            return f"over {_MOST_DECODING_ROWS} rows, it is no faster than {INT16}"
        return ""


class QuantizedLinear(Quantized, Adaptive):
    @property
    def kernel(self) -> str:  # type: ignore[override]
        return self._kernel_here()

    def refusals(self, problem: LinearProblem) -> Iterator[str]:
        yield from Adaptive.refusals(self, problem)
        yield from self._lacks()

    def packed_bytes(self, problem: LinearProblem) -> int:
        return self._bind(problem).packed_bytes()

    def hopeless(self, problem: LinearProblem, arriving: Layout) -> str:
        doubt = Adaptive.hopeless(self, problem, arriving)
        return doubt or self._doubt(problem.rows, problem.weight[1])


class QuantizedConv(Quantized, NativeCandidate):
    ops = PLAIN

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        yield from NativeCandidate.refusals(self, problem)
        yield from needs_ones(problem, "groups")
        yield from self._lacks()

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        if self.lowers_to.startswith("weights"):
            return "it is made for the linear layers of decoders"
        if problem.changing_weights:
            return "it is made for weights that are packed once"
        return self._doubt(0, problem.weight[1])

    def convolution(self, problem: ConvProblem, geometry: Geometry, layout: Layout) -> NativeConv:
        return NativeConv(self._kernel_here(), geometry, Blocking.SHARED, layout)


CANDIDATES: list[Candidate[Any]] = [
    kind(name) for kind in (QuantizedLinear, QuantizedConv) for name in _KERNELS
]
