"""Snapshot: all that running a model can change, and how to put it back."""

import ctypes
import operator
import os
import random
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor, nn

from torchplan.attaching.attach import is_ours
from torchplan.native import memory, private
from torchplan.nouns import machine
from torchplan.tuning import reachable

_PIECE = 256 << 10  # bytes


def _has_room(tensor: Tensor) -> bool:
    """Copies leave half of a card free, for the model to run in."""
    if not tensor.is_cuda:
        return True
    total = torch.cuda.get_device_properties(tensor.device).total_memory
    return machine.free_on_card(tensor.device) - tensor.nbytes > total // 2


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._memory = tensor, tensor.detach()
        self._values = self._memory.to(tensor.device if _has_room(tensor) else "cpu", copy=True)

    def restore(self) -> None:
        tensor = self._tensor
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if tensor.is_leaf and not tensor.is_set_to(self._memory):
                tensor.data = self._memory
            if not _same(self._memory, self._values.to(self._memory.device)):
                # A parameter's version must rise, for packed weights. Other tensors may be saved
                # in a graph of the user's, which is right again once the values are back.
                (tensor if isinstance(tensor, nn.Parameter) else tensor.data).copy_(self._values)


class _SpilledTensor:
    """The same, with the values in a temporary file."""

    def __init__(self, tensor: Tensor, file: IO[bytes]) -> None:
        self._tensor, self._memory, self._file = tensor, tensor.detach(), file
        self._offset = file.seek(0, os.SEEK_END)
        for piece in self._pieces():
            file.write(_bytes_of(piece))

    def _pieces(self) -> tuple[Tensor, ...]:
        flat = self._memory.as_strided((memory.span(self._memory),), (1,))
        return flat.view(torch.uint8).split(_PIECE)

    def restore(self) -> None:
        tensor = self._tensor
        self._file.seek(self._offset)
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if tensor.is_leaf and not tensor.is_set_to(self._memory):
                tensor.data = self._memory
            for piece in self._pieces():
                if (saved := self._file.read(len(piece))) != _bytes_of(piece):
                    piece.copy_(torch.frombuffer(bytearray(saved), dtype=torch.uint8))


def _bytes_of(piece: Tensor) -> bytes:
    piece = piece.cpu()
    return ctypes.string_at(piece.data_ptr(), len(piece))


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other) or bool(((one == other) | (one != one) & (other != other)).all())


def _has_plain_values(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


class _RandomState:
    def __init__(self) -> None:
        self._python, self._cpu = random.getstate(), torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
        numpy = sys.modules.get("numpy")
        self._numpy = numpy.random.get_state() if numpy else None

    def restore(self, cards: bool) -> None:
        """Setting a card's generator has cuDNN's next RNN rebuild its state for dropout."""
        random.setstate(self._python)
        torch.set_rng_state(self._cpu)
        if cards and self._cuda is not None:
            torch.cuda.set_rng_state_all(self._cuda)
        if self._numpy is not None:
            sys.modules["numpy"].random.set_state(self._numpy)


class Snapshot:
    """Of some modules, and of `others` such as tensors and functions, with all that they reach.

    Inside the block gradients start as None and no hook waits for them, which might step an
    optimizer. `rewind` makes each run start alike.
    Given a file to `spill` to, it takes no memory.
    """

    def __init__(
        self,
        modules: Iterable[nn.Module],
        others: Iterable[Any] = (),
        spill: IO[bytes] | None = None,
    ) -> None:
        found = list(reachable.everything_from(modules, others))
        self._weights: list[Callable[[], object]] = []
        self._others: list[Callable[[], object]] = []
        for each in found:
            restorers = self._weights if type(each) is nn.Parameter else self._others
            restorers += _restorers_of(each, spill)
        leaves = [t for t in found if isinstance(t, Tensor) and t.is_leaf and t.requires_grad]
        self._gradients = [(leaf, leaf.grad) for leaf in leaves]
        tables = map(private.gradient_hooks, leaves)
        self._hooks = [(table, dict(table)) for table in tables if table]
        self._random = _RandomState()

    def __enter__(self) -> "Snapshot":
        for tensor, _ in self._gradients:
            tensor.grad = None
        for table, _ in self._hooks:
            table.clear()
        return self

    def __exit__(self, *_: object) -> None:
        for table, hooks in self._hooks:
            table.update(hooks)
        self.rewind()
        for tensor, gradient in self._gradients:
            tensor.grad = gradient

    def rewind(self, weights: bool = True) -> None:
        """Going over the `weights` empties the processor's caches."""
        for restore in [*self._others, *self._weights] if weights else self._others:
            restore()
        for tensor, _ in self._gradients:
            tensor.grad = None
        self._random.restore(cards=weights)


def _restorers_of(value: Any, spill: IO[bytes] | None) -> Iterator[Callable[[], object]]:
    """For one object's own state. The objects that it refers to have theirs."""
    if isinstance(value, Tensor):
        if _has_plain_values(value):
            spills = value.nbytes > _PIECE // 8 and not (value.is_conj() or value.is_neg())
            yield (
                _SpilledTensor(value, spill) if spill and spills else _SavedTensor(value)
            ).restore
    elif isinstance(value, torch.Generator):
        yield partial(value.set_state, value.get_state())
    elif type(value) is random.Random:
        yield partial(value.setstate, value.getstate())
    elif isinstance(value, _numpy_class("Generator")):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, _numpy_class("RandomState")):
        yield partial(value.set_state, value.get_state(legacy=False))
    elif type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        if value.flags.writeable:
            yield partial(value.__setitem__, ..., value.copy())
    elif isinstance(value, reachable.Variable):
        yield partial(_restore_variable, value, value.get())
    elif isinstance(value, dict):
        yield partial(_restore_mapping, value, list(value), list(value.values()))
    elif isinstance(value, reachable.COLLECTIONS):
        yield partial(_restore_collection, value, list(value))
    if reachable.has_open_attributes(value):
        yield partial(_restore_attributes, vars(value), dict(vars(value)))


def _numpy_class(name: str) -> Any:
    return getattr(sys.modules.get("numpy.random"), name, ())


def _unchanged(items: Collection[Any], saved: list[Any]) -> bool:
    return len(items) == len(saved) and all(map(operator.is_, items, saved))


def _restore_variable(variable: reachable.Variable, saved: Any) -> None:
    if variable.get() is not saved:
        variable.set(saved)


def _restore_mapping(mapping: dict[Any, Any], keys: list[Any], values: list[Any]) -> None:
    if not (_unchanged(mapping, keys) and _unchanged(mapping.values(), values)):
        mapping.clear()
        for key, value in zip(keys, values, strict=True):
            mapping[key] = value


def _restore_collection(collection: Any, saved: list[Any]) -> None:
    if not _unchanged(collection, saved):
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(saved)


def _restore_attributes(state: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in state.keys() | saved.keys():
        now, before = state.get(name, reachable.UNSET), saved.get(name, reachable.UNSET)
        if now is before or is_ours(name, now) or is_ours(name, before):
            continue
        if name in saved:
            state[name] = before
        else:
            del state[name]
