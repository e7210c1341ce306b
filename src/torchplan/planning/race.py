"""The race: check every candidate that may take part, time the right ones, pick the winner."""

import math
import statistics
import time
from collections.abc import Iterable
from typing import Any

from torchplan.candidates import OPERATIONS
from torchplan.common.shapes import Layout
from torchplan.common.units import format_size
from torchplan.nouns import machine
from torchplan.nouns.candidate import STOCK, Candidate
from torchplan.nouns.problem import GRADIENTS, Problem
from torchplan.nouns.timing import Trial
from torchplan.planning.bench import Bench, too_far
from torchplan.planning.evidence import Timings, key_of, stored_name
from torchplan.planning.screening import screen

# After each round, whoever's best time is this many times the leader's drops out.
_CUTS = (2.0, 1.4, 1.25, 1.2, 1.15, 1.15, 1.1, 1.1, 1.1, 1.1, 1.1)
_PATIENT = (8.0,) * 9  # under max_error, which weighs the losers too
_SECONDS = 0.25  # for one race's rounds, after the first three
_HOPELESS = 4  # times the leader, on a first run that is too long to be start-up cost
_START_UP = 0.1
_AFFORDABLE = 0.25  # seconds for a run of stock that only vouches for another candidate
_TIE = 1.03  # closer than this, the registry's order decides, so that tunings agree
_STOCK_MARGIN = 1.05  # and stock needs beating by this much, and by what dispatching a call costs
_DISPATCH = 4e-6
_HOST = 12e-6  # what it costs inside a model, with cold caches. A GPU may be waiting for that
_WELL_WITHIN = 3
_CUT = 60e-6  # what a second native call costs a graph, with its tensors and its check of weights
_CUT_BYTE = 1e-10  # and for the input, which is then a fresh tensor and cannot stay in a cache
_JOINING = ("pool", "attention")  # our kernels for these run in programs too
_HARMLESS_HOARD = 16 << 20

Entrant = tuple[Candidate[Any], Trial]


def race(
    bench: Bench, timings: Timings, deadline: float = math.inf, ceiling: float = math.inf
) -> list[Trial]:
    """A trial for every candidate. Of those whose timing is known, only the winner is checked.

    Nothing starts after the `deadline`. Candidates that err by more than `ceiling` are barred.
    """
    problem, shared = bench.problem, not bench.has_denormals
    trials = screen(bench.constraints, problem)
    everyone = list(zip(bench.constraints.candidates(problem), trials, strict=True))
    _bar_hopeless(bench, everyone)
    entrants = [entrant for entrant in everyone if entrant[1].status == "ok"]
    key = key_of(problem, bench.conditions, bench.has_narrow_weights)
    key = key if shared else key._replace(context=key.context + " denormal")
    known = timings.get(key, shared)
    for candidate, trial in entrants:
        trial.seconds = known.get(stored_name(candidate))
        joins = candidate.fuses or (candidate.native and OPERATIONS[problem.op].kind in _JOINING)
        trial.penalty = _cost_of_a_cut(problem) * (bench.conditions.in_graph and not joins)
        trial.penalty += _HOST * (problem.device != "cpu" and candidate.name != STOCK)
        trial.penalty += _cost_of_saving(problem) * (candidate.name == STOCK)
    stock, stocks = everyone[0]
    if stocks.status == "ok" and (stocks.seconds or 0) < _AFFORDABLE:
        bench.check(stock, stocks)
    contention = machine.Contention()
    if newly := _time_newcomers(bench, entrants, deadline):
        timings.note_miss(key, str(problem), "" if shared else "the data holds denormal numbers")
        hurried = time.perf_counter() + 2 * sum(newly.values()) > deadline
        timings.put(key, newly, shared and not (hurried or contention.was_high()))
    _overrule_stock(bench, entrants, stocks)
    while best := winner(trials):
        if best.error is None:
            bench.check(next(it for it, trial in entrants if trial is best), best)
        elif best.error > ceiling and best.name != STOCK:
            best.reject("barred", "errors would add up over the model")
        else:
            break
    return trials


def _cost_of_a_cut(problem: Problem) -> float:
    """In training, a fused layer falls into three nodes, with its input and its output between."""
    if problem.direction in GRADIENTS or problem.changing_weights:
        tensors = (problem.input, getattr(problem, "output", ()))
        return 10 * _CUT + 2 * _CUT_BYTE * problem.itemsize * sum(map(math.prod, tensors))
    return _CUT + _CUT_BYTE * problem.itemsize * math.prod(problem.input)


def _cost_of_saving(problem: Problem) -> float:
    """Stock's pooling keeps its input for the backward pass, which needs only the sizes."""
    saves = problem.direction == "grad_input" and OPERATIONS[problem.op].kind == "pool"
    if not (saves and problem.device == "cpu"):
        return 0.0
    return _CUT_BYTE * problem.itemsize * math.prod(problem.input)


def _overrule_stock(bench: Bench, entrants: list[Entrant], stock: Trial) -> None:
    """Stock may miss the tolerance by the data's fault, but not if another is well within it."""
    tolerance = bench.constraints.tolerance(bench.problem)
    if stock.status != "ok" or (stock.error or 0.0) <= tolerance:
        return
    for candidate, trial in entrants:
        if trial.status == "ok" and trial.error is None:
            bench.check(candidate, trial)
    rivals = [trial for _, trial in entrants if trial.status == "ok"]
    if any((trial.error or 0.0) <= tolerance / _WELL_WITHIN for trial in rivals):
        for trial in (it for it in rivals if it.name not in bench.constraints.narrow):
            if trial.error and trial.error > tolerance:
                trial.reject("wrong", too_far(trial.error, tolerance))


def _bar_hopeless(bench: Bench, everyone: list[Entrant]) -> None:
    problem = bench.problem
    follows = bench.conditions.held_input and OPERATIONS[problem.op].follows_layout(problem)
    arriving: Layout = "channels_last" if follows else problem.layout

    def doubt_about(candidate: Candidate[Any], trial: Trial) -> str:
        if candidate.hoards and (
            bench.constraints.room is not None or trial.scratch > _HARMLESS_HOARD
        ):
            return f"it would never give back {format_size(trial.scratch)}"
        if candidate.name in bench.constraints.narrow:  # it has a chance at some size
            return ""
        return candidate.hopeless(problem, arriving)

    doubts = [(trial, doubt_about(it, trial)) for it, trial in everyone if trial.status == "ok"]
    if not all(doubt for _, doubt in doubts):
        for trial, doubt in doubts:
            if doubt:
                trial.reject("barred", f"is not worth timing: {doubt}")


def _time_newcomers(bench: Bench, entrants: list[Entrant], deadline: float) -> dict[str, float]:
    """The known leader runs with them, to put their times on the scale of the known ones."""
    veterans = [it for it in entrants if it[1].seconds is not None and it[1].status == "ok"]
    newcomers = [it for it in entrants if it[1].seconds is None and it[1].status == "ok"]
    for candidate, trial in newcomers:
        slowest = max(bench.first_runs.values(), default=0.0)
        if trial.error is None and time.perf_counter() + 2 * slowest > deadline:
            trial.reject("barred", "the budget left no time for it")
        elif trial.error is None:
            bench.check(candidate, trial)
    newcomers = [it for it in newcomers if it[1].status == "ok"]
    if not newcomers:
        return {}
    veterans = [it for it in veterans if not it[0].lowers_to] or veterans
    leaders = sorted(veterans, key=lambda it: it[1].seconds or 0)[:1]
    for candidate, trial in leaders:
        if trial.error is None:
            bench.check(candidate, trial)
    leaders = [it for it in leaders if it[1].status == "ok"]
    seconds = _rounds(bench, leaders + newcomers, deadline)
    scale = next(((t.seconds or 0) / seconds[t.name] for _, t in leaders), 1.0)
    for _, trial in newcomers:
        trial.seconds = scale * seconds[trial.name] if trial.status == "ok" else None
    return {stored_name(it): trial.seconds for it, trial in newcomers if trial.seconds}


def _rounds(bench: Bench, entrants: list[Entrant], deadline: float) -> dict[str, float]:
    """Median times. Rivals take turns, so that a slow spell of the machine hits them all."""
    first_runs = {trial.name: bench.first_runs[trial.name] for _, trial in entrants}
    hopeless = max(_HOPELESS * min(first_runs.values()), _START_UP)
    running = [it for it in entrants if first_runs[it[1].name] <= hopeless]
    samples: dict[str, list[float]] = {trial.name: [] for _, trial in running}
    spent = 0.0
    for number, cut in enumerate(_PATIENT if bench.constraints.narrow else _CUTS):
        expected = sum(min(samples[t.name], default=first_runs[t.name]) for _, t in running)
        if time.perf_counter() + expected > deadline:
            break
        for candidate, trial in running[:: -1 if number % 2 else 1]:
            try:
                samples[trial.name].append(bench.time(candidate))
                spent += samples[trial.name][-1]
            except Exception as error:
                trial.reject("failed", f"raised {type(error).__name__} on a repeated call")
        best = {t.name: min(samples[t.name]) for _, t in running if t.status == "ok"}
        lead = min(best.values(), default=0.0)
        running = [it for it in running if best.get(it[1].name, math.inf) <= cut * lead]
        if (number >= 2 and spent > _SECONDS) or (number >= 1 and len(running) <= 1):
            break
    medians = {name: statistics.median_low(times) for name, times in samples.items() if times}
    return first_runs | medians


def winner(trials: Iterable[Trial]) -> Trial | None:
    """The fastest of those that are timed and not rejected, unless stock is nearly as fast."""
    timed = [
        (t, t.seconds + t.penalty) for t in trials if t.status == "ok" and t.seconds is not None
    ]
    lead = min((seconds for _, seconds in timed), default=0.0)
    for trial, seconds in timed:
        if seconds <= (lead * _STOCK_MARGIN + _DISPATCH if trial.name == STOCK else lead * _TIE):
            return trial
    return None
