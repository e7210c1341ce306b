"""A candidate with what it needs around it. The race times this, and a tuned model runs it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchplan.candidates import OPERATIONS
from torchplan.common.shapes import Layout
from torchplan.native.layout import relayout
from torchplan.nouns.candidate import STOCK, Candidate, Kernel
from torchplan.nouns.operation import Operands
from torchplan.nouns.problem import Problem
from torchplan.nouns.timing import Conditions

Solver = Callable[..., Any]
Packer = Callable[..., Tensor]  # gives a weight's packed form, perhaps from a cache


def pack_anew(kernel: Kernel, weight: Tensor) -> Tensor:
    assert kernel.pack
    return kernel.pack(weight)


def prepare(candidate: Candidate[Any], problem: Problem, conditions: Conditions) -> Kernel:
    kernel = candidate.prepare(
        problem, "channels_last" if conditions.hold_output else problem.layout
    )
    if kernel.pack and not kernel.packing:
        return kernel._replace(packing=f"{candidate.name} {problem!r}")
    return kernel


def make_solver(
    candidate: Candidate[Any],
    kernel: Kernel,
    problem: Problem,
    conditions: Conditions,
    operands: Operands,
    packer: Packer,
) -> Solver:
    operation = OPERATIONS[problem.op]
    layout: Layout = "channels_last" if conditions.hold_output else problem.layout
    solver = _packing(kernel, packer) if kernel.pack else kernel.run
    if kernel.unpacked and problem.changing_weights:
        solver = kernel.unpacked
    if candidate.name == STOCK:
        if conditions.held_input and not operation.follows_layout(problem):
            solver = _on_contiguous_input(solver)
        if not (conditions.held_input or conditions.hold_output):
            return solver
    if kernel.exact_strides:
        return solver
    if conditions.held_input and not conditions.hold_output:
        operands = (relayout(operands[0], "contiguous"), *operands[1:])
    conform = operation.conformer(problem, layout, operands)
    return lambda *operands: conform(solver(*operands))


def _packing(kernel: Kernel, packer: Packer) -> Solver:
    run = kernel.run
    return lambda first, weight, third: run(first, packer(kernel, weight), third)


def _on_contiguous_input(solver: Solver) -> Solver:
    return lambda first, *others: solver(relayout(first, "contiguous"), *others)
