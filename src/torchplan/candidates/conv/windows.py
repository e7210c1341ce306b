"""Windows on a tensor that may reach past its borders, where there are zeros."""

import itertools
from collections.abc import Iterator, Sequence

from torch import Tensor

from torchplan.common.shapes import Shape

Index = tuple[slice, ...]


def overlap(start: int, length: int, size: int, stride: int = 1) -> tuple[slice, slice]:
    """Which of `size` elements, set `stride` apart, lie in a window, and where in it."""
    first = max(-(-start // stride), 0)
    end = min(-(-(start + length) // stride), size)
    if end <= first:
        return slice(0, 0), slice(0, 0, 1)
    return slice(first, end), slice(first * stride - start, (end - 1) * stride - start + 1, stride)


def overlaps(
    starts: Sequence[int], lengths: Sequence[int], sizes: Sequence[int], strides: Shape = ()
) -> tuple[Index, Index]:
    """`overlap` along every spatial axis, as indices that leave the first two axes whole."""
    axes = map(overlap, starts, lengths, sizes, strides or itertools.repeat(1))
    whole = (slice(None), slice(None))
    of_tensor, of_window = zip(whole, whole, *axes, strict=True)
    return of_tensor, of_window


def window(
    tensor: Tensor, starts: Sequence[int], lengths: Sequence[int], strides: Shape = ()
) -> Tensor:
    """A view if it can be. With `strides`, the tensor has zeros between its elements."""
    of_tensor, of_window = overlaps(starts, lengths, tensor.shape[2:], strides)
    inside = tensor[of_tensor]
    if inside.shape[2:] == tuple(lengths):
        return inside
    padded = tensor.new_zeros(*tensor.shape[:2], *lengths)
    padded[of_window] = inside
    return padded


def pieces(sizes: Sequence[int], most: Sequence[int]) -> Iterator[tuple[Shape, Shape]]:
    """The starts and the lengths of boxes that cover `sizes`."""
    for starts in itertools.product(*map(range, itertools.repeat(0), sizes, most)):
        yield (
            starts,
            tuple(min(n, size - at) for n, size, at in zip(most, sizes, starts, strict=True)),
        )
