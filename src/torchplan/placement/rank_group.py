"""RankGroup: the ranks of a job that tune the same model on like hardware at the same time.

They talk through the job's key-value store and use no collective. So a rank that does not tune,
that comes late, or that raises holds the others up for a while at most, and the user's own
collectives stay in step. Whatever a rank does not get from the others, it can work out itself.
"""

import contextlib
import hashlib
import json
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from torchplan.native import private_devices

JOIN_TIMEOUT = 10.0  # for the others to start tuning
PATIENCE_SECONDS = 600.0  # for one that has started to finish a step
_JOIN_SHARE = 0.1  # of the time until a deadline
_POLL_SECONDS = 0.01


class RankGroup:
    """Every member calls the same methods in the same order. Alone, it does all the work."""

    def __init__(self, store: Any = None, rank: int = 0, turns: Mapping[int, int] | None = None):
        """`turns` says for each member how many times it has joined a rank group."""
        self._store, self._rank, self._turns = store, rank, dict(turns or {rank: 0})
        self._step = 0
        self.deadline = math.inf  # after which it waits for nobody, on the clock of perf_counter

    def __len__(self) -> int:
        return len(self._turns)

    def divide(self, tasks: Iterable[str]) -> set[str]:
        """This rank's part of its tasks. One that several ranks have goes to just one of them."""
        wanted = {rank: set(its) for rank, its in self._gather(sorted(tasks)).items()}
        takers = {
            task: [rank for rank in wanted if task in wanted[rank]]
            for task in set().union(*wanted.values())
        }
        load, mine = Counter[int](), set()
        for task in sorted(takers, key=lambda task: (len(takers[task]), task)):
            owner = min(takers[task], key=load.__getitem__)
            load[owner] += 1
            if owner == self._rank:
                mine.add(task)
        return mine

    def pool(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Everybody's results, which JSON must be able to hold. Of two, the lower rank's counts."""
        gathered = reversed(self._gather(dict(results)).values())
        return {task: result for its in gathered for task, result in its.items()}

    def disputed(self, decisions: Mapping[str, str]) -> set[str]:
        """The matters that another rank has decided differently."""
        gathered = self._gather(dict(decisions)).values()
        return {
            key for key, own in decisions.items() if any(it.get(key, own) != own for it in gathered)
        }

    def leave(self) -> None:
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                self._store.set(self._key(self._rank, "left"), "")

    def _key(self, rank: int, what: object) -> str:
        return f"{rank}/{self._turns[rank]}/{what}"

    def _gather(self, own: Any) -> dict[int, Any]:
        """What each member that is still there has for this step, in the order of their ranks."""
        self._step += 1
        gathered, store = {self._rank: own}, self._store
        if store is None:
            return gathered
        with contextlib.suppress(RuntimeError):  # the store goes with the process that hosts it
            store.set(self._key(self._rank, self._step), json.dumps(own))
            for _ in _polling(PATIENCE_SECONDS, self.deadline):
                for rank in self._turns.keys() - gathered.keys():
                    has_left = store.check([self._key(rank, "left")])
                    if store.check([key := self._key(rank, self._step)]):
                        gathered[rank] = json.loads(store.get(key))
                    elif has_left:
                        del self._turns[rank]
                if gathered.keys() == self._turns.keys():
                    break
        self._turns = {rank: self._turns[rank] for rank in gathered}
        return dict(sorted(gathered.items()))


def _polling(seconds: float, deadline: float) -> Iterator[None]:
    deadline = min(deadline, time.perf_counter() + seconds)
    yield
    while time.perf_counter() < deadline:
        time.sleep(_POLL_SECONDS)
        yield


def _join(store: Any, rank: int, ranks: int, subject: str, seconds: float) -> dict[int, int]:
    """The turns of the ranks that are here for the same subject.

    Ranks count their turns apart, as some may tune more often than others. A turn that this rank
    has met before is passed over, and so is one that ended before this rank came.
    """
    turn = store.add(f"{rank}/turns", 1)
    store.set(f"{rank}/{turn}/subject", subject)
    met = {other: store.add(f"{rank}/met/{other}", 0) for other in range(ranks) if other != rank}
    turns = {rank: turn}
    for _ in _polling(seconds, math.inf):
        for other, last in list(met.items()):
            its = store.add(f"{other}/turns", 0)
            if its > last and store.check([key := f"{other}/{its}/subject"]):
                is_over = store.check([f"{other}/{its}/left"])
                has_met = store.add(f"{other}/met/{rank}", 0) == turn
                # Or it may have met this rank in a later turn than the one that was read.
                if not is_over or (has_met and store.add(f"{other}/turns", 0) == its):
                    turns |= {other: its} if store.get(key).decode() == subject else {}
                    store.add(f"{rank}/met/{other}", its - met.pop(other))
        if not met:
            break
    return turns


@contextlib.contextmanager
def joining(subject: str, deadline: float = math.inf) -> Iterator[RankGroup]:
    """A rank group of the ranks that come with an equal `subject` at about this time."""
    group, find_store = RankGroup(), private_devices.default_store
    if find_store and dist.is_initialized() and dist.get_world_size() > 1:
        digest = hashlib.sha256(subject.encode(errors="replace")).hexdigest()
        seconds = min(JOIN_TIMEOUT, _JOIN_SHARE * (deadline - time.perf_counter()))
        with contextlib.suppress(RuntimeError):
            store, rank = dist.PrefixStore("torchplan", find_store()), dist.get_rank()
            group = RankGroup(
                store, rank, _join(store, rank, dist.get_world_size(), digest, seconds)
            )
    try:
        group.deadline = deadline
        yield group
    finally:
        group.leave()
