"""Ranks that tune one model together each time a part of it, and end with the same choices."""

import contextlib
import json
import time
from collections.abc import Iterator

from torchplan.nouns.choice import Choice
from torchplan.nouns.machine import Machine
from torchplan.nouns.operation import Operands
from torchplan.nouns.problem import Problem
from torchplan.nouns.timing import Conditions
from torchplan.placement import rank_group
from torchplan.planning.evidence import Timings, key_of
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import CallContext
from torchplan.store.timing_store import Key
from torchplan.tuning import model_check
from torchplan.tuning.discovery import Discovery
from torchplan.tuning.racer import Progress, Racer
from torchplan.tuning.trial_runs import TrialRuns

_OWN_PART = 0.5  # of a budget; the rest is for checking what the others found


def _task(problem: Problem) -> str:
    """With the hardware and the flags, so that only like ranks have a task in common."""
    return json.dumps(key_of(problem, Conditions()))


class _PartRacer(Racer):
    """Races its own problems. The others run as planned, so that their results arrive alike."""

    def __init__(
        self, runs: TrialRuns, discovery: Discovery, progress: Progress, own: set[Problem]
    ) -> None:
        super().__init__(runs, discovery, progress)
        self._own = own

    def choose(
        self, layer: Layer, problem: Problem, context: CallContext, operands: Operands
    ) -> Choice:
        if problem in self._own:
            return super().choose(layer, problem, context, operands)
        advice, allocation = self._discovery.advice((layer, problem)), self._discovery.allocation
        leanest = allocation.leanest.get((layer, problem)) if allocation else None
        return advice.with_candidate(leanest.name) if leanest else advice


class Sharing:
    def __init__(self, runs: TrialRuns, ranks: rank_group.RankGroup) -> None:
        self._runs, self._group = runs, ranks

    def time_together(
        self, discovery: Discovery, timings: Timings, progress: Progress, deadline: float
    ) -> None:
        """Adds all ranks' timings. Each rank still checks the winners on its own data."""
        if len(self._group) == 1:
            return
        problems = {_task(problem): problem for _, problem in discovery.usages}
        own = {problems[task] for task in self._group.divide(problems)}
        racer, now = _PartRacer(self._runs, discovery, progress, own), time.perf_counter()
        racer.timings = timings
        racer.race_all(now + _OWN_PART * (deadline - now))
        found = {
            json.dumps(key): (it, timings.all_shared) for key, it in timings.known.items() if it
        }
        for text, (seconds, may_store) in self._group.pool(found).items():
            key = Key(*json.loads(text))
            if timings.known.get(key) != seconds:
                timings.put(key, seconds, may_store, replace=True)

    def agree(self, discovery: Discovery) -> None:
        """A choice that one rank has found wrong on its data, or no gain, is dropped by all."""
        if len(self._group) == 1:
            return
        sites = {f"{site[0].name} {_task(site[1])}": site for site in discovery.usages}
        choices = {name: repr(it.plan.choices[problem]) for name, (it, problem) in sites.items()}
        disputed = [sites[name] for name in self._group.disputed(choices)]
        model_check.revert(disputed, discovery, stock_fits=False)


@contextlib.contextmanager
def sharing(runs: TrialRuns, deadline: float) -> Iterator[Sharing]:
    """With the ranks that are tuning the same model under the same rules, if there are any."""
    constraints = [
        (name, it.plan.pins, it.plan.rules, it.settings) for name, it in runs.layers.items()
    ]
    subject = repr((type(runs.model).__name__, Machine.here(), constraints))
    with rank_group.joining(subject, deadline) as ranks:
        yield Sharing(runs, ranks)
