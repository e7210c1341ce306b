"""What happens when a torch function gets a held tensor: it follows, or gets a plain one."""

from typing import Any

import torch
from torch import Tensor

from torchplan.common.trees import tensors_in
from torchplan.native import private
from torchplan.native.layout import is_dense, layouts_differ, relayout
from torchplan.runtime import fallback
from torchplan.runtime.channels_last import (
    ORIGINS,
    ChannelsLast,
    current_region,
    hold,
    materialize,
    origins_of,
)
from torchplan.runtime.layout_neutral import LAYOUT_NEUTRAL


def _torch_function(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break()
    return _use(func, args, kwargs or {})


def _use(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    region = None if fallback.reason() else current_region()
    tensors = [*tensors_in((*args, *kwargs.values()))]
    held: list[Tensor] = [tensor for tensor in tensors if type(tensor) is ChannelsLast]
    if not held and any(type(each) in (dict, slice) for each in (*args, *kwargs.values())):
        with private.without_subclasses():  # it is somewhere that we do not look
            return func(*args, **kwargs)
    follows = (
        region and held and (condition := LAYOUT_NEUTRAL.get(func)) and condition(args, kwargs)
    )
    if follows and all(type(t) is ChannelsLast or _is_plain_and_contiguous(t) for t in tensors):
        return _follow(func, args, kwargs, tensors, held)
    for tensor in held:
        materialize(tensor)
    return func(*args, **kwargs)


def _is_plain_and_contiguous(tensor: Tensor) -> bool:
    plain = type(tensor) in fallback.PLAIN_TYPES and tensor.layout is torch.strided
    # Its gradient would come back channels_last, to code that we know nothing of.
    exposed = (
        plain and tensor.requires_grad and torch.is_grad_enabled() and layouts_differ(tensor.shape)
    )
    return plain and tensor.is_contiguous() and not exposed


def _follow(func: Any, args: Any, kwargs: Any, tensors: list[Tensor], held: list[Tensor]) -> Any:
    for tensor in held:
        tensor.__class__ = Tensor
    try:
        result = func(*args, **kwargs)
    finally:
        for tensor in held:
            tensor.__class__ = ChannelsLast
    if not isinstance(result, Tensor):
        return result
    if not any(result is tensor for tensor in tensors):
        if not (layouts_differ(result.shape) and is_dense(result, "channels_last")):
            return relayout(result, "contiguous")
        hold(result)
    if type(result) is ChannelsLast and ORIGINS in held[0].__dict__:
        result.__dict__[ORIGINS] = origins_of(held)
    return result


def _as_subclass(self: Tensor, kind: type[Tensor]) -> Tensor:
    materialize(self)
    return self.as_subclass(kind)


def install() -> None:
    setattr(ChannelsLast, "__torch_function__", classmethod(_torch_function))  # noqa: B010
    setattr(ChannelsLast, "as_subclass", _as_subclass)  # noqa: B010  torch does not pass this one on
    for function in (_torch_function, _use):
        private.hide_from_dynamo(function.__code__)
