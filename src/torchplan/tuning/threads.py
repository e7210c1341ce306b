"""Times a model on several numbers of threads: alone, or with enough workers to fill the cores."""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import msgspec
import torch

from torchplan.errors import UsageError
from torchplan.native import system
from torchplan.nouns.outcome import Outcome, ThreadTrial
from torchplan.tuning.trial_runs import TrialRuns

Goal = Literal["latency", "throughput"]

_ROUNDS, _SECONDS = 3, 0.1  # each count gets that long in every round
_LEAST_GAIN = 1.03
_HOPELESS = 2  # times the best so far, so that fewer threads are not tried


@contextlib.contextmanager
def using(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if threads == before:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _cores() -> int:
    return max(system.cores(), torch.get_num_threads())


def counts() -> list[int]:
    """The present one, then all cores and its halves."""
    halves = (_cores() >> shift for shift in range(_cores().bit_length()))
    return [*dict.fromkeys([torch.get_num_threads(), *halves])]


def _alone(runs: TrialRuns) -> float:
    passes: list[float] = []
    while len(passes) < 2 or (sum(passes[1:]) < _SECONDS and len(passes) < 10):
        passes.append(sum(runs.time(it, warm=True) for it in runs.examples))
    return statistics.median(passes[1:])


def _together(runs: TrialRuns, workers: int) -> float:
    """The mean seconds for a pass, while so many Python threads call the model."""
    threads, ready = torch.get_num_threads(), threading.Barrier(workers)
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")

    def work(run: Callable[[], None]) -> float:
        torch.set_num_threads(threads)  # a new thread has its own
        with torch.autocast("cpu", enabled=autocast[0], dtype=autocast[1]):
            try:
                run()
            finally:
                ready.wait()
            started, passes = time.perf_counter(), 0
            while passes < 2 or time.perf_counter() < started + _SECONDS:
                run()
                passes += 1
            return (time.perf_counter() - started) / passes

    with runs.unattended() as run, ThreadPoolExecutor(workers) as pool:
        return statistics.harmonic_mean(pool.map(work, [run] * workers))


def search(runs: TrialRuns, goal: Goal, among: Iterable[int]) -> list[ThreadTrial]:
    """The best first. The first of `among` stays the best unless another clearly gains."""
    cores = _cores()
    samples: dict[int, list[float]] = {count: [] for count in among}
    workers = {count: cores // count if goal == "throughput" else 1 for count in samples}

    def cost(count: int) -> float:
        return statistics.median(samples[count]) / workers[count]

    for _ in range(_ROUNDS):
        for count in [*samples]:
            timed = [it for it in samples if samples[it]]
            best = min(timed, key=cost, default=count)
            if any(count < it < best and cost(it) > _HOPELESS * cost(best) for it in timed):
                del samples[count]
                continue
            with using(count):
                alone = goal == "latency"
                seconds = _alone(runs) if alone else _together(runs, workers[count])
            samples[count].append(seconds)
    first = next(iter(samples))
    order = sorted(samples, key=lambda it: cost(it) * (1 if it == first else _LEAST_GAIN))
    return [ThreadTrial(it, workers[it], statistics.median(samples[it])) for it in order]


def tune_for(
    goal: Goal, runs: TrialRuns, tuning: Callable[[float], Outcome], deadline: float
) -> Outcome:
    """Thread counts are compared on tuned kernels, which are then tuned again for the best."""
    if goal == "throughput" and runs.backward:
        raise UsageError("threads='throughput' is for inference. Use 'latency', or model.eval().")
    started, among = time.perf_counter(), counts()
    outcome = tuning(started + (deadline - started) / 3)
    trials = search(runs, goal, among)
    if trials[0].threads != among[0]:
        with using(trials[0].threads):
            outcome = tuning(deadline)
    seconds = time.perf_counter() - started
    return msgspec.structs.replace(outcome, threads=(*trials,), tuning=seconds)
