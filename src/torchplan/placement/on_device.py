"""OnDevice: Lua Torch's nn.GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchplan.errors import UsageError
from torchplan.nouns.choice import Placement
from torchplan.placement import assign_rules, device_rule, moving, reading
from torchplan.placement.devices import Device, resolve


class OnDevice(nn.Module):
    """Keeps a module on a device, and copies its inputs there, however they are nested.

    Its outputs go to `output_device`, or else stay on `device`. Gradients flow back through both
    copies. Tensors that the module makes with no `device=` land on `device`.
    """

    def __init__(
        self, module: nn.Module, device: Device, output_device: Device | None = None
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise UsageError(f"OnDevice wraps a torch.nn.Module, got {type(module).__name__}.")
        self.module, self.device = module, resolve(device)
        self.output_device = None if output_device is None else resolve(output_device)
        moving.move(self._targets())
        self._rule = self._new_rule()

    def __setstate__(self, state: dict[str, Any]) -> None:
        old = {"_post": "_rule"}  # in release 0.1
        super().__setstate__({old.get(key, key): it for key, it in state.items()})

    def _targets(self) -> moving.Targets:
        """An OnDevice further in keeps its own device."""
        inner = [each for each in self.module.modules() if isinstance(each, OnDevice)]
        apart = {module for each in inner for module in each.modules()}
        return {module: self.device for module in self.module.modules() if module not in apart}

    def _new_rule(self) -> device_rule.DeviceRule:
        targets, device = self._targets(), str(self.device)
        modules = dict(self.named_modules())
        devices = {name: device * (it is self or it in targets) for name, it in modules.items()}
        plain = len(targets) == len(modules) - 1 and all(
            reading.is_plain(each, "forward") and "forward" not in vars(each) for each in targets
        )
        output = str(self.output_device or self.device)
        return device_rule.DeviceRule(
            device=self.device,
            anchor=assign_rules.anchors(modules, devices).get("", ()),
            plain=frozenset(["forward"] * plain),
            placement=Placement(devices=(device,), layers={"": device}, output=output),
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return device_rule.call(self._rule, self, "forward", self._run, args, kwargs)

    def _run(
        self,
        args: device_rule.Arguments,
        kwargs: device_rule.Keywords,
        wrap: device_rule.Wrap | None,
    ) -> Any:
        return (wrap(self.module) if wrap else self.module)(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "OnDevice":
        super()._apply(fn, recurse)
        if recurse:
            self.device = moving.destination(fn, self.device)
            self.output_device = self.output_device and moving.destination(fn, self.output_device)
            moving.move_attributes(self._targets())
            self._rule = self._new_rule()
        return self

    def extra_repr(self) -> str:
        output = f", output_device={self.output_device}" if self.output_device else ""
        return f"device={self.device}{output}"


def fixed_devices(model: nn.Module) -> dict[nn.Module, torch.device]:
    """The modules that an OnDevice keeps, which placing the model around it leaves there."""
    wrappers = [each for each in model.modules() if isinstance(each, OnDevice)]
    return {module: wrapper.device for wrapper in wrappers for module in wrapper.modules()}
