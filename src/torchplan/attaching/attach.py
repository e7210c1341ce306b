"""Puts a router and entries in a module's `__dict__`, takes them out, and sees to copies."""

import contextlib
import copy
import copyreg
import weakref
from collections.abc import Iterator
from types import MethodType
from typing import Any

import msgspec
from torch import nn

from torchplan.attaching.entry import Entry, entry_behind
from torchplan.capture.graphs import Graphs
from torchplan.placement.post import Post
from torchplan.runtime.layer import Layer
from torchplan.runtime.packed import PackedWeights
from torchplan.runtime.router import ROUTER, Flags, Router


class AttachedRouter(Router):
    """A router that follows its module into copies.

    Shallow copies would share our entries, and so run on the original's weights. Each way of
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
        entries = _entries(module) if module is not None else {}
        names = [name for name, entry in entries.items() if entry.foreign is None]
        return layer.name, layer.plan, layer.settings, self.role, names, self.post

    def reduce_module(self, protocol: int) -> Any:
        reduced = self.stock_twin().__reduce_ex__(protocol)
        constructor, arguments, state, *rest = reduced
        if constructor is copyreg.__newobj__:  # type: ignore[attr-defined]
            constructor = _blank  # pickle reserves that one for itself
        wrapped = {k: e.bound() for k, e in _entries(self.layer.module()).items() if e.foreign}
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
        router = attach(replica, layer)
        router.role, router.post = msgspec.structs.replace(self.role, captures=False), self.post
        set_entries(replica, router, set(_entries(module)))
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


def _revive(module: nn.Module, blueprint: tuple[Any, ...]) -> Router:
    if router := router_of(module):
        return router
    name, plan, settings, role, names, post = blueprint
    router = attach(module, Layer(module, name, plan.copy(), settings))
    router.role, router.post = role, post
    set_entries(module, router, set(names))
    return router


def router_of(module: nn.Module) -> Router | None:
    router = vars(module).get(ROUTER)
    return router if router and router.layer.module() is module else None


def post_of(module: nn.Module) -> Post | None:
    router = router_of(module)
    return router.post if router else None


def _entries(module: Any) -> dict[str, Entry]:
    """Ours, unless other code has wrapped them since."""
    found = ((n, entry_behind(it)) for n, it in vars(module).items() if type(it) is MethodType)
    return {name: entry for name, entry in found if entry and entry.name == name}


def attach(module: nn.Module, layer: Layer) -> Router:
    router = AttachedRouter(layer)
    methods = (router.reduce_module, router.replicate_module, router.scriptable_module)
    vars(module).update(zip(AttachedRouter.COPYING, methods, strict=True), **{ROUTER: router})
    return router


def set_entries(module: nn.Module, router: Router | None, names: set[str]) -> None:
    state = vars(module)
    for name, entry in _entries(module).items():
        if name not in names or entry.router is not router:
            del state[name]
            if entry.foreign:
                state[name] = entry.foreign
    for name in names - _entries(module).keys():
        assert router
        state[name] = Entry(router, name, state.get(name)).bound()


def _strip(module: nn.Module) -> None:
    set_entries(module, None, set())
    if vars(module).pop(ROUTER, None):
        for name in AttachedRouter.COPYING:
            vars(module).pop(name, None)


def detach(module: nn.Module) -> None:
    if router := router_of(module):
        router.role, router.post, router.graphs = Flags(detached=True), None, None
        router.forget_routes()
        router.layer.packed.clear()
    _strip(module)


def is_ours(name: str, value: object) -> bool:
    """Whether an item of a module's `__dict__` is one that we put there."""
    return name == ROUTER or name in AttachedRouter.COPYING or entry_behind(value) is not None


@contextlib.contextmanager
def suspended(model: nn.Module, placed: bool = True) -> Iterator[None]:
    """Stock kernels for a while, with routes and packed weights kept. `placed` keeps posts on."""
    routers = {module: router for module in model.modules() if (router := router_of(module))}
    ours = [(vars(m), name, vars(m)[name]) for m in routers for name in _entries(m)]
    roles = [(router, router.role) for router in routers.values()]
    try:
        for module, router in routers.items():
            needed = router.post.methods & _entries(module).keys() if router.post and placed else ()
            set_entries(module, router, set(needed))
            router.role = Flags()
        yield
    finally:
        for router, role in roles:
            router.role = role
        for state, name, bound in ours:
            state[name] = bound


@contextlib.contextmanager
def without_graphs(model: nn.Module) -> Iterator[None]:
    """Layer by layer for a while, with captures and programs kept."""
    routers = [router for module in model.modules() if (router := router_of(module))]
    roles = [
        (router, router.role) for router in routers if router.role.captures or router.role.trains
    ]
    try:
        for router, role in roles:
            router.role = msgspec.structs.replace(role, captures=False, trains=False)
        yield
    finally:
        for router, role in roles:
            router.role = role


def graphs_in(model: nn.Module) -> dict[Layer, Graphs]:
    """Those of the modules that have tried to capture."""
    routers = (router_of(module) for module in model.modules())
    return {it.layer: it.graphs for it in routers if it and it.graphs}
