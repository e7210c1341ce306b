"""Notices when other code has replaced a function of torch.nn.functional that we stand in for."""

import inspect
import operator
import os
from typing import Any

import torch
import torch.nn.functional as F

_BY_RANK = ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool")
NAMES = (
    *(f"{name}{rank}d" for name in _BY_RANK for rank in (1, 2, 3)),
    *("linear", "batch_norm", "relu", "hardtanh", "leaky_relu", "silu", "gelu", "hardswish"),
)
_BUILT_IN = ("conv", "avg_pool", "linear", "gelu")


def _is_torchs(function: Any) -> bool:
    if inspect.isfunction(function):
        return function.__code__.co_filename.startswith(os.path.dirname(torch.__file__) + os.sep)
    return inspect.isbuiltin(function)


_ORIGINALS = {name: getattr(F, name) if _is_torchs(getattr(F, name)) else None for name in NAMES}
_current, _UNPATCHED = operator.itemgetter(*NAMES), tuple(_ORIGINALS.values())


def _patched() -> list[str]:
    return [name for name, it in _ORIGINALS.items() if getattr(F, name) is not it]


def undispatchable() -> str:
    """A patched function under which no mode or stand-in may be used, or nothing.

    Those that torch writes in Python hand themselves to a mode by name, so a patch would run twice.
    """
    return next((name for name in _patched() if not name.startswith(_BUILT_IN)), "")


def none_patched() -> bool:
    return _current(vars(F)) == _UNPATCHED
