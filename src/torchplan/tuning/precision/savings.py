"""What each narrow candidate would save, from races against the plan's own choices."""

import time
from collections import defaultdict

import msgspec

from torchplan.nouns.operation import Operands
from torchplan.nouns.problem import Problem
from torchplan.nouns.timing import Trial
from torchplan.planning import race
from torchplan.planning.bench import Bench
from torchplan.planning.evidence import Timings
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import CallContext, Observer
from torchplan.tuning.first_pass import CallSite, Usages
from torchplan.tuning.trial_runs import TrialRuns

_LEAST_SAVING = 0.05  # of a layer's time


def unit_of(layer: Layer, problem: Problem) -> CallSite:
    """A layer's calls of one kind share a precision at all sizes, and so one packed weight."""
    return layer, msgspec.structs.replace(problem.sizeless(), changing_weights=False)


def _hopefuls(layer: Layer, problem: Problem) -> set[str]:
    if (
        problem.direction != "forward"
        or problem.changing_weights
        or layer.constraints(problem).lowers()
    ):
        return set()
    return {it.name for it in layer.constraints(problem).narrow_rivals(problem)}


class Savings(Observer):
    def __init__(self, usages: Usages, timings: Timings, deadline: float) -> None:
        self._usages, self._timings, self._deadline = usages, timings, deadline
        self.entrants: defaultdict[CallSite, set[str]] = defaultdict(set)  # by unit
        for site in usages:
            if names := _hopefuls(*site):
                self.entrants[unit_of(*site)] |= names
        self.trials: dict[CallSite, list[Trial]] = {}

    def choose(
        self, layer: Layer, problem: Problem, context: CallContext, operands: Operands
    ) -> None:
        site, names = (layer, problem), self.entrants.get(unit_of(layer, problem))
        new = site in self._usages and site not in self.trials and problem in layer.plan.choices
        if names and new and context.infers and time.perf_counter() < self._deadline:
            conditions = layer.conditions(problem, context, layer.plan.choices[problem])
            constraints = layer.constraints(problem)._replace(narrow=frozenset(names))
            bench = Bench(problem, conditions, operands, constraints)
            self.trials[site] = race.race(bench, self._timings, self._deadline)

    def measure(self, runs: TrialRuns) -> dict[CallSite, dict[str, float]]:
        """For each unit, the seconds that each candidate saves over all examples."""
        runs.install(self, capturing=runs.capturing([it for it, _ in self.entrants]))
        runs.run_all()
        spent: defaultdict[CallSite, list[dict[str, float]]] = defaultdict(list)
        for site, trials in self.trials.items():
            calls = self._usages[site].calls
            timed = (it for it in trials if it.status == "ok" and it.seconds)
            seconds = {it.name: calls * ((it.seconds or 0) + it.penalty) for it in timed}
            if own := seconds.get(site[0].plan.choices[site[1]].candidate):
                spent[unit_of(*site)].append(seconds | {"": own})
        savings = {unit: self._savings(unit, sizes) for unit, sizes in spent.items()}
        return {unit: each for unit, each in savings.items() if each}

    def _savings(self, unit: CallSite, sizes: list[dict[str, float]]) -> dict[str, float]:
        full = sum(it[""] for it in sizes)
        able = (name for name in sorted(self.entrants[unit]) if all(name in it for it in sizes))
        saved = {name: full - sum(it[name] for it in sizes) for name in able}
        return {name: it for name, it in saved.items() if it > _LEAST_SAVING * full}
