"""Keys and values that grow by a token in each call, without being copied.

A cache is the first part of a longer tensor. The next is the same memory with more positions, which
nobody can tell from a copy as long as the last one is dropped. If it is kept, the new one is
copied after all.
"""

import threading
import weakref

import torch
from torch import Tensor

from torchplan.common.shapes import Shape
from torchplan.native import private


class _Grown(threading.local):
    def __init__(self) -> None:
        self.pairs: list[tuple[weakref.ref[Tensor], weakref.ref[Tensor]]] = []


_grown = _Grown()


def _users(tensor: Tensor) -> int:
    return private.storage_users(private.storage_handle(tensor))


_ALONE = _users(_probe := torch.empty(1, device="cpu"))


def grown(old: Tensor, shape: Shape, strides: Shape) -> Tensor:
    """A tensor that starts with the positions of `old`."""
    new, floats = None, shape[0] * strides[0]
    if type(old) is Tensor and old.stride() == strides and _has_room(old, floats):
        new = old.as_strided(shape, strides).detach()
    # It is counted once it is made, so that two threads cannot both take the room.
    if new is None or _users(new) != _ALONE + 1:
        memory = torch.zeros(floats, dtype=torch.float32, device="cpu")
        new = memory.as_strided(shape, strides).detach()
        new.narrow(2, 0, old.shape[2]).copy_(old)
    _grown.pairs.append((weakref.ref(old), weakref.ref(new)))
    return new


def _has_room(old: Tensor, floats: int) -> bool:
    storage = old.untyped_storage()
    own = storage.nbytes() == 4 * floats and storage.resizable() and not storage.is_shared()
    alike = old.is_inference() == torch.is_inference_mode_enabled()
    return own and alike and not old.storage_offset()


def separate() -> None:
    """For the end of a call: a cache whose forerunner lives on becomes the tensor of stock's."""
    if pairs := _grown.pairs:
        _grown.pairs = []
        for old, reference in pairs:
            if (new := reference()) is not None and (old() is not None or _users(new) != _ALONE):
                new.data = new.clone(memory_format=torch.contiguous_format)
