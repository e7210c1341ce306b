"""Functions of one tensor, by element or along one axis. Each is one row here, and the kernel of
the same name in csrc/kernels/functions.cpp.

A row has the signature of torch's call after its input. It gives the kernel's arguments, or None
for those that the kernel does not take.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Arguments(NamedTuple):
    axis: int | None = None  # None for a function of each element
    first: float = 0.0
    second: float = 0.0


def _along(dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Arguments | None:
    return None if dim is None or dtype else Arguments(dim)


FUNCTIONS: dict[str, Callable[..., Arguments | None]] = {
    "tanh": lambda: Arguments(),
    "mish": lambda inplace=False: Arguments(),
    "elu": lambda alpha=1.0, inplace=False: Arguments(first=alpha),
    "selu": lambda inplace=False: Arguments(),
    "softsign": lambda: Arguments(),
    "softmax": _along,
    "log_softmax": _along,
    "normalize": lambda p=2.0, dim=1, eps=1e-12: Arguments(dim, eps) if p == 2 else None,
}
