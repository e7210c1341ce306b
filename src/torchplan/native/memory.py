"""Raw memory: scratch space, checksums, and emptying the caches."""

import threading

import torch
from torch import Tensor

from torchplan.native import extension, private, system

_MAPPED_BYTES = 32 << 20  # from which glibc never uses freed memory again
_HUGE_PAGE = 2 << 20
_SMALL_FLOATS, _PATIENCE = 4 << 20, 256  # for giving back a scratch that one large call has left


class _Scratch(threading.local):
    buffer: Tensor | None = None
    address = floats = 0
    modest_calls = 0  # in a row, that needed far less than there is


_scratch = _Scratch()


def scratch(floats: int) -> int:
    """The address of this thread's workspace, good until its next call."""
    mine = _scratch
    mine.modest_calls = mine.modest_calls + 1 if 4 * floats + _SMALL_FLOATS < mine.floats else 0
    if floats > mine.floats or mine.modest_calls >= _PATIENCE:
        release_scratch()
        mine.buffer = buffer = torch.empty(floats, dtype=torch.float32, device="cpu")
        mine.address, mine.floats = in_huge_pages(buffer, _HUGE_PAGE).data_ptr(), floats
    return mine.address


def in_huge_pages(fresh: Tensor, least: int = _MAPPED_BYTES) -> Tensor:
    """A large tensor comes straight from the system, and would take a fault in every page."""
    if fresh.nbytes >= least and fresh.is_cpu:
        system.advise_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh


def scratch_bytes() -> int:
    return 4 * _scratch.floats


def release_scratch() -> None:
    _scratch.floats, _scratch.buffer = 0, None


def give_back() -> None:
    """Returns the scratch to the system, with whatever MKL and glibc keep for later."""
    release_scratch()
    private.blas_buffer_freer()()
    system.trim_heap()


def span(tensor: Tensor) -> int:
    """How many elements lie from a tensor's first to its last, gaps included."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def extent(tensor: Tensor) -> tuple[int, int]:
    """The address and the size in bytes of a tensor's data."""
    if tensor.is_mkldnn:
        return private.onednn_extent(tensor)
    return tensor.data_ptr(), span(tensor) * tensor.element_size()


def evict(tensor: Tensor) -> None:
    """Drops a tensor from the processor's caches, if the extension is there to do it."""
    if extension.core and tensor.is_cpu:
        extension.core.evict(*extent(tensor))


def is_sampled(weight: Tensor) -> bool:
    """Whether it is so large that only its `sampled_elements` are watched."""
    return bool(extension.core) and extension.core.is_sampled(weight.nbytes, weight.dim())


def sampled_elements(weight: Tensor, groups: int) -> Tensor:
    """Offsets of elements to watch, which csrc/executor/watch.h describes."""
    flat = weight.detach().as_strided((span(weight),), (1,)).cpu()
    layout = (weight.itemsize, weight.shape, weight.stride(), groups)
    return torch.tensor(
        extension.core.sampled_elements(flat.data_ptr(), *layout), device=weight.device
    )


class Watch:
    """Notices changes to a tensor's bits: to all of them, or to those at `offsets`.

    It keeps the memory alive, so it is safe whatever becomes of the tensor, unless somebody
    resizes the storage; the caller rules that out by comparing `data_ptr()` first.
    """

    def __init__(self, tensor: Tensor, offsets: Tensor | None = None) -> None:
        tensor = tensor.detach()
        self._flat = tensor.as_strided((span(tensor),), (1,))
        self._offsets, self.core = offsets, None
        if extension.kernels is None or not tensor.is_cpu:
            self._copy = self._bits().clone()
            return
        which = (0, len(self._flat)) if offsets is None else (offsets.data_ptr(), len(offsets))
        self.core = extension.core.Watch(
            extension.kernels, self._flat.data_ptr(), tensor.itemsize, *which
        )

    def _bits(self) -> Tensor:
        watched = self._flat if self._offsets is None else self._flat[self._offsets]
        return watched.view(torch.uint8)

    def unchanged(self) -> bool:
        return self.core.unchanged() if self.core else torch.equal(self._bits(), self._copy)
