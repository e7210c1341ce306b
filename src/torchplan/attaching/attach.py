"""Puts a dispatcher and wrappers in a module's `__dict__`, takes them out, and sees to copies."""

import contextlib
import copy
import copyreg
import weakref
from collections.abc import Iterator
from types import MethodType
from typing import Any

import msgspec
from torch import nn

from torchplan.attaching.wrapper import MethodWrapper, wrapper_behind
from torchplan.capture.graphs import Graphs
from torchplan.placement.device_rule import DeviceRule
from torchplan.runtime.dispatcher import DISPATCHER, Dispatcher, Flags
from torchplan.runtime.layer import Layer
from torchplan.runtime.packed import PackedWeights


class AttachedDispatcher(Dispatcher):
    """A dispatcher that follows its module into copies.

    Shallow copies would share our wrappers, and so run on the original's weights. Each way of
    making one is taken over, and starts from a twin of the module that has nothing of ours.
    """

    COPYING = ("__reduce_ex__", "_replicate_for_data_parallel", "__prepare_scriptable__")

    def stock_twin(self) -> Any:
        module = self.layer.module()
        assert module is not None
        twin = object.__new__(type(module))
        vars(twin).update(vars(module))
        _strip(twin)
        return twin

    def _blueprint(self) -> tuple[Any, ...]:
        layer, module = self.layer, self.layer.module()
        wrappers = _wrappers(module) if module is not None else {}
        names = [name for name, wrapper in wrappers.items() if wrapper.foreign is None]
        return layer.name, layer.plan, layer.settings, self.flags, names, self.device_rule

    def reduce_module(self, protocol: int) -> Any:
        reduced = self.stock_twin().__reduce_ex__(protocol)
        constructor, arguments, state, *rest = reduced
        if constructor is copyreg.__newobj__:  # type: ignore[attr-defined]
            constructor = _blank  # pickle reserves that one for itself
        wrapped = {k: e.bound() for k, e in _wrappers(self.layer.module()).items() if e.foreign}
        state = state | wrapped if isinstance(state, dict) else state
        return _rebuild, (constructor, arguments, self._blueprint()), state, *rest

    def replicate_module(self) -> nn.Module:
        """A replica lasts for one step, so it shares the plan and what has been checked."""
        module, replica = self.layer.module(), self.stock_twin()._replicate_for_data_parallel()
        for name, value in vars(replica).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                vars(replica)[name] = MethodType(value.__func__, replica)
        layer = copy.copy(self.layer)
        layer.module, layer.packed = weakref.ref(replica), PackedWeights()
        dispatcher = attach(replica, layer)
        dispatcher.flags, dispatcher.device_rule = (
            msgspec.structs.replace(self.flags, captures=False),
            self.device_rule,
        )
        set_wrappers(replica, dispatcher, set(_wrappers(module)))
        return replica

    def scriptable_module(self) -> nn.Module:
        twin = self.stock_twin()
        twin._modules = dict(twin._modules)  # scripting replaces the children in place
        return twin.__prepare_scriptable__() if hasattr(twin, "__prepare_scriptable__") else twin

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (self.layer.module(), self._blueprint())


def _blank(kind: type, *arguments: Any) -> Any:
    return kind.__new__(kind, *arguments)


def _rebuild(constructor: Any, arguments: tuple[Any, ...], blueprint: tuple[Any, ...]) -> Any:
    """Pickles name this function and `_revive`, so they and the blueprint's form must stay."""
    module = constructor(*arguments)
    _revive(module, blueprint)
    return module


def _revive(module: nn.Module, blueprint: tuple[Any, ...]) -> Dispatcher:
    if dispatcher := dispatcher_of(module):
        return dispatcher
    name, plan, settings, flags, names, rule = blueprint
    dispatcher = attach(module, Layer(module, name, plan.copy(), settings))
    dispatcher.flags, dispatcher.device_rule = flags, rule
    set_wrappers(module, dispatcher, set(names))
    return dispatcher


def dispatcher_of(module: nn.Module) -> Dispatcher | None:
    dispatcher = vars(module).get(DISPATCHER)
    return dispatcher if dispatcher and dispatcher.layer.module() is module else None


def rule_of(module: nn.Module) -> DeviceRule | None:
    dispatcher = dispatcher_of(module)
    return dispatcher.device_rule if dispatcher else None


def _wrappers(module: Any) -> dict[str, MethodWrapper]:
    """Ours, unless other code has wrapped them since."""
    found = ((n, wrapper_behind(it)) for n, it in vars(module).items() if type(it) is MethodType)
    return {name: wrapper for name, wrapper in found if wrapper and wrapper.name == name}


def attach(module: nn.Module, layer: Layer) -> Dispatcher:
    dispatcher = AttachedDispatcher(layer)
    methods = (dispatcher.reduce_module, dispatcher.replicate_module, dispatcher.scriptable_module)
    vars(module).update(
        zip(AttachedDispatcher.COPYING, methods, strict=True), **{DISPATCHER: dispatcher}
    )
    return dispatcher


def set_wrappers(module: nn.Module, dispatcher: Dispatcher | None, names: set[str]) -> None:
    state = vars(module)
    for name, wrapper in _wrappers(module).items():
        if name not in names or wrapper.dispatcher is not dispatcher:
            del state[name]
            if wrapper.foreign:
                state[name] = wrapper.foreign
    for name in names - _wrappers(module).keys():
        assert dispatcher
        state[name] = MethodWrapper(dispatcher, name, state.get(name)).bound()


def _strip(module: nn.Module) -> None:
    set_wrappers(module, None, set())
    if vars(module).pop(DISPATCHER, None):
        for name in AttachedDispatcher.COPYING:
            vars(module).pop(name, None)


def detach(module: nn.Module) -> None:
    if dispatcher := dispatcher_of(module):
        dispatcher.flags, dispatcher.device_rule, dispatcher.graphs = (
            Flags(detached=True),
            None,
            None,
        )
        dispatcher.forget_calls()
        dispatcher.layer.packed.clear()
    _strip(module)


def is_ours(name: str, value: object) -> bool:
    """Whether an item of a module's `__dict__` is one that we put there."""
    return (
        name == DISPATCHER
        or name in AttachedDispatcher.COPYING
        or wrapper_behind(value) is not None
    )


@contextlib.contextmanager
def suspended(model: nn.Module, placed: bool = True) -> Iterator[None]:
    """Stock kernels for a while, with all caches kept. `placed` keeps the device rules on."""
    dispatchers = {
        module: dispatcher for module in model.modules() if (dispatcher := dispatcher_of(module))
    }
    ours = [(vars(m), name, vars(m)[name]) for m in dispatchers for name in _wrappers(m)]
    all_flags = [(dispatcher, dispatcher.flags) for dispatcher in dispatchers.values()]
    try:
        for module, dispatcher in dispatchers.items():
            needed = (
                dispatcher.device_rule.methods & _wrappers(module).keys()
                if dispatcher.device_rule and placed
                else ()
            )
            set_wrappers(module, dispatcher, set(needed))
            dispatcher.flags = Flags()
        yield
    finally:
        for dispatcher, flags in all_flags:
            dispatcher.flags = flags
        for state, name, bound in ours:
            state[name] = bound


@contextlib.contextmanager
def without_graphs(model: nn.Module) -> Iterator[None]:
    """Layer by layer for a while, with captures and programs kept."""
    dispatchers = [
        dispatcher for module in model.modules() if (dispatcher := dispatcher_of(module))
    ]
    all_flags = [
        (dispatcher, dispatcher.flags)
        for dispatcher in dispatchers
        if dispatcher.flags.captures or dispatcher.flags.trains
    ]
    try:
        for dispatcher, flags in all_flags:
            dispatcher.flags = msgspec.structs.replace(flags, captures=False, trains=False)
        yield
    finally:
        for dispatcher, flags in all_flags:
            dispatcher.flags = flags


def graphs_in(model: nn.Module) -> dict[Layer, Graphs]:
    """Those of the modules that have tried to capture."""
    dispatchers = (dispatcher_of(module) for module in model.modules())
    return {it.layer: it.graphs for it in dispatchers if it and it.graphs}
