"""NNPACK, which picks its own Winograd, FFT or GEMM algorithm."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.conv.problem import ConvCandidate, ConvProblem, needs_ones
from torchplan.candidates.conv.stock import NNPACK_USES
from torchplan.common.units import format_option, format_shape
from torchplan.native import private
from torchplan.nouns.candidate import needs

_LARGEST_FILTER = 16


class Nnpack(ConvCandidate):
    name = "nnpack"
    ops = ("conv2d",)
    hoards = True

    def uses(self, problem: ConvProblem) -> tuple[str, ...]:
        return NNPACK_USES

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        if not (private.nnpack_conv and private.nnpack_available()):
            yield f"{libraries.NOT_BUILT}, or not for this processor"
        yield from needs("device", "cpu", problem.device)
        yield from needs("dtype", "float32", problem.dtype)
        yield from needs_ones(problem, "stride", "dilation", "groups")
        if max(problem.filter) > _LARGEST_FILTER:
            yield f"needs a filter of at most 16x16, got {format_shape(problem.filter)}"
        if any(pad >= size for pad, size in zip(problem.padding, problem.filter, strict=True)):
            yield f"needs padding below the filter's size, got {format_option(problem.padding)}"

    def workspace(self, problem: ConvProblem) -> int:
        # Everything is transformed at once, in tiles of up to 16x16.
        batch, channels = problem.input[0], problem.input[1] + problem.output[1]
        step = _LARGEST_FILTER + 1 - max(problem.filter)
        tiles = -(-problem.output[2] // step) * -(-problem.output[3] // step)
        filters = problem.weight[0] * problem.weight[1]
        return 4 * 256 * (filters + max(tiles, batch) * channels)

    def scratch(self, problem: ConvProblem) -> int:
        return self.workspace(problem)

    def run(self, problem: ConvProblem, *operands: Any) -> Tensor:
        tensors = (None if each is None else each.contiguous() for each in operands)
        return private.nnpack_conv(*tensors, problem.padding, problem.stride)


CANDIDATES = [Nnpack()]
