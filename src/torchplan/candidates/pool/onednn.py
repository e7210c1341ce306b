"""oneDNN's pooling, which stock PyTorch uses only for tensors of oneDNN's own type."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.pool import stock
from torchplan.candidates.pool.problem import PoolProblem
from torchplan.common.units import format_option
from torchplan.nouns.candidate import Candidate


class Onednn(Candidate[PoolProblem]):
    name = "onednn"
    ops = ("max_pool2d", "max_pool3d", "avg_pool2d", "avg_pool3d", "adaptive_avg_pool2d")

    def refusals(self, problem: PoolProblem) -> Iterator[str]:
        yield from libraries.onednn_refusals(problem)
        if problem.indices:
            yield "cannot return indices"
        if max(problem.dilation, default=1) > 1:
            yield f"needs dilation 1, got {format_option(problem.dilation)}"
        if problem.divisor is not None:
            yield f"needs no divisor_override, got {problem.divisor}"
        if problem.ceil_mode:
            yield "needs ceil_mode False, got True"
        yield from problem.uneven_windows()

    def workspace(self, problem: PoolProblem) -> int:
        return problem.bytes_of(problem.input, problem.output)

    def run(self, problem: PoolProblem, *operands: Any) -> Tensor:
        (image,) = operands
        # oneDNN's maximum drops a NaN, and makes minus infinity finite.
        if problem.style == "max" and not math.isfinite(image.sum()):
            return stock.call(problem.op, image, None, problem)
        return stock.call(problem.op, image.contiguous().to_mkldnn(), None, problem).to_dense()
