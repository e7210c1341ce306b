"""Moves what modules hold: parameters, buffers, and tensors kept as plain attributes."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from torchplan.errors import UsageError, summarize
from torchplan.native import private_devices
from torchplan.placement.assign_rules import own_weights
from torchplan.placement.device_rule import is_lengths
from torchplan.placement.nesting import Replacer

Targets = Mapping[nn.Module, torch.device]

_TORCHS_OWN = frozenset(vars(nn.Module()))


def move(targets: Targets) -> None:
    """If a device cannot take its share, every weight goes back to where it was."""
    origins = {m: weight.device for m in targets for _, weight in own_weights(m)}
    for module, device in targets.items():
        if device.type != "meta" and any(weight.is_meta for _, weight in own_weights(module)):
            raise UsageError(
                f"A {type(module).__name__} has weights on the meta device, which hold no values "
                "to move. Load the weights first."
            )
    try:
        _move_weights(targets)
        move_attributes(targets)
    except BaseException as error:
        _move_weights(origins)
        if not isinstance(error, RuntimeError):
            raise
        raise UsageError(
            f"The model could not be moved, and is where it was. {summarize(error)} "
            "If a device is full, split the model over more of them."
        ) from error


def _move_weights(targets: Targets) -> None:
    moved: dict[int, tuple[Tensor, Tensor]] = {}  # so that tied weights stay one tensor
    for module, device in targets.items():
        before = dict(own_weights(module))
        if all(weight.device == device and id(weight) not in moved for weight in before.values()):
            continue
        for name, weight in before.items():
            if id(weight) in moved:
                setattr(module, name, moved[id(weight)][1])
        tied = {name: weight for name, weight in own_weights(module) if id(before[name]) in moved}
        private_devices.convert_own(module, _to(device))
        for name, weight in own_weights(module):
            kept = moved.setdefault(id(before[name]), (before[name], tied.get(name, weight)))[1]
            if kept is not weight:
                setattr(module, name, kept)


def _to(device: torch.device) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor.to(device)


def move_attributes(targets: Targets) -> None:
    """One that several modules share goes with the first of them."""
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def copy_to(device: torch.device, tensor: Tensor, name: object) -> Tensor:
        # An optimizer may hold a leaf, and would not know its copy. A default-device mode fetches
        # it instead.
        trained = isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)
        if not (id(tensor) in copies or trained or tensor.is_meta or is_lengths(tensor, name)):
            copies[id(tensor)] = tensor, tensor.to(device)
        return tensor

    owned = [(vars(m), name, it) for m, it in targets.items() for name in _attribute_names(m)]
    for state, name, device in owned:  # all that can fail comes before any change
        Replacer(functools.partial(copy_to, device))(state[name], name)
    replace = Replacer(lambda it, _: copies.get(id(it), (it, it))[1], copies="none")
    for state, name, _ in owned if copies else ():
        state[name] = replace(state[name], name)


def _attribute_names(module: nn.Module) -> list[str]:
    return [name for name in vars(module) if name not in _TORCHS_OWN]


def destination(convert: Callable[[Tensor], Tensor], device: torch.device) -> torch.device:
    """Where the function behind a call such as `model.to(...)` takes a device's tensors."""
    return convert(torch.empty(0, device=device)).device
