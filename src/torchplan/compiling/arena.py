"""Memory for the results of a compiled graph's operators, used again so as to take no fault."""

import math
import threading

import torch
from torch import Tensor

from torchplan.native import private
from torchplan.native.layout import strides_of
from torchplan.problem import Shape

_MOST_BUFFERS = 64
_MOST_SHAPES = 32  # remembered for one buffer


class _Buffer:
    """It is free when its storage has no users but the views that it keeps itself."""

    def __init__(self, floats: int) -> None:
        self.allocate(floats)

    def allocate(self, floats: int) -> None:
        """Untouched, the new memory takes no room while the old is still there."""
        with private.unobserved(), torch.inference_mode(False):
            self._flat = torch.empty(floats, dtype=torch.float32, device="cpu")
        self.floats = floats
        self.views: dict[Shape, Tensor] = {}
        self.storage = private.storage_handle(self._flat)
        self.own_users = private.storage_users(self.storage)

    def is_free(self) -> bool:
        return private.storage_users(self.storage) == self.own_users

    def lend(self, shape: Shape) -> Tensor:
        view = self.views.get(shape)
        # With `detach`, a write to one result would count against all that ever had this memory.
        return (self._add_view(shape) if view is None else view).data

    def _add_view(self, shape: Shape) -> Tensor:
        if len(self.views) >= _MOST_SHAPES:
            self.views.clear()
        with private.unobserved(), torch.inference_mode(False):
            view = self._flat.as_strided(shape, strides_of(shape, "channels_last")).detach()
        self.views[shape] = view
        self.own_users = private.storage_users(self.storage)
        return view


class _Arena(threading.local):
    def __init__(self) -> None:
        self.buffers: list[_Buffer] = []  # the smallest first


_arena = _Arena()


def take(shape: Shape) -> Tensor:
    """An uninitialised float32 channels_last tensor."""
    return _free_buffer(math.prod(shape)).lend(shape)


def _free_buffer(floats: int) -> _Buffer:
    """The smallest that fits, else the largest made to fit, else a new one."""
    buffers = _arena.buffers
    for buffer in buffers:
        if buffer.floats >= floats and buffer.is_free():
            return buffer
    if too_small := [it for it in buffers if it.is_free()]:
        (buffer := too_small[-1]).allocate(floats)
    else:
        buffer = _Buffer(floats)
        if len(buffers) < _MOST_BUFFERS and private.counts_storage_users:
            buffers.append(buffer)
    buffers.sort(key=lambda it: it.floats)
    return buffer


def release() -> None:
    """This thread's."""
    _arena.buffers.clear()
