"""Turns linear calls and modules into problems."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchplan.candidates.calls import same_floats
from torchplan.candidates.linear.problem import LinearProblem
from torchplan.common.accuracy import noise_like, relative_error
from torchplan.common.shapes import Layout
from torchplan.native.layout import relayouter
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.operation import Bilinear, Dispatch, Judge, Operands, Options

_ROWS, _COLUMNS = 16, 256  # of the result, that the judge works out
_EDGES, _MOST_PRODUCTS = (1, 5, 13, 35, 223), 1 << 29  # counts of rows, for checking a range
_ELEMENTS = 1 << 18  # the most float64 values to hold at once, where there is a choice


class Linear(Bilinear[LinearProblem]):
    name = kind = "linear"
    problem_type = LinearProblem
    module_types = (nn.Linear,)
    saves_both = False

    def __init__(self, candidates: list[Candidate[LinearProblem]]) -> None:
        self.candidates = candidates
        self.handlers = {F.linear: self._handler}
        self.shortcut = self._shortcut

    def _handler(self, dispatch: Dispatch, input: Tensor, weight: Tensor, bias: Any = None) -> Any:
        return dispatch(self, (input, weight, bias), ())

    def _shortcut(self, dispatch: Dispatch, module: Any, input: Tensor) -> Any:
        return dispatch(self, (input, module.weight, module.bias), ())

    def sketches(self, module: Any, **common: Any) -> list[LinearProblem]:
        weight = (module.out_features, module.in_features)
        shapes = [(1, weight[1]), (256, weight[1])]
        return [LinearProblem(**common, input=shape, weight=weight, bias=False) for shape in shapes]

    def stock(self, operands: Operands, options: Options) -> Any:
        return F.linear(*operands)

    def problem(self, operands: Operands, options: Options) -> LinearProblem | None:
        rows, weight, bias = operands
        if weight is None or not same_floats(*operands):
            return None
        problem = LinearProblem(
            **self.basics(rows), weight=tuple(weight.shape), bias=bias is not None
        )
        fits = problem.is_valid() and (bias is None or bias.shape == weight.shape[:1])
        return problem if fits else None

    def judge(self, problem: LinearProblem, operands: Operands) -> Judge:
        first, weight, third = operands
        left = first.reshape(-1, first.shape[-1])
        if problem.direction == "grad_weight":
            left, right = left.T, third.reshape(-1, third.shape[-1])
        else:
            right = weight.T if problem.direction == "forward" else weight

        def spread(size: int, count: int) -> Tensor:
            steps = torch.linspace(0, size - 1, min(size, count), dtype=torch.float64, device="cpu")
            return steps.round().long().to(first.device)

        affordable = max(_ELEMENTS // len(right), 2)
        rows = spread(len(left), min(_ROWS, affordable))
        columns = spread(right.shape[1], min(_COLUMNS, affordable))
        expected = left[rows].double() @ right[:, columns].double()
        if problem.direction == "forward" and third is not None:
            expected += third[columns]

        def error_of(result: Tensor) -> float:
            if (result.shape, result.dtype, result.device) != (
                problem.result,
                first.dtype,
                first.device,
            ):
                return math.inf
            return relative_error(result.reshape(-1, result.shape[-1])[rows][:, columns], expected)

        return error_of

    def at_other_sizes(self, operands: Operands) -> Iterator[Operands]:
        rows, weight, bias = operands
        for count in (it for it in _EDGES if it * weight.numel() <= _MOST_PRODUCTS):
            shape = (*[1] * (rows.dim() - 2), count, rows.shape[-1])
            yield noise_like(rows.new_empty(shape), count), weight, bias

    def conformer(
        self, problem: LinearProblem, layout: Layout, operands: Operands
    ) -> Callable[[Tensor], Tensor]:
        return relayouter(problem.result, layout)

    def grad_bias(self, grad_output: Tensor) -> Tensor:
        return grad_output.reshape(-1, grad_output.shape[-1]).sum(0)
