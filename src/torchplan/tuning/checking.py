"""How far a plan's outputs and gradients are from stock's, without what is nobody's error."""

import functools
from collections.abc import Collection
from typing import Any, get_args

from torch import Tensor

from torchplan.attaching.attach import suspended
from torchplan.candidates import OPERATIONS, stock_for
from torchplan.nouns.candidate import STOCK
from torchplan.nouns.operation import ForwardBackward, Operands
from torchplan.nouns.problem import GRADIENTS, Direction, Problem
from torchplan.planning.solver import Solver, make_solver, pack_anew, prepare
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import Observer, Step
from torchplan.tuning.answers import Answers, Gap, drop_what_varies, gap_between
from torchplan.tuning.discovery import Discovery
from torchplan.tuning.racer import trials_of
from torchplan.tuning.trial_runs import TrialRuns

_OTHER_DIGITS = 0.7  # a scale that changes how everything is rounded
_NOISE_MARGIN = 2


def gap_to_stock(runs: TrialRuns, discovery: Discovery, expected: list[Answers]) -> Gap:
    """Leaves the plan installed."""
    runs.install()
    actual, allowance = runs.run_all(), discovery.allowance()
    gap = gap_between(actual, expected)
    if gap.is_within(allowance):
        return gap
    if any(_drops_out(problem) for _, problem in discovery.usages):
        # Each backend of attention and of recurrent layers draws its masks in a way of its own.
        on_stock = functools.partial(_run, runs, get_args(Direction))
        actual, expected = _run(runs), on_stock()
        drop_what_varies(expected, on_stock)
    else:
        with suspended(runs.model):  # a coarse clock may have stood still until now
            drop_what_varies(expected, runs.run_all)
    gap = gap_between(actual, expected)
    if (gap.gradients or 0.0) > allowance:
        # Rounding tips a ReLU here and there, and its gradient jumps. So both get one forward pass.
        alike = _run(runs, GRADIENTS)
        gap = gap._replace(gradients=gap_between(_run(runs), alike).gradients)
        if (gap.gradients or 0.0) > allowance:  # as in 16 bits, where any two kernels drift apart
            noise = gap_between(_run(runs, GRADIENTS, _OTHER_DIGITS), alike).gradients
            gap = gap._replace(noise=_NOISE_MARGIN * (noise or 0.0))
    return gap


def _drops_out(problem: Problem) -> bool:
    return getattr(problem, "dropout", False)


def _run(runs: TrialRuns, on_stock: Collection[str] = (), scale: float = 1) -> list[Answers]:
    runs.install(_Steady(on_stock, scale), capturing=() if "forward" in on_stock else None)
    try:
        return runs.run_all()
    finally:
        runs.install()


class _Steady(Observer):
    """Follows the plan with no dropout inside a planned call, and some directions on stock.

    Gradients are computed at `scale` times their size.
    """

    def __init__(self, on_stock: Collection[str], scale: float) -> None:
        self._on_stock, self._scale = on_stock, scale

    def watch(self, layer: Layer, step: Step, operands: Operands) -> Solver:
        problem, solver, operation = step.problem, step.solver, OPERATIONS[step.problem.op]
        stock_is_wrong = any(it.status == "wrong" for it in trials_of((layer, problem))[:1])
        if self._on_stock and step.candidate.name != STOCK and not stock_is_wrong:
            stock = stock_for(problem)
            kernel = prepare(stock, problem, step.conditions)
            stocks = make_solver(stock, kernel, problem, step.conditions, operands, pack_anew)
            if problem.direction in self._on_stock:
                solver = stocks
            elif problem.direction == "backward":
                solver = _spliced(solver, stocks)
        if problem.direction in GRADIENTS and (scale := self._scale) != 1:
            return lambda grad, *others: solver(grad * scale, *others) / scale
        if isinstance(operation, ForwardBackward) and _drops_out(problem):
            return lambda *operands: solver(*operation.trial_operands(problem, operands))
        return solver


def _spliced(forward: Solver, backward: Solver) -> Solver:
    """The values of one solver, with the gradients of another."""

    def splice(value: Any, carrier: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().clone().add_(carrier - carrier.detach())
        return value and tuple(map(splice, value, carrier))

    return lambda *operands: splice(forward(*operands), backward(*operands))
