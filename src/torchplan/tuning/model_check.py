"""The whole model has the last word: on whether the answers are the same, and whether it gains."""

import hashlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from torchplan.attaching.attach import graphs_in, suspended, without_graphs
from torchplan.errors import ExampleError
from torchplan.nouns import machine
from torchplan.nouns.choice import Choice
from torchplan.nouns.problem import GRADIENTS
from torchplan.planning.evidence import Timings, key_of_model
from torchplan.tuning.answers import Gap, gap_between
from torchplan.tuning.checking import gap_to_stock
from torchplan.tuning.discovery import Discovery, Outputs
from torchplan.tuning.examples import Example
from torchplan.tuning.first_pass import CallSite, Usages
from torchplan.tuning.racer import Racer, chosen_trial, settle_on, trials_of
from torchplan.tuning.trial_runs import TrialRuns

# Each attempt looks at a first part of the model, and replaces a share of the least accurate
# choices there. The first layers go first, since all that follows magnifies their errors.
_DEMOTIONS = ((1, 0), (1, 0.25), (0.1, 1), (0.1, 1), (0.3, 1), (1, 1), (1, 1), (1, 1))
_NEGLIGIBLE = 30  # times less than the worst error, even in a first layer
_LEAST_GAIN = 1.03
_UNLIKE = 4  # times the allowance, which rounding in another order does not explain in float32
_PAIRS = (3, 25)  # the fewest and the most
_SECONDS = 0.6  # for the pairs of one example, after the fewest
_ALL_SECONDS = 10.0  # for all examples
_SHORT, _LONG, _PLAIN_GAIN = 0.05, 0.8, 1.4
_BY_LAYER, _CLEAR_GAIN = 7, 1.15  # the most runs without graphs, and what settles it in two


class Comparison(NamedTuple):
    """Seconds for one example."""

    stock: float
    planned: float
    remembered: bool = False
    by_layer: float | None = None  # the plan's time without its graphs, as a multiple of `planned`

    def gains(self) -> bool:
        return self.stock > _LEAST_GAIN * self.planned

    def is_worth_graphs(self, trains: bool) -> bool:
        """A training run is long, so graphs only have to be no loss."""
        return self.by_layer is None or self.by_layer > (1 / _CLEAR_GAIN if trains else _LEAST_GAIN)


def set_capture(runs: TrialRuns, capture: bool) -> None:
    for layer in runs.layers.values():
        layer.settings = msgspec.structs.replace(layer.settings, capture=capture)


def _has_graphs(runs: TrialRuns) -> bool:
    return any(graphs.all_captures() for graphs in graphs_in(runs.model).values())


def is_forced(site: CallSite) -> bool:
    """Whether a pin, a rule or stock's own failing keeps a problem from stock."""
    chosen = chosen_trial(site)
    return chosen is not None and not chosen.is_stock and trials_of(site)[0].status != "ok"


def revert(sites: Iterable[CallSite], discovery: Discovery, stock_fits: bool) -> None:
    for site in sites:
        if discovery.allocation and not stock_fits:
            fallback = discovery.allocation.leanest.get(site)
        else:
            fallback = chosen_trial(site) if is_forced(site) else None
        settle_on(site, Choice(fallback.name) if fallback else Choice())


def keep_answers(
    runs: TrialRuns, discovery: Discovery, racer: Racer, expected: Outputs, deadline: float
) -> Gap:
    """Replaces the least accurate choices until outputs and gradients are stock's."""
    allowance = discovery.allowance()
    unlike = 1 if any(problem.itemsize == 2 for _, problem in discovery.usages) else _UNLIKE
    attempts = iter(_DEMOTIONS)
    for number in itertools.count():
        try:
            gap = gap_to_stock(runs, discovery, expected)
        except ExampleError:
            break
        if gap.is_within(allowance):
            return gap
        error = gap.outputs or 0.0
        if number == 0 and _has_graphs(runs) and allowance < error / unlike:
            # Code that asks whether it is being compiled may have taken another branch.
            with without_graphs(runs.model):
                by_layer = gap_between(runs.run_all(), expected)
            if by_layer.is_within(allowance):
                set_capture(runs, False)
                continue
        racer.inaccurate, directions = True, ("forward",) if error > allowance else GRADIENTS
        demoted = (_demote(discovery, racer, depth, share, directions) for depth, share in attempts)
        if time.perf_counter() > deadline or not any(demoted):
            break
    racer.inaccurate = True
    revert(racer.raced, discovery, stock_fits=False)
    return gap_to_stock(runs, discovery, expected)


def _demote(
    discovery: Discovery, racer: Racer, depth: float, share: float, directions: Iterable[str]
) -> bool:
    """Asks some choices to be three times as accurate as the worst is now."""
    raced = (site for site in discovery.usages if site in racer.raced)
    suspects = [site for site in raced if site[1].direction in (*directions, "backward")]
    chosen = {site: chosen_trial(site) for site in suspects}
    errors = {site: it.error or 0.0 for site, it in chosen.items() if it and not it.is_stock}
    first = {it: errors[it] for it in suspects[: round(depth * len(suspects))] if it in errors}
    ceiling = max(
        max(first.values(), default=0.0) / 3, max(errors.values(), default=0.0) / _NEGLIGIBLE
    )
    if rough := [site for site, error in first.items() if error > ceiling]:
        racer.race_again(rough[: max(round(share * len(rough)), 1)], ceiling)
    return bool(rough)


def compare(
    runs: TrialRuns, example: Example, usages: Usages, timings: Timings, deadline: float
) -> Comparison | None:
    """None if there is no time for it.

    The store keeps the time outside the raced layers, which serves other plans for the model too.
    """
    calls = sorted(f"{it.name} {problem!r} {use.calls}" for (it, problem), use in usages.items())
    description = {
        "op": "model",
        "model": type(runs.model).__name__,
        "calls": hashlib.sha256("\0".join(calls).encode(errors="replace")).hexdigest()[:32],
        "digest": runs.digest(example),
        "fused": any(layer.fuses() for layer in runs.layers.values()),
    }
    key = key_of_model(description, max((p.device for _, p in usages), default="cpu"))
    in_layers = _in_layers(usages)
    known = {} if timings.misses else timings.get(key)
    if {"stock", "rest"} <= known.keys() and known["rest"] + in_layers > 0:
        return Comparison(known["stock"], known["rest"] + in_layers, True, known.get("by_layer"))
    contention = machine.Contention()
    if comparison := time_against_stock(runs, example, deadline):
        seconds = {"stock": comparison.stock, "rest": comparison.planned - in_layers}
        seconds |= {"by_layer": comparison.by_layer} if comparison.by_layer else {}
        timings.put(key, seconds, timings.all_shared and not contention.was_high(), replace=True)
    return comparison


def for_each_example(
    discovery: Discovery, time_one: Callable[[int], Comparison | None]
) -> list[Comparison | None]:
    """Those that make the same calls share one. Once some have taken long, the others are scaled
    from the closest, by the time in their layers."""
    started, timed, found = time.perf_counter(), dict[Any, tuple[float, Any]](), []
    for at, usages in enumerate(discovery.by_example):
        calls, size = frozenset((site, it.calls) for site, it in usages.items()), _in_layers(usages)
        known = [
            (abs(math.log(size / own)), own, it)
            for own, it in timed.values()
            if it and own and size
        ]
        if calls not in timed and known[1:] and time.perf_counter() - started > _ALL_SECONDS:
            _, own, it = min(known, key=lambda each: each[0])
            found.append(it._replace(stock=it.stock * size / own, planned=it.planned * size / own))
            continue
        if calls not in timed:
            timed[calls] = size, time_one(at)
        found.append(timed[calls][1])
    return found


def _in_layers(usages: Usages) -> float:
    chosen = ((chosen_trial(site), use.calls) for site, use in usages.items())
    return sum(count * (trial.seconds or 0.0) for trial, count in chosen if trial)


def time_against_stock(
    runs: TrialRuns, example: Example, deadline: float, by_layer: bool = True
) -> Comparison | None:
    """Stock's median time, and that over the median gain of runs in turn."""
    pairs: list[tuple[float, float]] = []
    started = time.perf_counter()
    # Rewinding empties the caches, which a short call would have had to itself.
    warm = started < deadline and runs.time(example) < _SHORT
    pair_seconds = (time.perf_counter() - started) * 3 * (1 + warm)
    while len(pairs) < _PAIRS[0] or (len(pairs) < _PAIRS[1] and sum(map(sum, pairs)) < _SECONDS):
        if (started := time.perf_counter()) + pair_seconds > deadline:
            break
        with suspended(runs.model):
            stock = runs.time(example, warm)
        pairs.append((stock, runs.time(example, warm)))
        pair_seconds = time.perf_counter() - started
        if _is_plain(*pairs[0]):
            break
    if not pairs:
        return None
    before = statistics.median(stock for stock, _ in pairs)
    planned = before / statistics.median(stock / ours for stock, ours in pairs)
    ratio = _time_by_layer(runs, example, warm, deadline) if by_layer else None
    return Comparison(before, planned, by_layer=ratio)


def _is_plain(slow: float, fast: float) -> bool:
    """Whether one pair of long runs settles it."""
    return slow > _PLAIN_GAIN * fast and slow > _LONG


def _time_by_layer(runs: TrialRuns, example: Example, warm: bool, deadline: float) -> float | None:
    ratios: list[float] = []
    while _has_graphs(runs) and len(ratios) < _BY_LAYER and time.perf_counter() < deadline:
        with without_graphs(runs.model):
            by_layer = runs.time(example, warm or not ratios)
        ratios.append(by_layer / (planned := runs.time(example, warm)))
        if _is_plain(by_layer, planned):
            return ratios[-1]
        if len(ratios) > 1 and min(ratios) > _CLEAR_GAIN:
            break
    return statistics.median(ratios) if len(ratios) > 1 else None
