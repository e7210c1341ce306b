"""Finds the fastest plan on the frontier whose error is within max_error, and verifies it."""

import contextlib
import math
import time
import warnings
from collections import defaultdict
from typing import Any

import msgspec

from torchplan.attaching.attach import suspended
from torchplan.common import accuracy
from torchplan.errors import PlanWarning
from torchplan.planning import frontier
from torchplan.planning.evidence import Timings
from torchplan.planning.frontier import Move, Option
from torchplan.tuning.discovery import Discovery
from torchplan.tuning.examples import Example
from torchplan.tuning.first_pass import CallSite
from torchplan.tuning.precision import realism, sensitivity
from torchplan.tuning.precision.measure import Measure, Metric
from torchplan.tuning.precision.probe import Probe
from torchplan.tuning.precision.savings import Savings, unit_of
from torchplan.tuning.racer import Progress, settle_on
from torchplan.tuning.trial_runs import TrialRuns

# The share of max_error that the examples may use, since other inputs err more. With few of them,
# the worst is further from the worst there is.
_AIM, _AIM_WITH_FEW = 0.8, 0.5
_UNSEEN = 2  # times max_error, for the rare input
_SENSITIVITY_SECONDS, _SEARCH_SECONDS, _SEARCH_STEPS = 45.0, 30.0, 9
_VERIFICATIONS, _RETREAT = 4, 0.8  # after each that fails, at most this share of the squared error
_LEAST_GAIN = 1.03


class NoGain(Exception):
    """The plan stays in full precision, for this reason."""


class Search:
    """`seconds` is what the examples take in full precision."""

    def __init__(
        self, runs: TrialRuns, discovery: Discovery, seconds: float, deadline: float
    ) -> None:
        self._runs, self._discovery = runs, discovery
        self._seconds, self._deadline = seconds, deadline
        bound = runs.layers[""].settings.bound
        assert bound
        self.bound = bound
        self._moves: list[Move] = []

    def run(self, metric: Metric | None, timings: Timings, progress: Progress) -> None:
        """Leaves the narrowed plan installed, or raises NoGain."""
        runs = self._runs
        if runs.backward or any(it.went_backward for it in runs.examples):
            raise NoGain(
                "it is for inference, and the examples ran with gradients. Call model.eval() "
                "first, or pass backward=False"
            )
        if not (self.bound.max_error or metric):
            raise NoGain("every narrower arithmetic errs by more")
        runs.install()
        expected = self._discovery.expected
        with suspended(runs.model) if expected else contextlib.nullcontext():
            self._measure = Measure(runs, expected, metric)
            self._measure.check_metric(self.bound.max_error)
        aim = self._aim() * self.bound.max_error
        progress(0, 3, "timing narrow kernels")
        races = Savings(self._discovery.usages, timings, time.perf_counter() + self._time_for(1e9))
        savings = races.measure(runs) if races.entrants else {}
        self._time_for(0)
        if not savings:
            raise NoGain("no narrower candidate is allowed and faster in any layer")
        progress(1, 3, "measuring errors")
        choosing, held_out = self._split()
        self._probe, self._layers = Probe(savings), [layer for layer, _ in savings]
        self._install_probe()
        seconds = self._time_for(_SENSITIVITY_SECONDS)
        options = sensitivity.options_for(runs, self._probe, choosing, savings, seconds)
        self._moves = frontier.moves_for(options)
        count, errors = self._furthest(len(self._moves), choosing, aim)
        curve = ((it, self._gain(at)) for at, it in sorted(errors.items()) if it < math.inf)
        self.bound = msgspec.structs.replace(
            self.bound, curve=tuple((*map(_round, it),) for it in curve)
        )
        progress(2, 3, "verifying the error")
        if hidden := self._discrete(held_out):
            count, more = self._furthest(count, hidden, self.bound.max_error)
            errors[count] = max(errors.get(count, 0.0), more.get(count, 0.0))
        self._verify(count, len(held_out), aim, errors if self._discrete(runs.examples) else {})
        for (layer, problem), trials in races.trials.items():  # for reports, and later pins
            known = {
                it.name: it for it in trials if it.name in races.entrants[unit_of(layer, problem)]
            }
            if raced := layer.races.get(problem):
                merged = [known.get(it.name, it) for it in raced.trials]
                layer.races[problem] = raced._replace(trials=merged)

    def _aim(self) -> float:
        examples = self._runs.examples
        inputs = realism.count_inputs(examples, self._measure.answers.values())
        if doubts := " and ".join(realism.doubts(examples, inputs)):
            warnings.warn(
                f"The examples {doubts}, so other inputs may err by more than max_error. Give "
                "eight or more real ones.",
                PlanWarning,
                stacklevel=6,
            )
        return _AIM if inputs >= realism.FEWEST_INPUTS and examples[1:] else _AIM_WITH_FEW

    def _time_for(self, seconds: float) -> float:
        """For one part of the search, under a budget."""
        left = self._deadline - time.perf_counter()
        if left < self._seconds:
            raise NoGain("the budget left no time to measure errors")
        return min(seconds, left / 3)

    def _split(self) -> tuple[list[Example], list[Example]]:
        """Every third is held out, and so are those that the search has no time for."""
        examples = self._runs.examples
        each = sum(self._discovery.seconds) / len(examples)
        affordable = max(int(self._time_for(_SEARCH_SECONDS) / _SEARCH_STEPS / each), 2)
        choosing = [it for at, it in enumerate(examples) if at % 3 != 1][:affordable]
        return choosing, [it for it in examples if it not in choosing]

    def _discrete(self, examples: list[Example]) -> list[Example]:
        """Those that answer for their last layer's result, which only the probe sees."""
        answers = self._measure.answers
        return [it for it in examples if not (self.bound.metric or answers[it].floats())]

    def _install_probe(self) -> None:
        self._settle({})
        self._runs.install(self._probe, capturing=self._runs.capturing(self._layers))

    def _furthest(
        self, most: int, examples: list[Example], aim: float
    ) -> tuple[int, dict[int, float]]:
        """How many moves stay within the aim under the probe, and the error at each count tried."""
        probe, measure, worst = self._probe, self._measure, dict[int, float]()

        def error_on(example: Example) -> float:
            probe.begin(example)
            return measure.error_on(example, lambda: probe.last_result)

        probe.narrow = {}
        for example in (it for it in self._discrete(examples) if it not in measure.last_results):
            for _ in range(1 + (example not in probe.reached)):
                error_on(example)
            if probe.last_result is not None:
                measure.last_results[example] = probe.last_result

        def passes(count: int) -> bool:
            if time.perf_counter() + 2 * self._seconds > self._deadline:
                return False
            chosen = frontier.after(self._moves, count)
            probe.narrow = {unit: it.candidate for unit, it in chosen.items()}
            errors = {it: error_on(it) for it in examples}
            worst[count] = max(errors.values())
            return worst[count] <= aim and measure.rare(errors) <= _UNSEEN * self.bound.max_error

        return frontier.furthest(most, passes), worst

    def _gain(self, count: int) -> float:
        saved = sum(it.saving for it in frontier.after(self._moves, count).values())
        return frontier.gain(self._seconds, saved)

    def _verify(self, count: int, held_out: int, aim: float, probed: dict[int, float]) -> None:
        """In programs, as it will run. They add in another order, which moves each rounding."""
        runs, moves = self._runs, self._moves
        limit = self.bound.max_error if held_out else (aim + self.bound.max_error) / 2
        for attempt in range(_VERIFICATIONS):
            if self._gain(count) < _LEAST_GAIN:
                break
            self._settle(frontier.after(moves, count))
            runs.install()
            errors = {it: self._measure.error_on(it) for it in runs.examples}
            worst = max(errors, key=errors.__getitem__)
            rare = self._measure.rare(errors) / _UNSEEN
            if max(errors[worst], rare) <= limit:
                found: dict[str, Any] = {
                    "error": _round(max(errors[worst], probed.get(count, 0.0))),
                    "gain": _round(self._gain(count)),
                }
                found |= {"held_out": held_out, "weights": accuracy.digest_of(runs.model)}
                self.bound = msgspec.structs.replace(self.bound, **found)
                return
            share = _RETREAT ** (attempt + 1)
            most = share * frontier.variance_after(moves, count)
            count = max(at for at in range(count) if frontier.variance_after(moves, at) <= most)
            room = errors[worst] * limit / rare * share**0.5 if rare > limit else aim
            self._install_probe()
            count, _ = self._furthest(count, [worst], min(room, aim))
        self._time_for(0)
        raise NoGain("no plan that is faster stays within it")

    def _settle(self, chosen: dict[CallSite, Option]) -> None:
        shares: defaultdict[object, float] = defaultdict(float)
        for (layer, _), option in chosen.items():
            shares[layer] += option.variance
        total = sum(shares.values())
        for layer in self._runs.layers.values():
            for problem, choice in layer.plan.choices.items():
                own = None if problem.changing_weights else chosen.get(unit_of(layer, problem))
                settle_on((layer, problem), choice.narrowed(own.candidate if own else ""))
            module = layer.module() if layer in shares else None
            layer.plan.error_share = (
                _round(shares[layer] / total) if module is not None and total else 0.0
            )
            layer.plan.weights = "" if module is None else accuracy.digest_of(module)


def _round(number: float) -> float:
    return float(f"{number:.3g}")
