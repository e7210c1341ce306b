"""Linear layers and convolutions on our kernels for narrow formats, in csrc/kernels/quantize.h.

Inputs and outputs stay float32. Each small block of an input gets its scale in the call, so there
is no calibration, and no input overflows.
"""

from typing import Any

from torchplan.candidates.conv.native import NativeCandidate
from torchplan.candidates.conv.problem import PLAIN, ConvProblem
from torchplan.candidates.linear.gemm import Adaptive
from torchplan.candidates.linear.problem import LinearProblem
from torchplan.common.shapes import Layout
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.problem import Direction

INT16 = "int16.gemm"

_NAMES = (INT16, "bfloat16.gemm", "int8.vnni", "int8.gemm", "weights8.gemm", "weights4.gemm")
_FEWEST_CHANNELS, MOST_DECODING_ROWS = 16, 8


class Quantized(Candidate[Any]):
    directions: tuple[Direction, ...] = ("forward",)

    def __init__(self, name: str) -> None:
        self.name, self.lowers_to = name, name.partition(".")[0]

    def _doubt(self, problem: Any, rows: int) -> str:
        if problem.changing_weights:
            return "it is made for weights that are packed once"
        if problem.weight[1] < _FEWEST_CHANNELS:
            return f"under {_FEWEST_CHANNELS} input channels, its vectors are mostly empty"
        if self.lowers_to.startswith("weights") and rows > MOST_DECODING_ROWS:
            return f"over {MOST_DECODING_ROWS} rows, it is no faster than {INT16}"
        return ""


class QuantizedLinear(Quantized, Adaptive):
    def packed_bytes(self, problem: LinearProblem) -> int:
        return self._bind(problem).packed_bytes()

    def hopeless(self, problem: LinearProblem, arriving: Layout) -> str:
        return self._doubt(problem, problem.rows)


class QuantizedConv(Quantized, NativeCandidate):
    ops = PLAIN

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        if self.lowers_to.startswith("weights"):
            return "it is made for the linear layers of decoders"
        return self._doubt(problem, 0)


CANDIDATES: list[Candidate[Any]] = [
    kind(name) for kind in (QuantizedLinear, QuantizedConv) for name in _NAMES
]
