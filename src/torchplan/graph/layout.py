"""Where the elements of a value lie. Tensors on the meta device do the arithmetic on strides."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchplan.problem import Shape

_LINE = 16  # floats


class View(NamedTuple):
    buffer: int
    meta: Any  # a tensor with the sizes, the strides and the offset, or a tuple of them

    def pixel_stride(self, axis: int) -> int | None:
        """The floats between pixels, if they are evenly spaced and `axis` is dense within each."""
        axes = list(zip(self.meta.shape, self.meta.stride(), strict=True))
        channels, step = axes.pop(axis)
        outer = _merged([axis for axis in axes if axis[0] > 1])
        stride = outer[0][1] if outer else channels
        fits = len(outer) <= 1 and stride >= channels and (step == 1 or channels == 1)
        return stride if fits else None

    def innermost(self) -> int:
        """The axis that is the best to take for the channels."""
        sizes, strides = self.meta.shape, self.meta.stride()
        return min(range(len(sizes)), key=lambda at: (sizes[at] == 1, strides[at] or math.inf))

    def channels(self, start: int, count: int) -> "View":
        return self._replace(meta=self.meta.narrow(1, start, count))

    def is_same(self, other: "View") -> bool:
        one, two = self.meta, other.meta
        axes = zip(one.shape, one.stride(), two.stride(), strict=True)
        alike = one.shape == two.shape and all(size == 1 or a == b for size, a, b in axes)
        return alike and (self.buffer, one.storage_offset()) == (other.buffer, two.storage_offset())


def strided(shape: Shape, strides: Shape) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=torch.float32, device="meta")


def contiguous(shape: Shape) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="meta")


def in_pixels(shape: Shape, axis: int) -> Tensor:
    """With the channels innermost. Wide pixels of an odd size are padded to whole cache lines."""
    channels = shape[axis]
    pitch = channels if channels <= _LINE or channels % 8 == 0 else -(-channels // _LINE) * _LINE
    outer = (*shape[:axis], *shape[axis + 1 :])
    return contiguous((*outer, pitch))[..., :channels].movedim(-1, axis)


def widened(meta: Tensor, shape: Shape) -> Tensor:
    """Other sizes from the same start, which may reach past the end."""
    memory = contiguous((1 << 60,))
    return memory.as_strided(shape, meta.stride(), meta.storage_offset())


def viewed(meta: Tensor, shape: Shape) -> Tensor | None:
    try:
        return meta.view(shape)
    except RuntimeError:
        return None


def loops(output: Tensor, *inputs: Tensor) -> list[list[int]]:
    """csrc/core.h's Elementwise: the sizes, then the strides of each input and of the output."""
    strides = [each.expand(output.shape).stride() for each in (*inputs, output)]
    axes = [axis for axis in zip(output.shape, *strides, strict=True) if axis[0] > 1]
    axes = _merged(sorted(axes, key=lambda axis: -axis[-1])) or [(1,) * (len(strides) + 1)]
    return [list(column) for column in zip(*axes, strict=True)]


def _merged(axes: list[Shape]) -> list[Shape]:
    """An axis is a size and some strides. Two become one if every tensor steps evenly over both."""
    merged: list[Shape] = []
    for size, *strides in axes:
        if merged and merged[-1][1:] == tuple(size * stride for stride in strides):
            size *= merged.pop()[0]
        merged.append((size, *strides))
    return merged
