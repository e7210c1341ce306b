"""Torch functions that give the same values, as fast, whichever layout their input has.

None returns a view of its input or draws random numbers. Batch norm in training and group norm
are left out because they sum less accurately in channels_last.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Condition = Callable[[tuple[Any, ...], dict[str, Any]], bool]

_ELEMENTWISE = """
    abs add celu clamp clamp_max clamp_min clip div elu exp gelu hardsigmoid hardswish hardtanh
    leaky_relu maximum minimum mish mul neg pow prelu relu relu6 rsqrt selu sigmoid silu softplus
    softsign sqrt square sub tanh
"""
_OPERATORS = "add iadd radd sub isub rsub mul imul rmul truediv itruediv neg"
_ACROSS_PIXELS = """
    adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool2d
    avg_pool3d cat clone concat interpolate max_pool2d max_pool3d mean pad pixel_shuffle
"""
_DROPOUTS = "dropout dropout2d"  # dropout3d gives a view of a 4-D input


def _no_target(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Other than the first argument, which has to come by position to be known as such."""
    return bool(args) and kwargs.get("out") is None and "memory_format" not in kwargs


def _not_training(position: int) -> Condition:
    def condition(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return not (args[position] if len(args) > position else kwargs.get("training", True))

    return condition


def _table() -> dict[Any, Condition]:
    names = [*(_ELEMENTWISE + _ACROSS_PIXELS).split(), *(f"{n}_" for n in _ELEMENTWISE.split())]
    names += [f"__{name}__" for name in _OPERATORS.split()]
    found = (getattr(space, name, None) for name in names for space in (torch, Tensor, F))
    table: dict[Any, Condition] = {function: _no_target for function in found if function}
    table |= {getattr(F, name): _not_training(2) for name in _DROPOUTS.split()}
    return table | {F.batch_norm: _not_training(5), torch.batch_norm: _not_training(5)}


LAYOUT_NEUTRAL = _table()
