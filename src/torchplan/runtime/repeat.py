"""Repeat: a convolution's or linear layer's cached calls, behind one native guard.

A GPU at batch 1 waits for the host, and finding a cached call takes as long as launching a kernel.
So all that the entry and the dispatcher looked at, apart from the input, is checked here without
Python.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchplan.native import extension, private
from torchplan.nouns.operation import Operands
from torchplan.runtime import patches
from torchplan.runtime.channels_last import state

_SIZES = ("dilation", "groups", "output_padding", "padding", "padding_mode", "stride")
_OTHERS = ("_conv_forward", "_output_padding", "_parameters", "bias", "training", "weight")


class Repeat:
    """Make it before reading what it guards. `cached_calls` are by the input's traits."""

    def __init__(self, module: nn.Module) -> None:
        self.guard = guard = extension.core.Guard()
        self.cached_calls: dict[Any, Any] = {}
        guard.kind(None, type(module))
        guard.entries(None, vars(module), [*_SIZES, *_OTHERS])
        guard.entries(module._parameters, module._parameters, None)
        guard.entries(vars(F), vars(F), [*patches.NAMES])
        guard.entries(private.forward_ad_state, private.forward_ad_state, ["_current_level"])
        self.weights = tuple(module._parameters.get(it) for it in ("weight", "bias"))
        for each in (it for it in self.weights if it is not None):
            guard.kind(each, type(each))
            guard.tensor(each, False)
            guard.call(getattr, (each, "requires_grad"))
        guard.call(getattr, (state, "region"))
        for reader, arguments in private.flag_readers(next(module.parameters()).device.type):
            guard.call(reader, arguments)

    def is_for(self, operands: Operands, first: Tensor) -> bool:
        return all(a is b for a, b in zip(operands, (first, *self.weights), strict=True))


def can_repeat(module: nn.Module, first: Tensor) -> bool:
    """Inside a region or a mode, cached calls depend on more."""
    if state.region or private.function_modes() or private.dispatch_modes() or not extension.core:
        return False
    weight, bias = (module._parameters.get(it) for it in ("weight", "bias"))
    plain = type(weight) is nn.Parameter and (bias is None or type(bias) is nn.Parameter)
    tensors = (it for it in (first, weight, bias) if it is not None)
    return plain and all(it.layout is torch.strided and not it.is_nested for it in tensors)
