"""MemoryTracker: the bytes that the tensors made in one pass hold, as they come and go."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchplan.common import accuracy
from torchplan.common.trees import tensors_in
from torchplan.common.units import format_size
from torchplan.errors import RuleError
from torchplan.native import private
from torchplan.nouns.timing import Trial
from torchplan.planning.constraints import name_layer
from torchplan.runtime import fallback

# A pass that breaks the limit goes on up to this size, so that the error can give the exact need.
_HARMLESS = 256 << 20


def _storages(tensors: Iterable[Tensor]) -> dict[int, torch.UntypedStorage]:
    with private.without_overrides():
        dense = (it for it in tensors if private.has_storage(it) and not it.is_meta)
        return {id(storage): storage for storage in (it.untyped_storage() for it in dense)}


def bytes_held(tensors: Iterable[Tensor]) -> int:
    return sum(storage.nbytes() for storage in _storages(tensors).values())


class MemoryTracker:
    def __init__(self, limit: int, resident: int) -> None:
        self._limit, self._resident = limit, resident
        self._watched: dict[int, weakref.ref[Any]] = {}
        self._paused = False
        self._layer = ""  # the last to make a call
        self.alive = self.peak = 0
        self.layer_at_peak = ""

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        accuracy.pattern_like(torch.empty(0, device="cpu"))  # its table is no part of a pass
        watcher = fallback.tolerating(private.operator_watcher(self._operator))
        with torch.autograd.set_multithreading_enabled(False), watcher:
            yield

    @contextlib.contextmanager
    def call(self, layer: str, trial: Trial) -> Iterator[None]:
        """What a candidate allocates is its workspace, which it has declared."""
        self._layer = layer
        self._require(self.alive + trial.footprint)
        paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = paused

    def add(self, results: Any, operands: Any) -> None:
        given = _storages(tensors_in(operands))
        for key, storage in _storages(tensors_in(results)).items():
            if key not in given and key not in self._watched:
                self._watch(key, storage)
        if self.alive > self.peak:
            self.peak, self.layer_at_peak = self.alive, self._layer
            self._require(self.alive)

    def _watch(self, key: int, storage: torch.UntypedStorage) -> None:
        size = storage.nbytes()

        def freed(_: object) -> None:
            self.alive -= size
            del self._watched[key]

        self.alive += size
        self._watched[key] = weakref.ref(storage, freed)

    def _operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        results = operator(*args, **kwargs)
        if not self._paused:
            self.add(results, (args, kwargs))
        return results

    def _require(self, needed: int) -> None:
        if needed > max(self._limit - self._resident, _HARMLESS):
            total = self._resident + needed
            raise RuleError(
                f"max_memory is {format_size(self._limit)}, and {name_layer(self._layer)} needs "
                f"{format_size(needed)} beside {format_size(self._resident)} of weights and "
                f"inputs. The smallest max_memory that would work is at least {total} "
                f"({format_size(total)}); later layers were not run."
            )
