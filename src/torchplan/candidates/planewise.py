"""Candidates that serve any operation which treats each plane of an image by itself."""

from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from torch import Tensor

from torchplan.common.accuracy import float32_precision
from torchplan.common.shapes import Layout, Shape
from torchplan.native.layout import relayout
from torchplan.nouns.candidate import SAME_AS_STOCK, Candidate, Kernel
from torchplan.nouns.problem import Problem

_LONGEST_AXIS = 4096


class PlaneProblem(Problem, frozen=True, kw_only=True):
    """Always batched."""

    @property
    def rank(self) -> int:
        return len(self.input) - 2

    @property
    def output(self) -> Shape:
        raise NotImplementedError

    def along(self, axis: int, planes: int) -> "PlaneProblem":
        """The forward problem on planes in which every other axis has size 1."""
        raise NotImplementedError

    def gain(self) -> float:
        """The factor that the problems `along` each axis leave out."""
        return 1.0

    def elements(self) -> int:
        return torch.Size(self.input).numel() + torch.Size(self.output).numel()

    def bytes_of(self, *shapes: Shape) -> int:
        return sum(torch.Size(shape).numel() for shape in shapes) * self.itemsize


def only_along(axis: int, values: tuple[Any, ...], neutral: Any) -> tuple[Any, ...]:
    return tuple(value if at == axis else neutral for at, value in enumerate(values))


class InLayout(Candidate[Any]):
    """ATen's kernel for one layout, whichever the input has."""

    directions = ("forward", "grad_input")

    def __init__(self, stock: Candidate[Any], layout: Layout, ops: tuple[str, ...]) -> None:
        self.name = "aten.plain" if layout == "contiguous" else "aten.channels_last"
        self.ops, self._stock, self._layout = ops, stock, layout

    def refusals(self, problem: PlaneProblem) -> Iterator[str]:
        if self._layout == "channels_last" and problem.rank == 1:
            yield "needs 2 or 3 spatial axes, got 1"

    def hopeless(self, problem: PlaneProblem, arriving: Layout) -> str:
        return SAME_AS_STOCK if arriving == self._layout else ""

    def workspace(self, problem: PlaneProblem) -> int:
        return (
            0 if problem.layout == self._layout else problem.bytes_of(problem.input, problem.output)
        )

    def is_deterministic(self, problem: PlaneProblem) -> bool:
        return self._stock.is_deterministic(problem)

    def prepare(self, problem: PlaneProblem, layout: Layout) -> Kernel:
        mine = self._layout
        run = self._stock.prepare(msgspec.structs.replace(problem, layout=mine), mine).run
        return Kernel(lambda first, *others: run(relayout(first, mine), *others))


class Separable(Candidate[Any]):
    """A gradient as one matrix product along each axis. It adds in a fixed order on any device.

    Each matrix is what the forward operation makes of an identity matrix, so the two always agree.
    """

    name = "gemm.separable"
    directions = ("grad_input",)

    def __init__(self, stock: Candidate[Any], ops: tuple[str, ...]) -> None:
        self.ops, self._stock = ops, stock

    def refusals(self, problem: PlaneProblem) -> Iterator[str]:
        longest = max(*problem.input[2:], *problem.output[2:])
        if longest > _LONGEST_AXIS:
            yield f"needs axes of at most {_LONGEST_AXIS}, got {longest}"

    def workspace(self, problem: PlaneProblem) -> int:
        largest = tuple(map(max, problem.input, problem.output))
        return 2 * problem.bytes_of(largest) * max(1, 4 // problem.itemsize)

    def prepare(self, problem: PlaneProblem, layout: Layout) -> Kernel:
        dtype = torch.float64 if problem.dtype == "float64" else torch.float32
        matrices = []  # [output position][input position]
        for axis, size in enumerate(problem.input[2:]):
            line = problem.along(axis, planes=size)
            identity = torch.eye(size, dtype=dtype, device=problem.device).view(line.input)
            matrices.append(self._stock.run(line, identity).reshape(size, -1).T.contiguous())
        matrices[0] *= problem.gain()

        def run(grad_output: Tensor, indices: None) -> Tensor:
            coarse = float32_precision("linear", problem.device) != "float32"
            grad = grad_output.to(torch.float64 if coarse else dtype)
            for matrix in matrices:  # each step moves the first spatial axis to the end
                grad = grad.movedim(2, -1) @ matrix.to(grad.dtype)
            return grad.to(grad_output.dtype)

        return Kernel(run)
