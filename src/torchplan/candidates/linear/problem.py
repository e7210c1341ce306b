"""The shape of a linear layer."""

import math

from torchplan.common.shapes import Layout, Shape
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.problem import Problem

_FEW_ROWS = 4


class LinearProblem(Problem, frozen=True, kw_only=True):
    weight: Shape  # output features, input features
    bias: bool

    @property
    def rows(self) -> int:
        return math.prod(self.input[:-1])

    @property
    def output(self) -> Shape:
        return (*self.input[:-1], self.weight[0])

    @property
    def result(self) -> Shape:
        """The shape of what this direction computes."""
        return {"grad_input": self.input, "grad_weight": self.weight}.get(
            self.direction, self.output
        )

    def elements(self) -> int:
        return sum(map(math.prod, (self.input, self.weight, self.output)))

    def is_valid(self) -> bool:
        fits = len(self.weight) == 2 and self.input[-1:] == self.weight[1:]
        return fits and min(self.weight) > 0 and super().is_valid()

    def details(self) -> str:
        return f"->{self.weight[0]}"


class LinearCandidate(Candidate[LinearProblem]):
    ops = ("linear",)


class PackingCandidate(LinearCandidate):
    def packed_bytes(self, problem: LinearProblem) -> int:
        outputs, inputs = problem.weight[:: 1 if problem.direction == "forward" else -1]
        packed = problem.itemsize * inputs * -(-outputs // 16) * 16
        return packed * (problem.direction != "grad_weight")

    def hopeless(self, problem: LinearProblem, arriving: Layout) -> str:
        if problem.rows < _FEW_ROWS:
            return f"under {_FEW_ROWS} rows, the time goes to reading the weights however they lie"
        return ""
