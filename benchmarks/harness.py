"""Timing for special cases, and the tables that the benchmarks print."""

import operator
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from torchplan.comparing.comparison import OURS, Result

TOLERANCE = 1e-3  # on Whisper, rounding alone brings every peer close to 1e-4


def _is_right(result: Result) -> bool:
    return result.status == "ok" and (result.difference or 0) < TOLERANCE


def cells(results: Mapping[str, Result], peers: Sequence[str], rivals: Sequence[str]) -> list[str]:
    """torchplan's milliseconds, each peer's with its ratio, and the ratio of the best rival."""
    ours = results[OURS]
    assert _is_right(ours), f"torchplan is off by {ours.difference:.0e}"

    def cell(it: Result | None) -> str:
        if it is None or not _is_right(it):
            return "" if it is None else {"ok": "wrong", "failed": "fails"}.get(it.status, "")
        return f"{milliseconds(it.seconds)} ({it.seconds / ours.seconds:.2f}x)"

    right = [results[it].seconds for it in rivals if it in results and _is_right(results[it])]
    best = f"{min(right) / ours.seconds:.2f}x" if right else ""
    return [milliseconds(ours.seconds), *(cell(results.get(it)) for it in peers), best]


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.{(seconds < 0.1) + (seconds < 0.01)}f}"


def faults(work: str, results: Mapping[str, Result]) -> Iterator[str]:
    for peer, it in results.items():
        if it.status in ("failed", "not installed"):
            yield f"On {work}, {peer}: {it.status} ({it.reason[:80]})."
        elif it.status == "ok" and not _is_right(it):
            yield f"On {work}, {peer} is off by {it.difference:.0e} of the largest output."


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
