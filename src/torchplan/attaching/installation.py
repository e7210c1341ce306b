"""Works out what each module of a model needs. One that needs nothing is left untouched."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

from torch import nn

from torchplan.attaching.attach import attach, detach, dispatcher_of, rule_of, set_wrappers
from torchplan.attaching.transformers import WITH_FAST_PATHS
from torchplan.attaching.wrapper import wrapper_behind
from torchplan.candidates import HANDLERS, OPERATIONS, operation_of
from torchplan.errors import UsageError
from torchplan.native import extension, private
from torchplan.nouns.choice import LayerPlan, Settings
from torchplan.nouns.operation import Operation
from torchplan.runtime.dispatcher import Flags
from torchplan.runtime.layer import Layer

Layers = dict[str, Layer]

_HELPERS = 2
_CALL_NAMES = frozenset(call.__name__ for call in HANDLERS) | {"multi_head_attention_forward"}


def _check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model must be a torch.nn.Module, got {type(model).__name__}.")


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that run as Python."""
    _check_is_module(model)
    if private.is_compiled(model):
        raise UsageError(
            "The model is scripted, traced or compiled, which hides its layers. Pass the eager one."
        )
    return {name: each for name, each in model.named_modules() if not private.is_scripted(each)}


def layers_of(model: nn.Module) -> Layers:
    """A layer for every module: its own, or a blank one that `install` can attach."""
    layers: Layers = {}
    for name, module in named_layers(model).items():
        dispatcher = dispatcher_of(module)
        settings = layers[name.rpartition(".")[0]].settings if name else Settings()
        layers[name] = (
            dispatcher.layer if dispatcher else Layer(module, name, LayerPlan(), settings)
        )
    return layers


@contextlib.contextmanager
def editing(model: nn.Module, keep: bool = True) -> Iterator[Layers]:
    """Installs the layers as the block leaves them. If it raises, the model is as it was."""
    layers = layers_of(model)
    untouched = [module for module in model.modules() if dispatcher_of(module) is None]
    before = {n: (it.plan.copy(), it.settings, dict(it.races)) for n, it in layers.items()}
    names = {layer: layer.name for layer in layers.values()}
    kept = False
    try:
        yield layers
        kept = keep
    finally:
        for name, layer in layers.items():
            layer.observer = None
            if not kept:
                layer.plan, layer.settings, layer.races = before[name]
        install(model, layers)
        if not kept:
            for layer, name in names.items():
                layer.name = name
            for module in untouched:
                detach(module)


def install(model: nn.Module, layers: Layers, holding: bool = False, capturing: Any = None) -> None:
    """Makes a model follow `layers`.

    With `holding`, results may be held wherever they arise. `capturing` names the layers that want
    a graph around them, if that is not for their plans to say.
    """
    modules = {name: module for name, it in layers.items() if (module := it.module()) is not None}
    pinned = _with_ancestors(name for name, layer in layers.items() if layer.pinned_away())
    fusing = holding or any(layer.fuses() for layer in layers.values())
    dispatched = {
        n: _dispatched_methods(m, layers[n], n in pinned, fusing) for n, m in modules.items()
    }
    root = dispatcher_of(model)
    scope_above = root is not None and root.flags.scope_above
    scoped = scope_above or any(dispatched[n] and not _is_leaf(m) for n, m in modules.items())

    choices = {name: layer.plan.choices.values() for name, layer in layers.items()}
    holders = (
        n for n, it in layers.items() if holding or it.fuses() or any(c.hold for c in choices[n])
    )
    tracks = holding or any(layer.holds_for_backward() for layer in layers.values())
    regions = {n for n in _with_ancestors(holders) if private.can_hold and not _is_leaf(modules[n])}

    rules = {
        name: rule
        for name, module in modules.items()
        if (rule := rule_of(module))
        and layers[name] is getattr(dispatcher_of(module), "layer", None)
    }
    training = capturing
    if capturing is None:
        training = [name for name, layer in layers.items() if layer.wants_training_graph()]
        capturing = [name for name, layer in layers.items() if layer.wants_graph()]
    # A graph passes device rules by, so it must not lead to another device.
    elsewhere = _with_ancestors(n for n, it in rules.items() if it.spans or it.device.type != "cpu")
    captures = (_with_ancestors(capturing) & regions) - elsewhere if extension.kernels else set()
    trains = (
        _with_ancestors(training) - elsewhere if extension.kernels and private.can_hold else set()
    )
    trains = {name for name in trains if not _is_leaf(modules[name])}

    def wrappers_for(name: str, module: nn.Module) -> set[str]:
        needs_shield = scoped and (
            isinstance(module, WITH_FAST_PATHS) or not is_quiet(type(module))
        )
        wanted = _has_forward(module) and (name in regions or name in trains or needs_shield)
        placed = rules[name].methods if name in rules else frozenset()
        return dispatched[name] | placed | ({"forward"} if wanted else set())

    wrappers = {name: wrappers_for(name, module) for name, module in modules.items()}
    busy = (name for name in modules if wrappers[name] or layers[name].plan)
    kept = _with_ancestors(["", *rules, *busy])
    warned = root.layer.warned if root else set()
    for name, module in modules.items():
        layer, dispatcher = layers[name], dispatcher_of(module)
        if name not in kept or (dispatcher and dispatcher.layer is not layer):
            detach(module)
        if name not in kept:
            continue
        dispatcher = dispatcher_of(module) or attach(module, layer)
        layer.name, layer.warned = name, warned
        dispatcher.flags = Flags(
            dispatches=bool(dispatched[name]),
            opens_region=name in regions,
            fusing=fusing and extension.kernels is not None,
            captures=name in captures,
            trains=name in trains,
            passive=name not in pinned
            and (not dispatched[name] or _is_left_to_compiler(module, layer)),
            tracks=tracks,
            pinned_inside=name in pinned,
            scope_above=scoped if name else scope_above,
        )
        dispatcher.graphs = dispatcher.graphs if name in captures or name in trains else None
        dispatcher.forget_calls()
        set_wrappers(module, dispatcher, wrappers[name])


def uninstall(model: nn.Module) -> None:
    _check_is_module(model)
    root = dispatcher_of(model)
    if root and root.flags.scope_above:  # it is part of a larger model, whose scopes must stay out
        install(
            model, {n: Layer(m, n, LayerPlan(), Settings()) for n, m in named_layers(model).items()}
        )
        return
    for module in model.modules():
        detach(module)


def is_quiet(kind: type[nn.Module]) -> bool:
    """Whether the forward method is torch's own and makes no call that we plan."""
    if issubclass(kind, nn.MultiheadAttention | nn.SyncBatchNorm) or operation_of(kind):
        return False
    return _home(kind.forward).startswith("torch.nn.modules.")


def _home(definition: Any) -> str:
    """What is made by `exec` may have none."""
    return getattr(definition, "__module__", None) or ""


def _other_methods(kind: type[nn.Module]) -> frozenset[str]:
    """The user's methods besides forward that make planned calls, and may be called directly."""
    bases = [base for base in kind.__mro__ if not _home(base).startswith("torch.")]
    names = {name for base in bases for name in vars(base) if not name.startswith("__")}
    methods = {name: inspect.getattr_static(kind, name) for name in names - {"forward"}}
    plain = {name: inspect.unwrap(m) for name, m in methods.items() if inspect.isfunction(m)}
    return frozenset(name for name, method in plain.items() if _makes_a_call(method, _HELPERS))


other_methods: Callable[[Any], frozenset[str]] = functools.lru_cache(1024)(_other_methods)


def operations_in(module: nn.Module) -> list[Operation[Any]]:
    """Those that a module may make calls of."""
    kind = type(module)
    if other_methods(kind) or is_replaced(module):
        return list(OPERATIONS.values())
    if operation := operation_of(kind):
        return [operation]
    if kind.forward is nn.MultiheadAttention.forward:
        return [OPERATIONS["linear"], OPERATIONS["scaled_dot_product_attention"]]
    return [] if is_quiet(kind) else list(OPERATIONS.values())


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _makes_a_call(function: Any, depth: int) -> bool:
    """Whether it names one, or names a function that does, up to `depth` helpers away."""
    if not inspect.isfunction(function):
        return False
    names = _names_in(function.__code__)
    helpers = (function.__globals__.get(name) for name in names if depth)
    return not _CALL_NAMES.isdisjoint(names) or any(_makes_a_call(it, depth - 1) for it in helpers)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def is_replaced(module: nn.Module) -> bool:
    """Whether other code has put a forward method on the instance."""
    own = vars(module).get("forward")
    wrapper = wrapper_behind(own)
    return (wrapper.foreign if wrapper else own) is not None


def _is_leaf(module: nn.Module) -> bool:
    """Whether it runs only torch's code, and calls no other module."""
    kind = type(module)
    stock = (is_quiet(kind) or operation_of(kind)) and not other_methods(kind)
    return bool(stock) and not is_replaced(module) and next(module.children(), None) is None


def _is_left_to_compiler(module: nn.Module, layer: Layer) -> bool:
    """See compiling.planned_uses."""
    return type(module) is nn.BatchNorm2d and layer.absorbs()


def _dispatched_methods(
    module: nn.Module, layer: Layer, pinned_inside: bool, fusing: bool
) -> set[str]:
    # Under torch.compile, only its dispatcher can keep a batch norm out of a chain.
    pinned_inside |= bool(layer.plan.exact or layer.observer)  # they look at its fast path's masks
    if not (layer.can_leave_stock() or (fusing and not layer.absorbs())):
        return {"forward"} if pinned_inside and isinstance(module, WITH_FAST_PATHS) else set()
    watched = layer.observer is not None and layer.observer.sees_everything
    slowed = pinned_inside and isinstance(module, WITH_FAST_PATHS)
    speaks = watched or slowed or is_replaced(module) or not is_quiet(type(module))
    return ({"forward"} if speaks and _has_forward(module) else set()) | other_methods(type(module))


def _with_ancestors(names: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for name in names:
        while name not in found:
            found.add(name)
            name = name.rpartition(".")[0]
    return found
