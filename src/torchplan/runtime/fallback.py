"""When a call must be left to stock PyTorch, because something needs to see the real operator."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from torchplan.native.private import (
    dispatch_modes,
    function_mode_at,
    function_modes,
    in_forward_ad,
    in_functorch,
    is_tracing,
    only_sets_device,
)
from torchplan.placement.default_device import DefaultDevice

PLAIN_TYPES = (Tensor, nn.Parameter)
SUBCLASS = "a tensor subclass"
UNUSUAL = "a sparse, nested or oneDNN tensor"


class _Tolerated(threading.local):
    modes = 0


_tolerated = _Tolerated()


@contextlib.contextmanager
def tolerating(mode: Any) -> Iterator[None]:
    """Enters a dispatch mode of our own, if there is one, under which nothing falls back."""
    count = mode is not None
    try:
        _tolerated.modes += count
        with mode or contextlib.nullcontext():
            yield
    finally:
        _tolerated.modes -= count


def _is_about_devices(mode: object) -> bool:
    return isinstance(mode, DefaultDevice) or only_sets_device(mode)


def reason() -> str:
    """The reason, or nothing."""
    if is_tracing():
        return "tracing"
    if in_functorch():
        return "torch.func"
    if dispatch_modes() and dispatch_modes() > _tolerated.modes:
        return "a dispatch mode"
    if in_forward_ad():
        return "forward-mode AD"
    modes = function_modes()
    if modes and not all(_is_about_devices(function_mode_at(at)) for at in range(modes)):
        return "a function mode"
    return ""
