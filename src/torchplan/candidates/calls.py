"""Helpers for reading torch calls."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchplan.common.shapes import Shape
from torchplan.nouns.operation import FLOATS


def per_axis(value: Any, rank: int) -> Shape:
    """A size that is given once, or once for each axis."""
    values = tuple(map(int, value)) if isinstance(value, Sequence) else (int(value),)
    return values * rank if len(values) == 1 else values


def same_floats(first: Tensor, *others: Tensor | None) -> bool:
    """Whether the tensors that are given share one floating type and one device."""
    kind = (first.dtype, first.device)
    return first.dtype in FLOATS and all(t is None or (t.dtype, t.device) == kind for t in others)
