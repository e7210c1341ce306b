"""Packed weights, kept for as long as the weights stay the same.

Identity, address and version catch most changes. Writes through `.data`, numpy or a flat buffer
show in none of them, so the values are watched too: all of them if they are few, have no version or
the user asks, else a sampled element in every filter and every input channel.
"""

import functools
import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchplan.native import memory, private
from torchplan.nouns.candidate import Kernel
from torchplan.nouns.choice import WeightCheck
from torchplan.planning.solver import Packer, pack_anew

_MOST_FORMS = 4  # of one weight


def base_of(weight: Tensor) -> Tensor:
    """The parameter of which a matrix is a view, such as its transpose. Or else itself."""
    base = private.view_base(weight)
    return (
        base if type(base) is nn.Parameter and weight.dim() == 2 and not weight.is_neg() else weight
    )


class _Entry:
    """One weight and its packed forms. It keeps the weight alive, so its `id` is not reused."""

    def __init__(self, weight: Tensor, groups: int, check: WeightCheck) -> None:
        self.weight = weight
        self.marks = (weight.data_ptr(), private.version(weight), weight.stride(), weight.shape)
        self.values = weight = weight.detach()  # which keeps the memory if `data` is set
        in_full = check == "full" or weight.is_inference() or not memory.is_sampled(weight)
        with private.unobserved():
            self.watch = memory.Watch(
                weight, None if in_full else memory.sampled_elements(weight, groups)
            )
        self.forms: dict[Any, Tensor] = {}
        self._parts: dict[Any, memory.Watch] | None = None if in_full else {}

    def watches(self, part: Tensor | None) -> list[memory.Watch]:
        """A matrix that is part of the weight has its own filters and channels to sample."""
        if (
            part is None
            or self._parts is None
            or (part.numel(), 2) == (self.values.numel(), self.values.dim())
        ):
            return [self.watch]
        key = (part.shape, part.stride(), part.data_ptr())
        if key not in self._parts:
            with private.unobserved():
                self._parts[key] = memory.Watch(part, memory.sampled_elements(part, 1))
        return [self.watch, self._parts[key]]


class PackedWeights:
    """One layer's. Threads may race here: at worst, each packs for itself."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._counted = weakref.WeakValueDictionary[int, Tensor]()

    def packer(self, groups: int, check: WeightCheck) -> Packer:
        def packed(kernel: Kernel, weight: Tensor, guard: Any = None) -> Tensor:
            base = base_of(weight)
            view = base is not weight and (weight.shape, weight.stride(), weight.data_ptr())
            entry = self.watch(base, groups, check, guard, weight if view else None)
            form = entry.forms.get(key := (kernel.packing, view))
            if form is None:
                if len(entry.forms) >= _MOST_FORMS * (1 + 2 * bool(view)):
                    entry.forms.clear()
                form = entry.forms[key] = pack_anew(
                    kernel, weight.detach() if view else entry.values
                )
                if not all(
                    it.unchanged() for it in entry.watches(weight if view else None)
                ):  # a write may yet bring back what the watch saw
                    self._entries.pop(id(base), None)
            return form

        return packed

    def watch(
        self,
        weight: Tensor,
        groups: int,
        check: WeightCheck,
        guard: Any,
        part: Tensor | None = None,
    ) -> _Entry:
        """A `guard` on the weight is made to fail too if its values change, or on `forget`."""
        entry = self._entries.get(id(weight))
        marks = (weight.data_ptr(), private.version(weight), weight.stride(), weight.shape)
        if (
            entry is None
            or entry.marks != marks
            or not all(it.unchanged() for it in entry.watches(part))
        ):
            entry = self._renew(weight, groups, check)
        watches = entry.watches(part)
        if guard:
            guard.entries(self._entries, {id(weight): entry}, [id(weight)])
            for watch in watches:
                guard.watch(watch.core)
        return entry

    def _renew(self, weight: Tensor, groups: int, check: WeightCheck) -> _Entry:
        _watch_optimizers()
        _caches[id(self)] = self
        # A weight that has been replaced is referred to by its entry and by this call alone.
        entries = list(self._entries.items())
        self.forget({key for key, old in entries if sys.getrefcount(old.weight) <= 2})
        entry = self._entries[id(weight)] = _Entry(weight, groups, check)
        return entry

    def clear(self) -> None:
        self._entries.clear()

    def forget(self, weights: set[int]) -> None:
        for key in weights.intersection(self._entries):
            self._entries.pop(key, None)

    def counted(self, form: Tensor) -> Tensor:
        """For one of a computed weight, which its program keeps."""
        self._counted[id(form)] = form
        return form

    def nbytes(self) -> int:
        forms = [form for entry in list(self._entries.values()) for form in entry.forms.values()]
        return sum(memory.extent(form)[1] for form in (*forms, *self._counted.values()))


_caches: weakref.WeakValueDictionary[int, PackedWeights] = weakref.WeakValueDictionary()


@functools.cache
def _watch_optimizers() -> None:
    """Fused optimizers, and those that write through `.data`, leave the version as it was."""

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and _caches:
            stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
            for reference in _caches.valuerefs():  # a copy, whatever other threads add
                if cache := reference():
                    cache.forget(stepped)

    register_optimizer_step_post_hook(after_step)
