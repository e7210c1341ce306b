"""Makes a model follow a placement, and makes the placement follow `model.to(...)`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchplan.attaching import installation
from torchplan.attaching.attach import attach, dispatcher_of, rule_of
from torchplan.nouns.choice import Placement
from torchplan.placement import assign_rules, moving
from torchplan.placement.assignment import Outline, placement_from
from torchplan.placement.device_rule import DeviceRule


def placement_of(model: nn.Module) -> Placement | None:
    """As it is now: a part may have been moved since, or the whole loaded onto other devices."""
    rule = rule_of(model)
    if rule is None or (planned := rule.placement) is None:
        return None
    actual = {
        name: str(weight.device)
        for name, module in model.named_modules()
        for _, weight in assign_rules.own_weights(module)
    }
    if all(device == planned.device_of(name) for name, device in actual.items()):
        return planned
    went = {it: {actual[n] for n in actual if planned.device_of(n) == it} for it in planned.devices}
    renamed = {old: new.pop() if len(new) == 1 else old for old, new in went.items()}
    found = {n: actual.get(n, renamed[planned.device_of(n)]) for n, _ in model.named_modules()}
    output = planned.output and renamed.get(planned.output, planned.output)
    return placement_from(Outline(model), found, list(renamed.values()), output)


def move_to(model: nn.Module, layers: installation.Layers, placement: Placement) -> None:
    """Moves the model. It takes effect when the layers are installed."""
    for module in model.modules():
        if dispatcher := dispatcher_of(module):  # these keep the weights' old memory alive
            dispatcher.forget_calls()
            dispatcher.layer.packed.clear()
    moving.move(_targets(model, placement))
    _assign_rules(model, layers, placement)


def _targets(model: nn.Module, placement: Placement) -> moving.Targets:
    return {each: torch.device(placement.device_of(name)) for name, each in model.named_modules()}


def _assign_rules(model: nn.Module, layers: installation.Layers, placement: Placement) -> None:
    modules = installation.named_layers(model)
    replaced = {name for name, module in modules.items() if installation.is_replaced(module)}
    rules = assign_rules.rules_for(modules, placement, replaced, follow)
    for name, module in modules.items():
        if name in rules or dispatcher_of(module):
            (dispatcher_of(module) or attach(module, layers[name])).device_rule = rules.get(name)


def follow(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """After torch has applied `convert` to every weight. A change of dtype changes nothing."""
    rule, now = rule_of(model), placement_of(model)
    assert rule and now
    went = {str(moving.destination(convert, torch.device(each))) for each in now.devices}
    if len(went) == 1 and rule.placement and went != set(rule.placement.devices):
        now = Placement(devices=tuple(went), layers={"": went.pop()})
    if now != rule.placement:
        moving.move_attributes(_targets(model, now))
        with installation.editing(model) as layers:
            _assign_rules(model, layers, now)


def rule_from_old_pickle(**fields: Any) -> DeviceRule:
    """Release 0.1 had no `follow`."""
    return DeviceRule(**fields, follow=follow)
