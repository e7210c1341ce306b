"""Spends max_memory where it buys the most time.

    peak = resident + all packed weights + the largest scratch + the fullest moment of a pass

where a moment is the activations that are alive, with the rest of a running candidate's workspace.
"""

import functools
import heapq
import itertools
from collections.abc import Mapping

from torchplan.candidates import OPERATIONS
from torchplan.common.units import format_size
from torchplan.errors import RuleError
from torchplan.nouns.operation import ForwardBackward
from torchplan.nouns.timing import Trial
from torchplan.planning.constraints import name_layer
from torchplan.planning.race import winner
from torchplan.tuning.first_pass import CallSite, Usages
from torchplan.tuning.memory_tracker import MemoryTracker

_SAMPLED_CHECK = 8 << 20  # the most that judging a result by samples takes
_CHECK_PER_BYTE = 4  # of the operands: float64 copies, and the differences
# On top of a peak, for the code that oneDNN generates, the BLAS's buffers and our own objects.
_RESERVE_SHARE, _MOST_RESERVE = 12, 32 << 20

Picks = Mapping[CallSite, Trial]


class Allocation:
    """`leanest` is what the first pass ran. `spare` is resident too, but only while tuning."""

    def __init__(
        self,
        limit: int,
        resident: int,
        spare: int,
        tracker: MemoryTracker,
        usages: Usages,
        leanest: Picks,
    ) -> None:
        self.resident, self._spare = resident, spare
        self.spendable = max(limit * _RESERVE_SHARE // (_RESERVE_SHARE + 1), limit - _MOST_RESERVE)
        self.activations, self._usages, self.leanest = tracker.peak, usages, leanest
        least = self.peak(leanest)
        if (needed := least + min(least // _RESERVE_SHARE, _MOST_RESERVE)) > limit:
            site = max(leanest, key=lambda it: self._moment(it, leanest[it]), default=None)
            moment = self._moment(site, leanest[site]) if site else 0
            name = site[0].name if site and moment >= tracker.peak else tracker.layer_at_peak
            raise RuleError(
                f"max_memory is {format_size(limit)}, and {name_layer(name)} needs "
                f"{format_size(needed - resident)} beside {format_size(resident)} of weights and "
                f"inputs. The smallest max_memory that would work is {needed} "
                f"({format_size(needed)})."
            )

    def _checking(self, site: CallSite) -> int:
        in_full = _CHECK_PER_BYTE * self._usages[site].operands
        is_forward_backward = isinstance(OPERATIONS[site[1].op], ForwardBackward)
        return in_full if is_forward_backward else min(in_full, _SAMPLED_CHECK)

    def _moment(self, site: CallSite, trial: Trial, tuning: bool = True) -> int:
        checking = self._checking(site) if tuning and not trial.is_stock else 0
        return self._usages[site].alive + (trial.workspace or 0) - trial.scratch + checking

    def _parts(self, picks: Picks, tuning: bool = True) -> tuple[int, int, int]:
        moments = (self._moment(site, trial, tuning) for site, trial in picks.items())
        return (
            sum(trial.packed for trial in picks.values()),
            max((trial.scratch for trial in picks.values()), default=0),
            max(self.activations, max(moments, default=0)),
        )

    def peak(self, picks: Picks, tuning: bool = True) -> int:
        return self.resident + self._spare * tuning + sum(self._parts(picks, tuning))

    @functools.cached_property
    def rooms(self) -> dict[CallSite, int]:
        """For a race's entrants, while the other layers are as lean as they can be."""
        free = self.spendable - self.resident - self._spare - sum(self._parts(self.leanest)[:2])
        return {site: free - it.alive - self._checking(site) for site, it in self._usages.items()}

    def fits_beside(self, picks: Picks, stock: Picks) -> bool:
        """Whether stock PyTorch can run while `picks` keep their packed weights and scratch."""
        kept = sum(self._parts(picks)[:2])
        return kept + self.peak(stock) <= self.spendable

    def choose(self, races: Mapping[CallSite, list[Trial]]) -> dict[CallSite, Trial]:
        """Each race's winner if all fit. Otherwise the best seconds for a byte come first."""
        picks = dict(self.leanest)
        winners = {site: best for site, trials in races.items() if (best := winner(trials))}
        if self.peak(picks | winners) <= self.spendable:
            return picks | winners
        timed = {
            site: [it for it in trials if it.status == "ok" and it.seconds is not None]
            for site, trials in races.items()
        }
        for site, trials in timed.items():
            picks[site] = next((it for it in trials if it.name == picks[site].name), picks[site])
        parts, free = self._parts(picks), self.spendable - self.resident - self._spare

        def upgrade(site: CallSite, trial: Trial) -> tuple[float, tuple[int, int, int]]:
            """Minus the seconds gained for each byte, and the parts of the peak after it."""
            now = picks[site]
            after = (
                parts[0] + trial.packed - now.packed,
                max(parts[1], trial.scratch),
                max(parts[2], self._moment(site, trial)),
            )
            slowest = 2 * max(it.seconds or 0 for it in timed[site])
            gain = ((now.seconds or slowest) - (trial.seconds or 0)) * self._usages[site].calls
            return -gain / max(sum(after) - sum(parts), 1), after

        order = itertools.count()
        offers = [(upgrade(s, it)[0], next(order), s, it) for s in timed for it in timed[s]]
        heapq.heapify(offers)
        while offers:
            _, _, site, trial = heapq.heappop(offers)
            worth, after = upgrade(site, trial)
            if worth >= 0 or sum(after) > free:
                continue
            if offers and worth > offers[0][0]:  # it has lost value since it was offered
                heapq.heappush(offers, (worth, next(order), site, trial))
            else:
                picks[site], parts = trial, after
        return picks
