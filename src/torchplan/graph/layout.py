"""Where the elements of a value lie."""

import math
from typing import Any, NamedTuple

from torchplan.graph.sizes import Dim, Dims, Size, now
from torchplan.graph.strided import Strided, merged

_LINE = 16  # floats


class View(NamedTuple):
    buffer: int
    meta: Any  # a Strided, or a tuple of them

    def pixel_stride(self, axis: int) -> Dim | None:
        """The floats between pixels, if they are evenly spaced and `axis` is dense within each."""
        axes = self.meta.axes()
        channels, step = axes.pop(axis)
        outer = merged(axes)
        stride = outer[0][1] if outer else channels
        fits = len(outer) <= 1 and (step == 1 or channels == 1) and stride >= channels
        return stride if fits else None

    def innermost(self) -> int:
        """The axis that is the best to take for the channels."""
        sizes, strides = now(self.meta.shape), now(self.meta.strides)
        return min(range(len(sizes)), key=lambda at: (sizes[at] == 1, strides[at] or math.inf))

    def channels(self, start: Dim, count: Dim) -> "View":
        return self._replace(meta=self.meta.narrow(1, start, count))

    def is_same(self, other: "View") -> bool:
        one, two = self.meta, other.meta
        if (self.buffer, one.offset, one.shape) != (other.buffer, two.offset, two.shape):
            return False
        axes = zip(one.shape, one.strides, two.strides, strict=True)
        return all(size == 1 or a == b for size, a, b in axes)


def in_pixels(shape: Dims, axis: int) -> Strided:
    """With the channels innermost. Wide pixels of an odd size are padded to whole cache lines."""
    pitch = channels = shape[axis]
    if not isinstance(channels, Size) and channels > _LINE and channels % 8:
        pitch = -(-channels // _LINE) * _LINE
    outer = (*shape[:axis], *shape[axis + 1 :])
    return Strided.dense((*outer, pitch)).narrow(-1, 0, channels).movedim(-1, axis)


def loops(output: Strided, *inputs: Strided) -> list[Dims]:
    """For each axis of csrc/core.h's Elementwise: its size, each input's stride, the output's."""
    strides = [each.expand(output.shape).strides for each in (*inputs, output)]
    axes = sorted(zip(output.shape, *strides, strict=True), key=lambda axis: -now(axis[-1]))
    return merged(axes) or [(1,) * (len(strides) + 1)]
