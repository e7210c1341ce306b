"""Pooling: max and average, with fixed, adaptive or fractional windows, 1-D to 3-D."""

from torchplan.candidates.planewise import InLayout, Separable
from torchplan.candidates.pool.native import Scatter, Windows
from torchplan.candidates.pool.onednn import Onednn
from torchplan.candidates.pool.operation import Pooling
from torchplan.candidates.pool.problem import IN_BOTH_LAYOUTS, NAMES, PoolProblem
from torchplan.candidates.pool.stock import Stock
from torchplan.candidates.upcast import Upcast

_STOCK = Stock()
_AVERAGES = tuple(name for name in NAMES if "avg" in name)
_CANDIDATES = [
    _STOCK,
    InLayout(_STOCK, "contiguous", NAMES),
    InLayout(_STOCK, "channels_last", IN_BOTH_LAYOUTS),
    Windows(),
    Scatter(),
    Onednn(),
    Separable(_STOCK, _AVERAGES),
    # Some of ATen's sum in the narrow type. Its avg_pool3d has no such form on the CPU.
    Upcast(_STOCK, PoolProblem.elements, tuple(it for it in _AVERAGES if it != "avg_pool3d")),
]

OPERATIONS = [Pooling(name, _CANDIDATES) for name in NAMES]
