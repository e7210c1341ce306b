"""The frontier: plans that trade error for time, each one move on from the last.

The squared errors that layers cause in the output add up. So the best order of moves is that of the
seconds saved for each unit of squared error, whatever the budget.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple


class Option(NamedTuple):
    """A narrow candidate for one layer, beside its full precision."""

    candidate: str
    saving: float  # seconds
    variance: float  # that it causes in the model's output


class Move(NamedTuple):
    layer: Any
    option: Option
    worth: float


_FULL = Option("", 0.0, 0.0)
_LEAST_VARIANCE, _MOST_GAIN = 1e-30, 8
_FEWEST, _DEVIATIONS = 3, 3
_UNTOUCHED = 100  # an error so many times below the largest has met no narrow layer
_SHIFT = 6  # deviations. It is twice the above, since a few examples give a poor estimate of one
_FAR = 1.25  # from zero, in halves of the range. Probabilities and what a ReLU gives are at 1
_RAREST = 5  # times the largest. Errors that suggest more are of several kinds of input


def _hull(layer: Hashable, options: Sequence[Option]) -> Iterator[Move]:
    """Leaves out the options that a mix of their neighbours would beat."""
    at, worth = _FULL, float("inf")
    while faster := [it for it in options if it.saving > at.saving]:
        worths = {
            it: (it.saving - at.saving) / max(it.variance - at.variance, _LEAST_VARIANCE)
            for it in faster
        }
        at = max(faster, key=worths.__getitem__)
        worth = min(worth, worths[at])
        yield Move(layer, at, worth)


def moves_for(options: Mapping[Any, Sequence[Option]]) -> list[Move]:
    every = itertools.chain.from_iterable(itertools.starmap(_hull, options.items()))
    return sorted(every, key=lambda it: -it.worth)


def after(moves: Sequence[Move], count: int) -> dict[Any, Option]:
    return {it.layer: it.option for it in moves[:count]}


def variance_after(moves: Sequence[Move], count: int) -> float:
    return sum(it.variance for it in after(moves, count).values())


def gain(seconds: float, saved: float) -> float:
    """By the layers' own times, which together may come to more than the whole's."""
    return seconds / max(seconds - saved, seconds / _MOST_GAIN)


def rare(errors: Sequence[float]) -> float:
    """What an input in a hundred may reach, if errors are lognormal. Or 0, if these cannot tell.

    One text can magnify BERT's errors twenty times as much as the next.
    """
    most = max(errors, default=0.0)
    errors = [it for it in errors if it > most / _UNTOUCHED]
    if len(errors) < _FEWEST or most == math.inf:
        return 0.0
    logs = sorted(map(math.log, errors))
    middle, upper = statistics.median(logs), logs[-(len(logs) // 2) :]
    spread = statistics.fmean((it - middle) ** 2 for it in upper) ** 0.5  # small ones tell nothing
    return min(math.exp(min(middle + _DEVIATIONS * spread, 700)), _RAREST * most)


def shrinkage(ranges: Sequence[tuple[float, float]]) -> list[float]:
    """For the least and the greatest value of one output on each example: how many times smaller
    its largest may be on another input, where the same difference is then a larger error.

    Values that are all far from zero may shift together, as a language model's logits do.
    """
    middles = [(low + high) / 2 for low, high in ranges]
    if len(ranges) < _FEWEST or not all(map(math.isfinite, middles)):
        return [1.0] * len(ranges)
    nearest = max(abs(statistics.fmean(middles)) - _SHIFT * statistics.stdev(middles), 0.0)

    def ratio(middle: float, half: float) -> float:
        if abs(middle) <= _FAR * half:
            return 1.0
        least = min(abs(middle), nearest) + half
        return (abs(middle) + half) / max(least, (abs(middle) + half) / _RAREST)

    return [ratio(it, high - it) for it, (_, high) in zip(middles, ranges, strict=True)]


def furthest(count: int, passes: Callable[[int], bool]) -> int:
    """How many of `count` moves pass, by bisection.

    Errors need not grow with every move. A laxer test still never gives fewer.
    """
    if not count or passes(count):
        return count
    good, bad = 0, count
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if passes(middle) else (good, middle)
    return good
