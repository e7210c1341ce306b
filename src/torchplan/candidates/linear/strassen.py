"""Linear layers by one level of Strassen's algorithm, on the packed weights of gemm.adaptive.

Rows are often independent, or padding. So the kernel scales each to one size before it pairs them,
and multiplies plainly where a row or a weight is not finite, or there is too little to gain.
"""

from torchplan.candidates.linear.gemm import Adaptive
from torchplan.candidates.linear.problem import LinearProblem
from torchplan.common.shapes import Layout

_FEWEST_ROWS, _FEWEST_FEATURES = 48, 192  # as in csrc/kernels/product_strassen.cpp


class Strassen(Adaptive):
    name = "strassen.linear"

    def hopeless(self, problem: LinearProblem, arriving: Layout) -> str:
        if problem.rows < _FEWEST_ROWS or min(problem.weight) < _FEWEST_FEATURES:
            return f"under {_FEWEST_ROWS} rows or {_FEWEST_FEATURES} features it is {Adaptive.name}"
        return super().hopeless(problem, arriving)
