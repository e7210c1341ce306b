"""From cuts or a mapping to a device for every module."""

from collections.abc import Mapping, Sequence

from torch import nn
from torch.nn.utils import parametrize

from torchplan.errors import UsageError, suggest
from torchplan.native import private
from torchplan.nouns.choice import Placement
from torchplan.placement.assign_rules import ancestors, own_weights
from torchplan.placement.on_device import OnDevice, fixed_devices

# The first two read their children's weights without calling them.
_WHOLE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, OnDevice)


def _is_whole(module: nn.Module) -> bool:
    hidden = private.is_compiled(module)
    return isinstance(module, _WHOLE) or hidden or parametrize.is_parametrized(module)


class Outline:
    """A model's units: the modules that are on one device each, with all that they contain."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.modules = model, dict(model.named_modules())
        self.aliases = dict(model.named_modules(remove_duplicate=False))
        self.names = {module: name for name, module in self.modules.items()}
        self.unit_of: dict[str, str] = {}  # containers have none
        parents = {name.rpartition(".")[0] for name in self.modules if name}
        for name, module in self.modules.items():
            if name and (parent := name.rpartition(".")[0]) in self.unit_of:
                self.unit_of[name] = self.unit_of[parent]
            elif name not in parents or _is_whole(module):
                self.unit_of[name] = name
        self.units = list(dict.fromkeys(self.unit_of.values()))

    def find(self, layer: object) -> str:
        """The name of a layer that is given by any of its names, or as a module."""
        if isinstance(layer, nn.Module) and layer in self.names:
            return self.names[layer]
        if isinstance(layer, str) and layer in self.aliases:
            return self.names[self.aliases[layer]]
        if isinstance(layer, str):
            raise UsageError(f"The model has no layer {layer!r}.{suggest(layer, self.aliases)}")
        raise UsageError(f"A layer is given by its name, or as a part of the model. Got {layer!r}.")

    def indivisible(self, name: str) -> UsageError:
        unit = self.unit_of[name]
        return UsageError(
            f"{name!r} is part of a {type(self.modules[unit]).__name__}, which cannot be split "
            f"between devices. Name {unit!r} instead."
        )

    def cuts_after(self, layers: Sequence[object], order: Sequence[str]) -> list[int]:
        """For each layer, how many of the units in `order` come before the cut that follows it."""
        position = {unit: at for at, unit in enumerate(order)}
        cuts: list[int] = []
        for layer in layers:
            name = self.find(layer)
            if self.unit_of.get(name, name) != name:
                raise self.indivisible(name)
            if layer != name and isinstance(layer, str):  # a module that is listed a second time
                listed = list(self.aliases)
                last = [self.find(each) for each in listed[: listed.index(layer) + 1]]
            else:
                last = [each for each in order if each == name or name in ancestors(each)]
            cut = 1 + max(position[each] for each in last if each in position)
            if cut == len(order) or (cuts and cut <= cuts[-1]):
                after = "the end of the model" if cut == len(order) else "the cut before it"
                raise UsageError(
                    f"The cut after {layer!r} leaves no layer between it and {after}. "
                    "List the cuts in the order of the layers, and the last layer in none."
                )
            cuts.append(cut)
        return cuts

    def leaders(self, order: Sequence[str]) -> dict[str, str]:
        """For every module, the unit whose device it shares if the units run in this order.

        A container is with its first unit, and modules that share a weight with the first of them.
        """
        leader = dict(self.unit_of)
        for unit in order:
            for name in ancestors(unit):
                leader.setdefault(name, unit)
        position = {unit: at for at, unit in enumerate(order)}
        for group in self.tied_groups():
            first = min((leader[name] for name in group), key=position.__getitem__)
            leader |= dict.fromkeys(group, first)
        return leader

    def tied_groups(self) -> list[list[str]]:
        """Modules that must be on one device because they share weights."""
        groups: dict[str, set[str]] = {}
        owners: dict[int, str] = {}
        for name, module in self.modules.items():
            owner = self.unit_of.get(name, name)
            for _, weight in own_weights(module):
                if (other := owners.setdefault(id(weight), owner)) != owner:
                    merged = groups.get(owner, {owner}) | groups.get(other, {other})
                    groups |= dict.fromkeys(merged, merged)
        return [
            [name for name in self.modules if self.unit_of.get(name, name) in group]
            for group in {frozenset(each) for each in groups.values()}
        ]


def by_cuts(
    outline: Outline, order: Sequence[str], cuts: Sequence[int], devices: Sequence[str]
) -> dict[str, str]:
    bounds = zip([0, *cuts], [*cuts, len(order)], devices, strict=True)
    device_of = {unit: device for start, end, device in bounds for unit in order[start:end]}
    leaders = outline.leaders(order)
    return {name: device_of[leaders[name]] for name in outline.modules}


def by_mapping(outline: Outline, mapping: Mapping[object, str]) -> dict[str, str]:
    """The innermost name counts. A weight's name stands for its module alone, as in accelerate."""
    covering: dict[str, str] = {}
    alone: dict[str, str] = {}
    for key, device in mapping.items():
        owner, _, weight = key.rpartition(".") if isinstance(key, str) else ("", "", "")
        if owner in outline.aliases and weight in dict(own_weights(outline.aliases[owner])):
            if alone.setdefault(outline.find(owner), device) != device:
                raise UsageError(
                    f"{key!r} must be on the same device as its layer's other weights."
                )
        else:
            covering.setdefault(outline.find(key), device)
    found: dict[str, str] = {}
    for name, module in outline.modules.items():
        above = (covering[each] for each in (name, *ancestors(name)) if each in covering)
        if device := alone.get(name) or next(above, ""):
            found[name] = device
        elif next(module.parameters(recurse=False), None) is not None:
            owner = repr(name) if name else "the model"
            raise UsageError(
                f"The mapping gives no device for the weights of {owner}. Name "
                "that layer too, or give a device for all the rest under the name ''."
            )
    for name, device in list(found.items()):
        unit = outline.unit_of.get(name, name)
        by_hand = isinstance(outline.modules[unit], OnDevice)
        if found.setdefault(unit, device) != device and not by_hand:
            raise outline.indivisible(name)
    # What is left has no parameters. It is with the layer before it, or with its first layer.
    previous = next(iter(found.values()))
    for unit in outline.units:
        previous = found.setdefault(unit, previous)
        for name in ancestors(unit):
            found.setdefault(name, previous)
    found |= {name: found[unit] for name, unit in outline.unit_of.items()}
    for group in outline.tied_groups():
        found |= dict.fromkeys(group, found[group[0]])
    return {name: found[name] for name in outline.modules}


def placement_from(
    outline: Outline, found: dict[str, str], order: Sequence[str], output: str | None
) -> Placement:
    """`found` has every module's device, and `order` the devices that the user listed."""
    fixed = fixed_devices(outline.model)
    found = found | {outline.names[module]: str(device) for module, device in fixed.items()}
    used = dict.fromkeys(found[name] for name in (*outline.units, *found))
    return Placement(
        devices=tuple(device for device in dict.fromkeys([*order, *used]) if device in used),
        layers={
            name: device
            for name, device in found.items()
            if not name or device != found[name.rpartition(".")[0]]
        },
        output=output,
    )
