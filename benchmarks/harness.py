"""Interleaved timing, and the tables that the benchmarks print."""

import operator
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from torchplan.errors import summarize

Runner = Callable[[], object]

TOLERANCE = 1e-3  # on Whisper, rounding alone brings every peer close to 1e-4
_PAUSE, _MOST_PAUSES = 0.02, 15


def set_up(
    makers: Mapping[str, Callable[[], Runner]], error_of: Callable[[Runner], float]
) -> tuple[dict[str, Runner], dict[str, str]]:
    """The peers that give the right answer, and what is wrong with each of the others."""
    runners, faults = {}, {}
    for name, make in makers.items():
        try:
            error = error_of(run := make())
        except Exception as failure:
            faults[name] = f"fails: {summarize(failure)}"
            continue
        if error < TOLERANCE:
            runners[name] = run
        else:
            faults[name] = f"wrong: it is off by {error:.0e} of the largest output"
    return runners, faults


def _wait_for_quiet() -> None:
    """Until the last runtime's threads stop spinning. ONNX Runtime's go on for about 50 ms."""
    for _ in range(_MOST_PAUSES):
        used = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - used < _PAUSE / 10:
            return


def interleaved(
    contenders: Mapping[str, Callable[[], object]], rounds: int, seconds: float
) -> dict[str, float]:
    """Each one's median seconds for a call. In every round each gets a turn of about `seconds`."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            _wait_for_quiet()
            call()  # brings back its threads and its memory
            turn: list[float] = []
            while len(turn) < 3 or sum(turn) < seconds:
                start = time.perf_counter()
                call()
                turn.append(time.perf_counter() - start)
            samples[name].append(statistics.median(turn))
    return {name: statistics.median(times) for name, times in samples.items()}


def each_once(
    contenders: Mapping[str, Sequence[Callable[[], object]]], rounds: int
) -> dict[str, list[tuple[float, object]]]:
    """The seconds and the result of every call. In each round each makes its next few calls."""
    done: dict[str, list[tuple[float, object]]] = {name: [] for name in contenders}
    for turn in range(1, rounds + 1):
        for name, calls in list(contenders.items())[:: 1 if turn % 2 else -1]:
            for call in calls[len(done[name]) : len(calls) * turn // rounds]:
                start = time.perf_counter()
                result = call()
                done[name].append((time.perf_counter() - start, result))
    return done


def in_turn(contenders: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """For small differences. Each one's seconds are the first's, times their median ratio."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(turns):
        for name, call in list(contenders.items())[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - start)
    first = next(iter(samples.values()))
    return {
        name: statistics.median(first) * statistics.median(map(operator.truediv, times, first))
        for name, times in samples.items()
    }


def print_header(cells: Sequence[str]) -> None:
    print_row(cells)
    print("|---" * len(cells) + "|")


def print_row(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
