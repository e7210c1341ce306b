"""ChannelsLast: a tensor that stands in for stock PyTorch's contiguous one, in a region.

A region is the outermost planned call on a thread. Any use that does not know a held tensor
materializes it first: the same Python object becomes the plain tensor that stock PyTorch would have
made. So does the end of the region.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchplan.native import private
from torchplan.native.layout import is_dense, relayout, strides_of

ORIGINS = "origins"  # while tuning: the calls whose layout a held tensor carries on
_TIDY_EVERY = 1024


class ChannelsLast(Tensor):
    """runtime.uses gives it its __torch_function__."""

    sizes: torch.Size


def _blind(reader: Callable[..., Any]) -> Callable[..., Any]:
    def read(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        with private.without_subclasses():
            return reader(self, *args, **kwargs)

    return read


# These say nothing about the layout or the values.
for _name in ("dim", "size", "numel", "is_floating_point", "is_complex", "__len__"):
    setattr(ChannelsLast, _name, _blind(getattr(Tensor, _name)))
for _name in ("dtype", "device", "is_cpu", "is_cuda", "is_nested", "is_quantized", "requires_grad"):
    _descriptor = getattr(Tensor, _name)
    setattr(ChannelsLast, _name, property(_blind(_descriptor.__get__), _descriptor.__set__))
ChannelsLast.shape = property(lambda self: self.sizes)  # type: ignore[assignment]
ChannelsLast.ndim = property(lambda self: len(self.sizes))  # type: ignore[assignment]


class Region:
    def __init__(self, tracks: bool) -> None:
        self.tracks = tracks
        self.held: list[weakref.ref[Tensor]] = []

    def empty(self) -> None:
        """Leaves no held tensor. What only the backward pass will read stays channels_last."""
        for reference in self.held if self.tracks else ():
            if type(reference()) is ChannelsLast and private.only_a_graph_has(reference):
                _make_plain(reference())
        for survivor in [tensor for each in self.held if (tensor := each()) is not None]:
            materialize(survivor)
        self.held.clear()


class _State(threading.local):
    region: Region | None = None


state = _State()
_strangers = threading.RLock()  # threads that a region's own has handed a held tensor to


def in_new_region(enter: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for argument in (*args, *kwargs.values()):
        if type(argument) is not Tensor:
            materialize(argument)  # a held tensor here is another thread's
    outer, tracks = state.region, torch.is_grad_enabled()
    if outer:
        outer.empty()
    region = Region(tracks)
    try:
        state.region = region
        return enter(args, kwargs)
    finally:
        try:
            region.empty()
        finally:
            state.region = outer


def current_region() -> Region | None:
    """The one in which held tensors can be made and used now."""
    region = state.region
    if region is None or region.tracks is not torch.is_grad_enabled():
        return None
    # A checkpoint repeats its part outside the region, and must then save the same tensors.
    return None if region.tracks and private.saves_through_hooks() else region


def hold(tensor: Any) -> Tensor:
    """Takes a channels_last result that nobody else has yet."""
    tensor.sizes, tensor.__class__ = tensor.shape, ChannelsLast
    if region := state.region:
        if len(region.held) % _TIDY_EVERY == _TIDY_EVERY - 1:
            region.held = [reference for reference in region.held if reference() is not None]
        region.held.append(weakref.ref(tensor))
    return tensor


def as_stock_sees(held: Tensor) -> Tensor:
    """A contiguous tensor on the same memory, for code that reads no values."""
    with private.without_subclasses():
        return held.as_strided(held.shape, strides_of(held.shape, "contiguous")).detach()


def materialize(tensor: Any) -> None:
    if type(tensor) is not ChannelsLast:
        return
    with private.unobserved(), contextlib.nullcontext() if state.region else _strangers:
        if type(tensor) is not ChannelsLast:
            return
        plain: Any = tensor
        if private.tensor_users(plain) > 2:  # C++ code has it too, and perhaps its address
            plain._torchplan_memory = plain.detach()
        with torch.inference_mode(plain.is_inference()):
            plain.data = relayout(plain.detach(), "contiguous")
        _make_plain(plain)
        if plain.grad_fn:  # whatever has used it so far sends a channels_last gradient
            plain.register_hook(_as_stock_gives)


def _as_stock_gives(grad: Any) -> Tensor | None:
    if grad is not None and private.is_ordinary(grad) and is_dense(grad, "channels_last"):
        return relayout(grad, "contiguous")
    return None


torch.utils.hooks.unserializable_hook(_as_stock_gives)  # or saving the tensor would warn


def origins_of(tensors: Any) -> set[Any]:
    return set().union(*(tensor.__dict__.get(ORIGINS, ()) for tensor in tensors))


def _make_plain(tensor: Any) -> None:
    tensor.__class__ = Tensor
    for name in ("sizes", ORIGINS):
        tensor.__dict__.pop(name, None)
