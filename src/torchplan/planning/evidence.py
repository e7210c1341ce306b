"""Timings: what races have found, in this tuning and in the store."""

import contextlib
import json
import logging
import types
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from torchplan.candidates import OPERATIONS, is_registered
from torchplan.common import accuracy
from torchplan.errors import StoreError, StoreWarning
from torchplan.nouns import machine
from torchplan.nouns.candidate import STOCK, Candidate
from torchplan.nouns.choice import PlanData
from torchplan.nouns.problem import Problem
from torchplan.nouns.timing import Conditions
from torchplan.store.attempts import Attempt
from torchplan.store.timing_store import DamagedStore, Key, Seconds, TimingStore, default_path

_log = logging.getLogger("torchplan")
_warned: set[Path] = set()
_T = TypeVar("_T")
_SURROUNDINGS = ("held_input", "hold_output", "fuse", "cold_weights")


def _text(value: Any) -> str:
    return json.dumps(msgspec.to_builtins(value), sort_keys=True, separators=(",", ":"))


def key_of(problem: Problem, conditions: Conditions, narrow_weights: bool = False) -> Key:
    context = machine.context(problem.device, OPERATIONS[problem.op].kind)
    timed = msgspec.structs.asdict(conditions)
    del timed["in_graph"]
    if narrow_weights:
        timed["narrow_weights"] = True
    return Key(_text(problem), _text(timed), _text(context))


def key_of_model(description: Any, device: str) -> Key:
    """The context holds the precision of convolutions. Other layers have flags of their own."""
    precisions = {kind: accuracy.float32_precision(kind, device) for kind in ("linear", "rnn")}
    return Key(_text(description), _text(precisions), _text(machine.context(device, "conv")))


def stored_name(candidate: Candidate[Any]) -> str:
    """A user's kernel is timed again when its revision, or else its methods' code, changes."""
    if not is_registered(candidate):
        return candidate.name
    methods = [it for kind in type(candidate).__mro__ for it in vars(kind).values()]
    return f"{candidate.name}@{candidate.revision or digest_of_code(methods)}"


def attempt_of(candidate: Candidate[Any], problem: Problem) -> Attempt:
    """For any sizes, or each layer would take a run of its own to find the same fault."""
    context = machine.context(problem.device, OPERATIONS[problem.op].kind)
    where = {key: context.get(key) for key in ("gpu", "torch", "cudnn")}
    what = (stored_name(candidate), problem.op, problem.direction, problem.dtype)
    return Attempt(default_path(), _text([*what, where]))


def digest_of_code(values: Iterable[object]) -> int:
    """Of those that are functions."""
    codes = [it.__code__ for it in values if isinstance(it, types.FunctionType)]
    return zlib.crc32(repr(_essence(codes)).encode())


def _essence(codes: list[types.CodeType]) -> list[Any]:
    """What is the same in every process."""
    return [
        (
            code.co_code,
            code.co_names,
            [it for it in code.co_consts if isinstance(it, int | float | str | tuple)],
            _essence([it for it in code.co_consts if isinstance(it, types.CodeType)]),
        )
        for code in codes
    ]


class Timings:
    """The store never stops a job: if it fails, there is one warning, and timings last a tuning."""

    def __init__(self) -> None:
        self._store = TimingStore(default_path())
        self._readable = self._writable = True
        self.known: dict[Key, Seconds] = {}
        self.all_shared = True
        self.misses: Counter[str] = Counter()  # the races that were timed, by reason

    def get(self, key: Key, shared: bool = True) -> Seconds:
        if key not in self.known and shared and self._readable:
            stored = self._attempt(lambda: self._store.get(key))
            self._readable = stored is not None
            self.known[key] = stored or {}
        return self.known.get(key, {})

    def put(self, key: Key, seconds: Seconds, shared: bool = True, replace: bool = False) -> None:
        """What is not `shared` would mislead others, and stays out of the store."""
        self.known[key] = seconds if replace else seconds | self.known.get(key, {})
        self.all_shared &= shared
        if shared and self._readable and self._writable:
            added = self._attempt(lambda: self._store.add([(key, seconds)], replace))
            self._writable = added is not None

    def note_miss(self, key: Key, what: str, reason: str = "") -> None:
        reason = reason or self._why_missing(key)
        self.misses[reason] += 1
        _log.info("Timing %s: %s.", what, reason)

    def _why_missing(self, key: Key) -> str:
        if self.known.get(key):
            return "some candidates are new"
        others = self._attempt(lambda: self._store.keys_like(key)) if self._readable else []
        if not others:
            return "never timed" if self._readable else "the store cannot be read"
        closest = min((_contrast(other, key) for other in others), key=len)
        return f"timed only with {', '.join(closest)}"

    def _attempt(self, action: Callable[[], _T]) -> _T | None:
        try:
            try:
                return action()
            except DamagedStore as error:
                self._store.rebuild()
                self._warn(f"{error} What could be read from it is in a new one.")
                return action()
        except StoreError as error:
            self._warn(f"{error} New timings will not be remembered.")
            return None

    def _warn(self, message: str) -> None:
        if self._store.path not in _warned:
            _warned.add(self._store.path)
            warnings.warn(message, StoreWarning, stacklevel=2)


# The seconds of a plan's choice and of stock, for a layer's problem.
Times = dict[tuple[str, Problem | None], tuple[float | None, float | None]]


def times_of(plan: PlanData) -> Times:
    """From the races on the plan's machine that were held most nearly as its choices run."""
    races: defaultdict[str, list[tuple[dict[str, Any], Seconds]]] = defaultdict(list)
    with contextlib.suppress(StoreError, ValueError, TypeError):  # a damaged key ends the search
        for key, seconds in TimingStore(default_path()).races():
            facts = json.loads(key.conditions) | json.loads(key.context)
            if msgspec.structs.asdict(plan.machine).items() <= facts.items():
                races[key.problem].append((facts, seconds))
    times: Times = {}
    for name, layer in plan.layers.items():
        for problem, choice in layer.choices.items():
            candidate = choice.narrow or choice.candidate
            wanted = {"fuse": [*choice.fuse], "hold_output": choice.hold or bool(choice.fuse)}
            known = [
                ([facts.get(key) == it for key, it in wanted.items()], seconds)
                for facts, seconds in races[_text(problem)]
                if candidate in seconds
            ]
            if known:
                seconds = max(known, key=lambda it: it[0])[1]
                times[name, problem] = seconds[candidate], seconds.get(STOCK)
    return times


def _contrast(stored: Key, wanted: Key) -> list[str]:
    try:
        then, now = (json.loads(it.conditions) | json.loads(it.context) for it in (stored, wanted))
    except (ValueError, TypeError):
        return ["a damaged key"]
    names = [name for name in sorted(then | now) if then.get(name) != now.get(name)]
    words = (
        "other calls around it"
        if name in _SURROUNDINGS
        else f"{name} {then.get(name)} (now {now.get(name)})"
        for name in names
    )
    return [*dict.fromkeys(words)] or ["no result"]
