"""Changes of layout that autograd sees, and undoes for the gradient."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torchplan.common.shapes import Shape
from torchplan.graph.strided import Strided, order_of
from torchplan.native import private
from torchplan.native.layout import layouts_differ, strides_of, with_strides
from torchplan.runtime.channels_last import ChannelsLast, current_region, hold


@functools.lru_cache(1024)
def _strides(shape: Shape, order: Shape) -> Any:
    return Strided.ordered(shape, order).strides


class _Relayout(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, strides: Shape) -> Tensor:
        ctx.set_materialize_grads(False)
        own = tensor.stride()  # the gradient of a slice or of an expanded tensor can lie anyhow
        ctx.strides = own if own == _strides(tensor.shape, order_of(own)) else None
        return with_strides(tensor, strides)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if grad is None or ctx.strides in (None, grad.stride()) or not private.is_ordinary(grad):
            return grad, None
        return _Relayout.apply(grad, ctx.strides), None


def in_order(tensor: Tensor, order: Shape, may_hold: bool = False) -> Tensor:
    """See graph.relayout. With `may_hold`, nobody else has the tensor."""
    if type(tensor) is ChannelsLast:
        with private.without_subclasses():
            tensor = tensor.view_as(tensor)
    shape, own = tensor.shape, tensor.stride()
    strides = _strides(shape, order)
    if own == strides:
        return tensor
    if may_hold and current_region() and layouts_differ(shape) and torch.is_grad_enabled():
        layouts = (strides_of(shape, "channels_last"), strides_of(shape, "contiguous"))
        if (own, strides) == layouts:
            return hold(tensor)
    return _Relayout.apply(tensor, strides)
