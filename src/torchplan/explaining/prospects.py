"""What max_error would be likely to gain, from a few runs of the narrow kernels on each layer."""

import math
from collections.abc import Callable
from typing import Any

from torchplan.candidate import Candidate
from torchplan.planning import frontier
from torchplan.planning.bench import Bench
from torchplan.planning.terms import Terms
from torchplan.report.rows import Row
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import Step
from torchplan.timing import Trial

# Those that a whole model can usually afford at each budget.
_FINE = ("int16", "tf32", "float16")
_PRECISIONS = {0.01: _FINE, 0.1: (*_FINE, "bfloat16", "int8", "weights8")}
_LONG = 0.02  # seconds, which need no second look
_LEAST_GAIN = 1.1


def _seconds(bench: Bench, candidate: Candidate[Any]) -> float:
    bench.check(candidate, trial := Trial(candidate.name))
    if trial.status != "ok":
        return math.inf
    first = bench.time(candidate)
    return first if first > _LONG else min(first, bench.time(candidate))


def _rivals(terms: Terms, step: Step) -> list[Candidate[Any]]:
    return [it for it in terms.narrow_rivals(step.problem) if it.lowers_to in _PRECISIONS[0.1]]


class Prospects:
    def __init__(self) -> None:
        self._ratios: dict[Any, dict[str, float]] = {}  # of each precision's time to the present
        self._rows: list[tuple[Row, dict[str, float]]] = []

    def look_at(self, row: Row, layer: Layer, step: Step, bench: Callable[[], Bench]) -> None:
        terms = layer.terms(step.problem)
        if layer.settings.bound or layer.limits_memory() or step.problem.changing_weights:
            return
        if step.candidate.lowers_to or not (rivals := _rivals(terms, step)):
            return
        key = (step.problem, step.conditions, step.candidate.name, *rivals)
        if key not in self._ratios:
            now = _seconds(bench(), step.candidate)
            ratios = sorted(
                (_seconds(bench(), it) / now, it.lowers_to) for it in rivals if 0 < now < math.inf
            )
            self._ratios[key] = {name: ratio for ratio, name in reversed(ratios)}
        self._rows.append((row, self._ratios[key]))

    def gains(self, seconds: float) -> list[tuple[float, float]]:
        """Each budget that would gain, with the gain on a pass of so many seconds."""
        found = []
        for budget, names in _PRECISIONS.items():
            best = ((row, min(1, *(it.get(name, 1) for name in names))) for row, it in self._rows)
            saved = sum(row.total * (1 - ratio) for row, ratio in best)
            found.append((budget, round(frontier.gain(seconds, saved), 2)))
        return [it for it in found if it[1] >= _LEAST_GAIN]
