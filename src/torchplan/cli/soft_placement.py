"""run --device: a script that was written for the CPU meets weights that are elsewhere.

A placed model takes CPU inputs and gives CPU results. This sees to the script's own code around it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchplan.native import private
from torchplan.placement.copies import Copies
from torchplan.placement.default_device import FACTORIES, DefaultDevice

_CPU = torch.device("cpu")


class _Script(DefaultDevice):
    """Operands on different devices meet on the CPU, unless the call writes to one of them."""

    def __init__(self) -> None:
        pass

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or func in FACTORIES:
            return func(*args, **kwargs or {})
        return DefaultDevice(_CPU, (), Copies(), lambda: None).__torch_function__(
            func, types, args, kwargs
        )


def _bring_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """What was made or loaded before the weights moved. Counts of steps stay on the CPU."""
    for weight, state in optimizer.state.items():
        if isinstance(weight, Tensor) and isinstance(state, dict):
            for name, value in state.items():
                if isinstance(value, Tensor) and name != "step" and value.device != weight.device:
                    state[name] = value.to(weight.device)


def soften() -> None:
    """From now on, on this thread. Modes that the script has entered stay above ours."""
    modes = [private.function_mode_at(at) for at in range(private.function_modes())]
    if not any(isinstance(it, _Script) for it in modes):
        defaults = sum(map(private.only_sets_device, modes))  # which must be the lowest
        private.set_function_modes([*modes[:defaults], _Script(), *modes[defaults:]])
        register_optimizer_step_pre_hook(_bring_state)
