"""Probe: runs a model with any of its layers narrowed, and makes no program for each such plan."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from torchplan.candidates import OPERATIONS, candidates_for
from torchplan.common import accuracy
from torchplan.errors import Error
from torchplan.nouns.operation import Bilinear, Operands
from torchplan.planning.bench import aside
from torchplan.planning.solver import Solver, make_solver, pack_anew, prepare
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import Observer, Step
from torchplan.runtime.packed import PackedWeights
from torchplan.tuning.examples import Example
from torchplan.tuning.first_pass import CallSite
from torchplan.tuning.precision.savings import unit_of

_HEADROOM = 0.7  # of the tolerance, which a layer's check will meet on other inputs


class Enough(Error):
    """Ends a run at the last layer's first result."""


class Probe(Observer):
    """`narrow` has the candidate of each unit that is to leave the plan's choice."""

    cuts_programs = True

    def __init__(self, names: Mapping[CallSite, Collection[str]]) -> None:
        self._names = names
        self._packed: defaultdict[tuple[CallSite, str], PackedWeights] = defaultdict(PackedWeights)
        self.narrow: Mapping[CallSite, str] = {}
        # These try all their candidates in each call, and go on in full precision.
        self.first_passes: Collection[CallSite] = ()
        self.local: defaultdict[CallSite, defaultdict[str, float]] = defaultdict(
            lambda: defaultdict(float)
        )  # squared errors in the layer's own result, or inf if they are over its tolerance
        self.reached: dict[Example, dict[CallSite, None]] = {}  # in the order of their last calls
        self.last_result: Tensor | None = None  # the first that the run's last unit gave
        self.stops_at_last = False
        self._last: CallSite | None = None
        self._called: dict[CallSite, None] = {}

    def begin(self, example: Example) -> None:
        """Before each run. An example's first finds out what it reaches."""
        self._called = {}
        known = self.reached.setdefault(example, self._called)
        self._last, self.last_result = next(reversed(known), None), None

    def watch(self, layer: Layer, step: Step, operands: Operands) -> Solver:
        if not isinstance(OPERATIONS[step.problem.op], Bilinear):
            return step.solver
        unit, solvers = unit_of(layer, step.problem), {"": step.solver}

        def solver_for(name: str, operands: Operands) -> Solver:
            if name not in solvers:
                solvers[name] = self._solver(unit, name, step, operands)
            return solvers[name]

        def solve(*operands: Any) -> Tensor:
            result = solver_for(self.narrow.get(unit, ""), operands)(*operands)
            self._called[unit] = self._called.pop(unit, None)
            if unit in self.first_passes:
                for name in self._names.get(unit, ()):
                    with aside():
                        narrowed = solver_for(name, operands)(*operands)
                        self.local[unit][name] += _local_error(layer, step, name, narrowed, result)
            elif unit == self._last and self.last_result is None:
                self.last_result = result.clone()
                if self.stops_at_last:
                    raise Enough
            return result

        return solve

    def _solver(self, unit: CallSite, name: str, step: Step, operands: Operands) -> Solver:
        problem, conditions, settings = step.problem, step.conditions, unit[0].settings
        (candidate,) = candidates_for(problem, name)
        keeps = not problem.packs_in_each_call and settings.max_memory is None
        groups = getattr(problem, "groups", 1)
        packer = self._packed[unit, name].packer(groups, "sample") if keeps else pack_anew
        with aside():
            kernel = prepare(candidate, problem, conditions)
            return make_solver(candidate, kernel, problem, conditions, operands, packer)


def _local_error(layer: Layer, step: Step, name: str, actual: Tensor, expected: Tensor) -> float:
    (candidate,) = candidates_for(step.problem, name)
    tolerance = layer.constraints(step.problem).tolerance(step.problem, candidate)
    if accuracy.relative_error(actual, expected) > _HEADROOM * tolerance:
        return math.inf
    return squared_error([actual], [expected])


def squared_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """The mean square of each tensor's errors, as shares of its largest value. 1 at most."""
    if [it.shape for it in actual] != [it.shape for it in expected]:
        return 1.0
    finite = functools.partial(Tensor.nan_to_num, nan=0, posinf=0, neginf=0)
    total = 0.0
    for got, wanted in zip(actual, expected, strict=True):
        if wanted.numel() and (largest := float(finite(wanted).abs().max())):
            total += float(finite((got.float() - wanted) / largest).square().mean())
    return min(total, 1.0)
