"""torch's attention modules, which give up their fused fast paths if any function mode is on."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchplan.attaching import scope
from torchplan.compiling import capturing
from torchplan.native import private
from torchplan.native.cudnn.gpu import is_capturing
from torchplan.runtime import fallback
from torchplan.runtime.channels_last import ChannelsLast
from torchplan.runtime.dispatcher import Dispatcher

WITH_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

BIAS = "its fast path takes an additive bias for a mask of what to hide"
_HIDES = -1e4


class _Except:
    """A namespace with some of its names replaced."""

    def __init__(self, namespace: Any, **replaced: Any) -> None:
        self.__dict__.update(replaced, _namespace=namespace)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._namespace, name)


def _has_subclass(tensors: Any) -> bool:
    return any(
        each is not None and type(each) not in (*fallback.PLAIN_TYPES, ChannelsLast)
        for each in tensors
    )


_TORCH = _Except(torch, overrides=_Except(torch.overrides, has_torch_function=_has_subclass))
_BLIND_TO_MODES = {
    kind.forward: private.with_globals(kind.forward, torch=_TORCH) for kind in WITH_FAST_PATHS
}


def must_go_slowly(dispatcher: Dispatcher) -> bool:
    """Whether a fast path of this module's would pass a pin by."""
    fused = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
    return dispatcher.flags.pinned_inside and isinstance(dispatcher.layer.module(), fused)


def call(dispatcher: Dispatcher, module: nn.Module, method: Any, args: Any, kwargs: Any) -> Any:
    """`method` is the module's, bound to it."""
    if isinstance(module, nn.TransformerEncoderLayer) and _has_bias(args, kwargs):
        dispatcher.layer.plan.exact = BIAS
        return _slow_path(dispatcher, module, method, args, kwargs)
    if must_go_slowly(dispatcher):
        return _slow_path(dispatcher, module, method, args, kwargs)
    if capturing.current.dispatch:  # a graph has no fast path
        return scope.in_scope(dispatcher, method, args, kwargs)
    blind = _BLIND_TO_MODES.get(getattr(method, "__func__", None))  # type: ignore[arg-type]
    if blind is None or fallback.reason():
        return method(*args, **kwargs)
    return scope.in_scope(dispatcher, functools.partial(blind, module), args, kwargs)


def _has_bias(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a mask adds anything to the scores but zero, or so much that it hides them."""
    masks: list[Any] = [*args[1:3], *map(kwargs.get, ("src_mask", "src_key_padding_mask"))]
    additive = [it for it in masks if type(it) in fallback.PLAIN_TYPES and it.is_floating_point()]
    if (
        not additive
        or fallback.reason()
        or capturing.current.dispatch
        or (additive[0].is_cuda and is_capturing())
    ):
        return False
    return any(bool(((it != 0) & (it > _HIDES)).any()) for it in additive)


def _slow_path(
    dispatcher: Dispatcher, module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """An encoder hands its layers nested tensors, which only the fast path takes."""
    nested = args and isinstance(args[0], Tensor) and args[0].is_nested
    if not (nested and isinstance(module, nn.TransformerEncoderLayer)):
        return scope.in_scope(dispatcher, method, args, kwargs)
    lengths = [len(sequence) for sequence in args[0].unbind()]
    padded = args[0].to_padded_tensor(0.0)
    positions = torch.arange(padded.shape[1], device=padded.device)
    mask = positions >= positions.new_tensor(lengths)[:, None]
    kwargs = kwargs | {"src_key_padding_mask": mask}
    output = scope.in_scope(dispatcher, method, (padded, *args[1:]), kwargs)
    return torch.nested.as_nested_tensor([row[:n] for row, n in zip(output, lengths, strict=True)])
