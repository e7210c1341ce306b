"""Works out the device rule of each module of a placed model. One that needs none gets none."""

import itertools
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor, nn

from torchplan.nouns.choice import Placement
from torchplan.placement import reading
from torchplan.placement.device_rule import CONVERT, DeviceRule, Follow

Methods = dict[str, frozenset[str]]  # for each module

_FORWARD = frozenset({"forward"})
# They give up their fused fast paths, and so change their results, if any function mode is on.
_SHY = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def own_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, weight in itertools.chain(module._parameters.items(), module._buffers.items()):
        if weight is not None:
            yield name, weight


def ancestors(name: str) -> Iterator[str]:
    """From the parent to the model."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def is_stateless(module: nn.Module) -> bool:
    """Whether it is one of torch's that works alike on any device, such as an activation."""
    bare = not module._modules and next(own_weights(module), None) is None
    return bare and reading.is_torchs(type(module).forward)


def anchors(modules: dict[str, nn.Module], devices: dict[str, str]) -> dict[str, tuple[str, ...]]:
    """For each module, the way to the first weight in it that is on its own device."""
    found: dict[str, tuple[str, ...]] = {}
    for name, module in modules.items():
        for weight, _ in itertools.islice(own_weights(module), 1):
            path = (*filter(None, name.split(".")), weight)
            for owner in (name, *ancestors(name)):
                if owner not in found and devices[owner] == devices[name]:
                    found[owner] = path[owner.count(".") + bool(owner) :]
    return found


def rules_for(
    modules: dict[str, nn.Module], placement: Placement, replaced: set[str], follow: Follow
) -> dict[str, DeviceRule]:
    """`replaced` names the modules on which other code has put a forward method."""
    devices = {name: placement.device_of(name) for name in modules}
    spanning = {it for name in modules for it in ancestors(name) if devices[it] != devices[name]}
    order, paths = tuple(map(torch.device, placement.devices)), anchors(modules, devices)
    if not spanning and devices[""] == "cpu":  # where the layers have nothing to do
        modules = {name: it for name, it in modules.items() if not name or name in replaced}
    callable_ = _callable_methods(modules, replaced)
    with_default = _methods_with_default(modules, callable_, replaced, spanning)
    rules: dict[str, DeviceRule] = {}
    for name, module in modules.items():
        under_default = any(with_default.get(each) for each in ancestors(name))
        if not name:
            methods = callable_[name] | {CONVERT}
        elif spanning or (under_default and isinstance(module, _SHY)):
            methods = callable_[name]
        else:
            methods = with_default[name]
        if methods or under_default:
            splits = spanning and name not in replaced
            rules[name] = DeviceRule(
                device=torch.device(devices[name]),
                follow=follow,
                anchor=paths.get(name, ()),
                methods=methods,
                plain=callable_[name] - with_default[name],
                takes=_takes(module, name in spanning) if splits else "all",
                spans=name in spanning,
                order=order,
                placement=None if name else placement,
            )
    return rules


def _callable_methods(modules: dict[str, nn.Module], replaced: set[str]) -> Methods:
    public = {kind: reading.public_methods(kind) for kind in set(map(type, modules.values()))}
    return {
        name: public[type(it)] | _FORWARD
        if name in replaced or type(it).forward is not nn.Module.forward
        else public[type(it)]
        for name, it in modules.items()
    }


def _methods_with_default(
    modules: dict[str, nn.Module], callable_: Methods, replaced: set[str], spanning: set[str]
) -> Methods:
    with_default = {
        name: frozenset(each for each in callable_[name] if not reading.is_plain(module, each))
        | (_FORWARD if name in replaced else frozenset())
        for name, module in modules.items()
    }
    # Code that is plain in itself may still get tensors of two devices from its children.
    doubtful = {it for name in modules if "forward" in with_default[name] for it in ancestors(name)}
    for name in (doubtful | spanning) & modules.keys():
        module = modules[name]
        hands_on = isinstance(module, _SHY) or (spanning and isinstance(module, nn.Sequential))
        stock = hands_on and reading.is_torchs(type(module).forward)
        with_default[name] |= callable_[name] - _FORWARD if stock else callable_[name]
    return with_default


def _takes(module: nn.Module, spans: bool) -> Literal["all", "earlier", "none"]:
    if is_stateless(module):
        return "none" if getattr(module, "inplace", False) else "earlier"
    return "none" if spans else "all"
