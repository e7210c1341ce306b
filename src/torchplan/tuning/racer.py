"""Racer: holds each layer's races on its live tensors, as the model runs."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection

from torchplan.native import memory
from torchplan.nouns.choice import Choice
from torchplan.nouns.operation import Operands
from torchplan.nouns.problem import Problem
from torchplan.nouns.timing import Trial
from torchplan.planning.evidence import Timings
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import CallContext, Observer
from torchplan.tuning.discovery import Discovery
from torchplan.tuning.first_pass import CallSite
from torchplan.tuning.trial_runs import TrialRuns

Progress = Callable[[int, int, str], None]  # steps done, steps in all, what comes next

# A first guess at what a race costs, in calls of its layer and in seconds.
_RACE, _CHECK = (30, 0.03), (3, 0.005)
_ROUND_SHARE = 0.7  # of the time that is left


class Racer(Observer):
    def __init__(self, runs: TrialRuns, discovery: Discovery, progress: Progress) -> None:
        self._runs, self._discovery, self._progress = runs, discovery, progress
        self._usages = discovery.usages
        self._skipped: set[CallSite] = set()
        self._deadline = self._ceiling = math.inf
        self.timings = Timings()
        self.raced: set[CallSite] = set()
        self.inaccurate = False  # the whole model's answers were, with the first winners

    def race_all(self, deadline: float) -> None:
        """Races come in the model's order, so with a deadline each pass takes the costliest few."""
        self._deadline = deadline
        if deadline == math.inf:
            # A graph poses a 16-bit layer's problem in float32, and may yet be given up.
            if self._discovery.capturing() and any(it.itemsize == 2 for _, it in self._usages):
                self._pass(in_graphs=False)
            self._pass()
            if self._runs.backward and self._usages.keys() - self.raced:
                self._pass(in_graphs=False)  # for what a graph took in, and a checkpoint will not
            return
        alike: defaultdict[Problem, list[CallSite]] = defaultdict(list)
        for site in self._usages:
            alike[site[1]].append(site)
        waiting = sorted(alike.values(), key=lambda it: sum(self._usages[s].seconds for s in it))
        correction, overhead = 1.0, self._discovery.pass_seconds
        while waiting and (left := deadline - time.perf_counter() - overhead) > 0:
            started, guess = time.perf_counter(), self._guess(waiting.pop())
            while waiting and correction * (guess + self._guess(waiting[-1])) < _ROUND_SHARE * left:
                guess += self._guess(waiting.pop())
            self._skipped = {site for sites in waiting for site in sites}
            self._deadline = deadline - overhead
            self._pass()
            correction = max(time.perf_counter() - started - overhead, 0.1 * guess) / guess

    def race_again(self, sites: Collection[CallSite], ceiling: float) -> None:
        """For candidates that err by at most `ceiling`."""
        self._skipped = self._usages.keys() - self.raced
        self._ceiling = ceiling
        self.raced.difference_update(sites)
        self._pass()

    def fill_in(self) -> None:
        """Gives a choice to what the limits left unraced."""
        for site in self._usages.keys() - self.raced:
            if self._discovery.allocation or site[1] not in site[0].plan.choices:
                settle_on(site, self._discovery.unraced(site))

    def _guess(self, alike: list[CallSite]) -> float:
        usage = self._usages[alike[0]]
        race, check = (n * usage.seconds / usage.calls + fixed for n, fixed in (_RACE, _CHECK))
        return race + check * (len(alike) - 1)

    def _pass(self, in_graphs: bool = True) -> None:
        discovery, allocation = self._discovery, self._discovery.allocation
        for layer in self._runs.layers.values() if allocation else ():
            layer.packed.clear()
        holding = any(discovery.advice(site) != Choice() for site in self._usages)
        capturing = discovery.capturing() if in_graphs else []
        self._runs.install(self, holding or bool(capturing), capturing)
        self._runs.run_all()
        if allocation:
            races = {site: trials_of(site) for site in self._usages if site in self.raced}
            for site, trial in allocation.choose(races).items():
                settle_on(
                    site, site[0].plan.choices.get(site[1], Choice()).with_candidate(trial.name)
                )

    def choose(
        self, layer: Layer, problem: Problem, context: CallContext, operands: Operands
    ) -> Choice:
        site, allocation = (layer, problem), self._discovery.allocation
        if site not in self._usages and not allocation:
            self._usages[site] = self._discovery.add(site)
        leanest = allocation.leanest.get(site) if allocation else None
        room = allocation.rooms.get(site, 0) if allocation else math.inf
        may_race = room >= (leanest.footprint if leanest else 0) and site not in self._skipped
        in_time = self._ceiling < math.inf or time.perf_counter() < self._deadline
        if site not in self.raced and may_race and in_time:
            self._progress(len(self.raced), len(self._usages) + 1, layer.name)
            limits = {"deadline": self._deadline, "ceiling": self._ceiling}
            layer.rooms = {problem: int(room)} if allocation else None
            try:
                advice = self._discovery.advice(site)
                layer.tune(problem, context, advice, operands, self.timings, **limits)
            finally:
                layer.rooms = {} if allocation else None
            self.raced.add(site)
            if allocation:
                memory.give_back()
        choice = layer.plan.choices.setdefault(problem, self._discovery.unraced(site))
        return choice.with_candidate(leanest.name) if leanest else choice

    def absorbed(self, layer: Layer, problem: Problem, calls: int = 0) -> None:
        if not calls:
            layer.plan.choices.setdefault(problem, Choice())  # for when a hook keeps it apart


def trials_of(site: CallSite) -> list[Trial]:
    layer, problem = site
    return layer.races[problem].trials if problem in layer.races else []


def chosen_trial(site: CallSite) -> Trial | None:
    name = site[0].plan.choices.get(site[1], Choice()).candidate
    return next((trial for trial in trials_of(site) if trial.name == name), None)


def settle_on(site: CallSite, choice: Choice) -> None:
    layer, problem = site
    layer.plan.choices[problem] = choice
    if problem in layer.races:
        layer.races[problem] = layer.races[problem]._replace(choice=choice)
