"""What each layer would gain from tuning, a larger batch or max_error, by a few runs of it."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import torch

from torchplan.candidates import OPERATIONS
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.operation import Bilinear, Operands
from torchplan.nouns.problem import Problem
from torchplan.nouns.timing import Trial
from torchplan.planning.bench import Bench
from torchplan.planning.constraints import Constraints
from torchplan.planning.lookup import is_planned
from torchplan.planning.screening import screen, screen_one
from torchplan.report.rows import Row
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import Step

TUNED, BATCHED = "tuned", "batched"  # changes, as the names of precisions are
TIMES_THE_BATCH = 4

# Those that a whole model can usually afford at each max_error.
_FINE = ("int16", "tf32", "float16")
PRECISIONS = {0.01: _FINE, 0.1: (*_FINE, "bfloat16", "int8", "weights8")}
_LONG = 0.02  # seconds, which need no second look
_SHORT = 0.005  # from which a layer gains nothing by a larger batch
_LARGE_BATCH = 8
_ALL_SECONDS = 3.0  # after which the remaining layers count as gaining nothing

Ratios = dict[str, float]  # of a layer's time after each change to its present one


def _seconds(bench: Bench, candidate: Candidate[Any]) -> float:
    bench.check(candidate, trial := Trial(candidate.name))
    if trial.status != "ok":
        return math.inf
    first = bench.time(candidate)
    return first if first > _LONG else min(first, bench.time(candidate))


def _one_of_each_family(constraints: Constraints, problem: Problem) -> Iterable[Candidate[Any]]:
    pairs = zip(constraints.candidates(problem), screen(constraints, problem), strict=True)
    able = (it for it, trial in pairs if trial.status == "ok" and it.native)
    hopeful = [it for it in able if not it.hopeless(problem, problem.layout)]
    return {it.family: it for it in reversed(hopeful)}.values()


def _seconds_in_a_larger_batch(step: Step, constraints: Constraints, operands: Operands) -> float:
    """For as many inputs as now."""
    batch, *rest = step.problem.input
    problem = msgspec.structs.replace(step.problem, input=(TIMES_THE_BATCH * batch, *rest))
    if screen_one(constraints, step.candidate, problem).status != "ok":
        return math.inf
    larger = (torch.cat([operands[0]] * TIMES_THE_BATCH), *operands[1:])
    bench = Bench(problem, step.conditions, larger, constraints)
    return _seconds(bench, step.candidate) / TIMES_THE_BATCH


class Estimates:
    def __init__(self, infers: bool) -> None:
        self._infers, self._spent = infers, 0.0
        self._ratios: dict[Any, Ratios] = {}
        self._rows: list[tuple[Row, Ratios]] = []
        self.batch = 0  # that of the first layer with weights

    def look_at(
        self, row: Row, layer: Layer, step: Step, operands: Operands, bench: Callable[[], Bench]
    ) -> None:
        problem, constraints = step.problem, layer.constraints(step.problem)
        if layer.limits_memory():
            return
        rivals: list[tuple[str, Candidate[Any]]] = []
        if not is_planned(layer.plan, problem):
            rivals += ((TUNED, it) for it in _one_of_each_family(constraints, problem))
        fixed = layer.settings.bound or problem.changing_weights or step.candidate.lowers_to
        if self._infers and not fixed:
            narrow = constraints.narrow_rivals(problem)
            rivals += ((it.lowers_to, it) for it in narrow if it.lowers_to in PRECISIONS[0.1])
        batches = self._infers and isinstance(OPERATIONS[problem.op], Bilinear)
        batches = batches and problem.direction == "forward" and len(problem.input) > 1
        self.batch = self.batch or (problem.input[0] if batches else 0)
        batches = batches and self.batch < _LARGE_BATCH

        key = (problem, step.conditions, step.candidate.name, *rivals)
        if key not in self._ratios and (rivals or batches) and self._spent < _ALL_SECONDS:
            started, now = time.perf_counter(), _seconds(bench(), step.candidate)
            times = [(_seconds(bench(), it), change) for change, it in rivals]
            if batches and now < _SHORT:
                times.append((_seconds_in_a_larger_batch(step, constraints, operands), BATCHED))
            best_last = sorted(times, reverse=True) if 0 < now < math.inf else []
            self._ratios[key] = {change: seconds / now for seconds, change in best_last}
            self._spent += time.perf_counter() - started
        self._rows.append((row, self._ratios.get(key, {})))

    def saved(self, *changes: str) -> float:
        """Seconds of a pass, if each layer takes the best of them."""
        best = ((row, min(1, *(it.get(name, 1) for name in changes))) for row, it in self._rows)
        return sum(row.total * (1 - ratio) for row, ratio in best)
