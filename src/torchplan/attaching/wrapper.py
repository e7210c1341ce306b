"""MethodWrapper: what stands in for one method of one module.

It sits in the instance's `__dict__` as a bound method, so the class is untouched and the signature
is the original's.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, is_grad_enabled, nn, strided
from torch.compiler import is_dynamo_compiling

from torchplan.attaching import scope, transformers
from torchplan.attaching.traced import traced
from torchplan.candidates import operation_of
from torchplan.capture.graphs import Graphs
from torchplan.compiling import capturing
from torchplan.errors import UsageError
from torchplan.native import private, private_devices
from torchplan.native.private import function_modes
from torchplan.nouns.operation import Bilinear
from torchplan.placement import device_rule
from torchplan.runtime import fallback
from torchplan.runtime.channels_last import ChannelsLast, in_new_region
from torchplan.runtime.dispatcher import Dispatcher, traits
from torchplan.runtime.patches import none_patched, undispatchable
from torchplan.runtime.repeat import can_repeat


def _template(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call of the model arrives here, with the wrapper for `self`."""
    if is_dynamo_compiling():
        return traced(self, args, kwargs)
    return self.enter(args, kwargs)


@functools.lru_cache(maxsize=1024)
def _function_for(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """torch.compile counts recompilations by code object, so each method gets one of its own."""
    function = FunctionType(_template.__code__.replace(co_name=name), _template.__globals__)
    functools.update_wrapper(function, method, updated=())
    function.__name__ = name
    return function


class MethodWrapper:
    """`foreign` is what other code had put on the instance under this name, if anything."""

    def __init__(
        self, dispatcher: Dispatcher, name: str, foreign: Callable[..., Any] | None
    ) -> None:
        self.dispatcher, self.name, self.foreign = dispatcher, name, foreign
        self.module = dispatcher.layer.module
        kind = type(self._alive())
        self.is_direct = name == "forward" and foreign is None
        operation = operation_of(kind) if self.is_direct else None
        self._shortcut = operation.shortcut if operation else None
        self._repeats = isinstance(operation, Bilinear)
        self._known_forward = kind.forward
        self._has_fast_path = name == "forward" and issubclass(kind, transformers.WITH_FAST_PATHS)

    def _alive(self) -> nn.Module:
        module = self.module()
        if module is None:
            raise UsageError(
                f"This {self.name} method has outlived its module, to which torchplan refers only "
                "weakly. Keep a reference to the module itself."
            )
        return module

    def bound(self) -> MethodType:
        return MethodType(_function_for(getattr(type(self._alive()), self.name), self.name), self)

    def __getattr__(self, name: str) -> MethodType:
        if name != self.__dict__.get("name"):
            raise AttributeError(name)
        return self.bound()  # how pickle restores a bound method

    def __reduce__(self) -> tuple[Any, ...]:
        return MethodWrapper, (self.dispatcher, self.name, self.foreign)

    def original(self) -> Callable[..., Any]:
        module = self._alive()
        return self.foreign or MethodType(getattr(type(module), self.name), module)

    def call_original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What torch.compile traces. A call that placement has to help is left out of the graph."""
        placed = self.dispatcher.device_rule
        if placed is not None and not device_rule.is_idle(placed, self.name, args, kwargs):
            return _enter_eagerly(self, args, kwargs)
        return self._call_stock(args, kwargs)

    def _call_stock(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.foreign is not None:
            return self.foreign(*args, **kwargs)
        module = self._alive()
        return getattr(type(module), self.name)(module, *args, **kwargs)

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dispatcher, module = self.dispatcher, self.module()
        repeat, first = dispatcher.repeat, args[0] if len(args) == 1 and not kwargs else None
        if repeat and self._repeats and type(first) is Tensor and module is not None:
            if not repeat.guard.holds(module):
                dispatcher.repeat = repeat = None  # and so lets go of weights that were replaced
            elif first.layout is strided and not first.is_nested:
                cached = repeat.cached_calls.get((first.stride(), traits(first)))
                if cached:
                    return cached(first, *repeat.weights)
        flags = dispatcher.flags
        idle = not (
            flags.dispatches
            or flags.opens_region
            or flags.captures
            or flags.trains
            or function_modes()
        )
        if idle and self.is_direct and module is not None and dispatcher.device_rule is None:
            return type(module).forward(module, *args, **kwargs)
        if function_modes() and not flags.detached and scope.any_scope():
            # A parent's scope must not see our calls.
            return scope.outside_scopes(self.enter, args, kwargs)
        if dispatcher.device_rule is None:
            return self._run(args, kwargs)
        if self.name == device_rule.CONVERT:
            return self._convert(*args, **kwargs)
        return device_rule.call(
            dispatcher.device_rule, self._alive(), self.name, self._run, args, kwargs
        )

    def _convert(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        result = self._call_stock((fn, *args), kwargs)
        placed = self.dispatcher.device_rule
        if all(args) and kwargs.get("recurse", True) and placed and placed.follow:
            placed.follow(self._alive(), fn)
        return result

    def _run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], wrap: device_rule.Wrap | None = None
    ) -> Any:
        """`wrap` puts a default-device mode around the module's own code, inside any scope."""
        dispatcher, module = self.dispatcher, self.module()
        flags = dispatcher.flags
        if module is None:
            module = self._alive()
        unpatched = none_patched()
        if (
            not unpatched
            and (flags.dispatches or flags.opens_region)
            and (name := undispatchable())
        ):
            dispatcher.layer.fall_back_for(f"a patch to torch.nn.functional.{name}")
            return (wrap(self.original()) if wrap else self.original())(*args, **kwargs)
        if flags.captures and self.name == "forward" and not (wrap or is_grad_enabled()):
            if exporter := capturing.current.graphs:
                return exporter.call(dispatcher, module, args, kwargs, self._by_layer)
            dispatcher.graphs = dispatcher.graphs or Graphs()
            return dispatcher.graphs.call(dispatcher, module, args, kwargs, self._by_layer)
        if flags.trains and self.name == "forward" and not wrap and is_grad_enabled():
            dispatcher.graphs = dispatcher.graphs or Graphs()
            return dispatcher.graphs.in_training().call(
                dispatcher, module, args, kwargs, self._by_layer
            )
        return self._by_layer(module, args, kwargs, wrap, unpatched)

    def _by_layer(
        self, module: nn.Module, args: Any, kwargs: Any, wrap: Any = None, unpatched: bool = False
    ) -> Any:
        dispatcher, flags = self.dispatcher, self.dispatcher.flags
        if flags.opens_region and dispatcher.may_open_region(module):
            inside = functools.partial(self._by_layer, module, wrap=wrap)
            return in_new_region(inside, args, kwargs)
        if wrap is not None:
            method = wrap(self.original())
            if flags.dispatches:
                return scope.in_scope(dispatcher, method, args, kwargs)
            return method(*args, **kwargs)
        if not flags.dispatches:
            return self._call_stock(args, kwargs)
        usual = len(args) == 1 and not kwargs and type(module).forward is self._known_forward
        kind = type(args[0]) if usual and unpatched else None
        if self._shortcut and kind in (Tensor, ChannelsLast) and not fallback.reason():
            result = self._shortcut(dispatcher.dispatch, module, args[0])
            if result is not NotImplemented:
                alone = (
                    self._repeats
                    and dispatcher.device_rule is None
                    and not dispatcher.layer.observer
                )
                if alone and kind is Tensor and can_repeat(module, args[0]):
                    dispatcher.note_for_repeats(module, self._shortcut, args[0])
                return result
        if self._has_fast_path:
            return transformers.call(dispatcher, module, self.original(), args, kwargs)
        return scope.in_scope(dispatcher, self.original(), args, kwargs)


private.hide_from_dynamo(MethodWrapper.enter.__code__)
_enter_eagerly = private_devices.run_eagerly(MethodWrapper.enter)


def wrapper_behind(value: object) -> MethodWrapper | None:
    owner = value.__self__ if inspect.ismethod(value) else None
    return owner if isinstance(owner, MethodWrapper) else None
