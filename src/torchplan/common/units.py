"""Sizes, times and shapes, as people write and read them."""

import math
import re
from collections.abc import Sequence

from torchplan.errors import UsageError

_BYTES = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _BYTES |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


def parse_size(size: object, what: str) -> int:
    """Bytes from a number, or from text such as "256MiB"."""
    if isinstance(size, int | float) and not isinstance(size, bool) and 0 <= size < 2**63:
        return int(size)
    if isinstance(size, str):
        match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{0,18})?) *([a-z]*)", size.strip().lower())
        if match and match[2] in _BYTES:
            return parse_size(float(match[1]) * _BYTES[match[2]], what)
    raise UsageError(f"{what} must be a number of bytes or a size such as '256MiB', got {size!r}.")


def format_size(size: float) -> str:
    power = min(int(math.log2(size)) // 10, 4) if size >= 1 else 0
    if power == 0:
        return f"{size:.0f} B"
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.{2 if seconds < 0.01 else 1}f} ms"
    return f"{seconds * 1e6:.0f} us"


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_option(values: Sequence[int]) -> str:
    """A stride or the like: one number if it is the same along every axis."""
    return str(values[0]) if len(set(values)) == 1 else format_shape(values)
