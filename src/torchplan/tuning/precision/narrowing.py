"""Narrowing: the part of a tuning that max_error adds, and its check on the whole model."""

import time
import warnings
from collections import Counter

import msgspec

from torchplan.candidates import NARROW
from torchplan.errors import PlanWarning
from torchplan.nouns.choice import ErrorBound
from torchplan.planning.constraints import Constraints
from torchplan.planning.evidence import Timings
from torchplan.runtime.layer import OTHER_WEIGHTS
from torchplan.tuning import model_check
from torchplan.tuning.answers import Gap, gap_between
from torchplan.tuning.discovery import Discovery
from torchplan.tuning.model_check import Comparison
from torchplan.tuning.precision.measure import Metric
from torchplan.tuning.precision.search import NoGain, Search
from torchplan.tuning.racer import Progress
from torchplan.tuning.trial_runs import TrialRuns

_SHARE = 0.6  # of a budget


class _Plans:
    """All layers' choices at one moment."""

    def __init__(self, runs: TrialRuns) -> None:
        layers = runs.layers.values()
        self._saved = [(it, it.plan.copy(), it.settings, dict(it.races)) for it in layers]

    def restore(self) -> None:
        for layer, plan, settings, races in self._saved:
            layer.plan, layer.settings, layer.races = plan.copy(), settings, dict(races)


class Narrowing:
    """Tuning in full precision must end by `start`."""

    def __init__(self, runs: TrialRuns, metric: Metric | None, deadline: float) -> None:
        self._metric = metric
        self._runs, self._asked = runs, runs.layers[""].settings.bound
        now = time.perf_counter()
        self.start = now + (1 - _SHARE) * (deadline - now) if self._asked else deadline
        self.deadline = deadline
        self._winners: _Plans | None = None

    def note_winners(self) -> None:
        """Graphs and fusions that gain nothing in full precision may yet carry narrow kernels."""
        self._winners = _Plans(self._runs) if self._asked else None

    def run(
        self,
        discovery: Discovery,
        timings: Timings,
        progress: Progress,
        full: list[Comparison],
        gap: Gap,
    ) -> tuple[list[Comparison], Gap]:
        """From the times and the difference to stock in full precision, to the final ones."""
        if not self._asked:
            return full, gap
        runs, plans = self._runs, _Plans(self._runs)
        (self._winners or plans).restore()
        seconds = sum(it.planned for it in full) or sum(discovery.seconds)
        search = Search(runs, discovery, seconds, self.deadline)
        try:
            search.run(self._metric, timings, progress)
            times = self._time(discovery, full)
        except NoGain as reason:
            plans.restore()
            found = {"curve": search.bound.curve, "reason": f"{reason}{self._pinned(gap)}"}
            self._set(bound := msgspec.structs.replace(self._asked, **found))
            warnings.warn(f"{bound}.", PlanWarning, stacklevel=4)
            return full, gap
        self._set(search.bound)
        runs.layers[""].warned.discard(OTHER_WEIGHTS)
        if discovery.expected and self._asked.metric:
            return times, gap_between(runs.run_all(), discovery.expected)
        return times, Gap(search.bound.error, None)

    def _time(self, discovery: Discovery, full: list[Comparison]) -> list[Comparison]:
        """As ratios to stock, which hold when the machine's speed drifts."""

        def time_one(at: int) -> Comparison | None:
            example = self._runs.examples[at]
            return model_check.time_against_stock(self._runs, example, self.deadline, False)

        timed = model_check.for_each_example(discovery, time_one) if full else []
        pairs = zip(full, timed, strict=True)
        times = [
            Comparison(it.stock, it.stock * now.planned / now.stock) for it, now in pairs if now
        ]
        if len(times) < len(full):
            return []
        if full and sum(it.planned for it in times) >= sum(it.planned for it in full):
            raise NoGain("the layers that it could narrow do not make the whole model faster")
        return times

    def _pinned(self, gap: Gap) -> str:
        pins = (pin for it in self._runs.layers.values() for pin in it.plan.pins)
        lowers = any(Constraints(pin=it.candidate).lowers() for it in pins)
        return f". But pins narrow some layers, and those err by {gap.worst or 0:.2g}" * lowers

    def _set(self, bound: ErrorBound) -> None:
        for layer in self._runs.layers.values():
            layer.settings = msgspec.structs.replace(layer.settings, bound=bound)

    def counts(self) -> dict[str, int]:
        """How many layers there are in each narrow precision."""
        layers = self._runs.layers.values()
        each = ({NARROW[c.narrow] for c in it.plan.choices.values() if c.narrow} for it in layers)
        return dict(sorted(Counter(name for names in each for name in names).items()))
