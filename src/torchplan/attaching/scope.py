"""Scope: hands a module's functional calls to its dispatcher, for the length of one method call."""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from torchplan.candidates import HANDLERS, OPERATION_OF, through_handler
from torchplan.candidates.calls import same_floats
from torchplan.candidates.linear.spellings import SPELLINGS, product_in
from torchplan.compiling import capturing, tracing
from torchplan.native import private, private_compiler
from torchplan.runtime import fallback
from torchplan.runtime.channels_last import ChannelsLast
from torchplan.runtime.dispatcher import Dispatcher
from torchplan.runtime.packed import base_of

_FUNCTIONS = (FunctionType, MethodType, functools.partial)
_OURS = {*fallback.PLAIN_TYPES, ChannelsLast}

# A mode sees only the outermost torch function. This copy does not hand itself to the mode, which
# so gets to see the linear and attention calls inside it.
_open_attention = private.with_globals(
    F.multi_head_attention_forward, has_torch_function=lambda _: False
)


class Scope(TorchFunctionMode):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._may_checkpoint = torch.is_grad_enabled()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            if func is F.multi_head_attention_forward:
                with Scope(self._dispatcher):
                    return _open_attention(*args, **kwargs)
            if isinstance(func, private_compiler.HigherOrderOperator):
                args = [_scoping(self._dispatcher, argument) for argument in args]
            return tracing.call(self._dispatcher, func, args, kwargs)
        if func in HANDLERS:
            return self._planned_call(func, types, args, kwargs)
        if func is F.multi_head_attention_forward and (
            _OURS.issuperset(types) or capturing.current.dispatch
        ):
            with self:
                return _open_attention(*args, **kwargs)
        layer = self._dispatcher.layer
        if (
            func in SPELLINGS
            and (operands := _as_linear(func, types, args, kwargs))
            and layer.plans("linear")
        ):
            return self._planned_call(F.linear, types, operands, {})
        if layer.observer:
            return layer.observer.other_call(layer, func, args, kwargs)
        return func(*args, **kwargs)

    def _planned_call(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        dispatcher = self._dispatcher
        reason = fallback.reason() or ("" if _OURS.issuperset(types) else fallback.SUBCLASS)
        if not reason and self._may_checkpoint and not self._cover_checkpoints():
            reason = "checkpointing"
        dispatch: Any = dispatcher.dispatch
        if reason and capturing.current.dispatch:
            reason, dispatch = "", functools.partial(capturing.current.dispatch, dispatcher)
        if not reason:
            result = through_handler(func, dispatch, args, kwargs)
            if result is not NotImplemented:
                return result
            reason = "unusual arguments"
        result = func(*args, **kwargs)
        dispatcher.layer.fall_back(OPERATION_OF[func], args[0] if args else None, reason)
        return result

    def _cover_checkpoints(self) -> bool:
        """A checkpoint inside this scope runs its function again after the scope has ended."""
        dispatcher = self._dispatcher

        def scoped(function: Any) -> Any:
            if getattr(function, "func", None) is _again:
                return function
            return functools.partial(_again, dispatcher, function)

        return private.wrap_recomputations(in_scope.__code__, scoped)


# Compiled as a frame of its own, it would be run again for another tensor method, unguarded.
private.hide_from_dynamo(Scope.__torch_function__.__code__)


def _as_linear(func: Any, types: Any, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
    """The operands of F.linear, if the call multiplies rows by a parameter."""
    if fallback.reason() or not _OURS.issuperset(types):
        return None
    product = product_in(func, args, kwargs, _shape_of)
    if product is None or type(base_of(product.matrix)) is not nn.Parameter:
        return None
    rows, matrix, bias, transposed = product
    return (rows, matrix.t() if transposed else matrix, bias) if same_floats(*product[:3]) else None


def _shape_of(value: Any) -> Any:
    usual = type(value) in _OURS and value.layout is torch.strided and not value.is_nested
    return tuple(value.shape) if usual else None


def in_scope(dispatcher: Dispatcher, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with Scope(dispatcher):
        return function(*args, **kwargs)


def _scoping(dispatcher: Dispatcher, value: Any) -> Any:
    """A checkpoint or a condition comes to the mode whole, and its functions run without it."""
    if not isinstance(value, _FUNCTIONS):
        return value
    return lambda *args, **kwargs: in_scope(dispatcher, value, args, kwargs)


def _again(dispatcher: Dispatcher, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return outside_scopes(in_scope, dispatcher, function, args, kwargs)


def any_scope() -> bool:
    at = private.function_mode_at
    return any(type(at(index)) is Scope for index in range(private.function_modes()))


def outside_scopes(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function with other people's modes still on, and ours off."""
    modes = [private.function_mode_at(at) for at in range(private.function_modes())]
    try:
        private.set_function_modes([mode for mode in modes if type(mode) is not Scope])
        return function(*args)
    finally:
        private.set_function_modes(modes)
