"""Dense layouts, and fast conversion between them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchplan.common.shapes import Layout, Shape
from torchplan.native import extension


def strides_of(shape: Shape, layout: Layout) -> Shape:
    """PyTorch's own strides. Those of size-1 axes count too: they steer later operations."""
    order = list(range(len(shape)))
    if layout == "channels_last":
        order.append(order.pop(1))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


_known_strides = functools.lru_cache(maxsize=256)(strides_of)  # not for symbolic sizes


def is_dense(tensor: Tensor, layout: Layout) -> bool:
    if layout == "contiguous":
        return tensor.is_contiguous()
    if tensor.dim() == 4:
        return tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor.movedim(1, -1).is_contiguous()


def relayout(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor with exactly the layout's strides: itself, its memory, or else a copy."""
    shape = tuple(tensor.shape)
    strides = (_known_strides if type(tensor) is Tensor else strides_of)(shape, layout)
    if tensor.stride() == strides:
        return tensor
    tracked = tensor.requires_grad and torch.is_grad_enabled()
    if is_dense(tensor, layout) and not tracked:
        return tensor.as_strided(shape, strides).detach()
    result = tensor.new_empty_strided(shape, strides)
    other: Layout = "channels_last" if layout == "contiguous" else "contiguous"
    ours = extension.kernels is not None and tensor.is_cpu and tensor.dtype is torch.float32
    if tracked or not ours or len(shape) < 3 or tensor.is_neg() or not is_dense(tensor, other):
        return result.copy_(tensor)
    sides = (shape[1], math.prod(shape[2:]))
    rows, columns = sides if layout == "channels_last" else reversed(sides)
    threads = torch.get_num_threads()
    extension.kernels.transpose(
        tensor.data_ptr(), result.data_ptr(), shape[0], rows, columns, threads
    )
    return result


def with_strides(tensor: Tensor, strides: Shape) -> Tensor:
    """The same for any dense strides."""
    tensor, shape = tensor.resolve_neg(), tuple(tensor.shape)
    if tensor.stride() == strides:
        return tensor
    if all(n == 1 or a == b for n, a, b in zip(shape, tensor.stride(), strides, strict=True)):
        return tensor.as_strided(shape, strides).detach()
    for layout in ("contiguous", "channels_last")[: 1 + (len(shape) > 2)]:
        if strides == strides_of(shape, layout):  # type: ignore[arg-type]
            return relayout(tensor, layout)  # type: ignore[arg-type]
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


def relayouter(shape: Shape, layout: Layout) -> Callable[[Tensor], Tensor]:
    """`relayout` for tensors of one shape, at less cost where there is nothing to do."""
    strides = strides_of(shape, layout)
    return lambda tensor: tensor if tensor.stride() == strides else relayout(tensor, layout)


def restrider(sample: Any) -> Callable[[Any], Any]:
    """What gives a tensor, or each of a tuple of them, the strides that `sample` has."""
    if isinstance(sample, tuple):
        parts = [restrider(part) for part in sample]
        return lambda result: tuple(fix(part) for fix, part in zip(parts, result, strict=True))
    shape, strides = tuple(sample.shape), sample.stride()
    for layout in ("contiguous", "channels_last")[: 1 + (len(shape) > 2)]:
        if strides == strides_of(shape, layout):  # type: ignore[arg-type]
            return relayouter(shape, layout)  # type: ignore[arg-type]
    return lambda t: t if t.stride() == strides else t.new_empty_strided(shape, strides).copy_(t)


def suggested_layout(tensor: Tensor) -> Layout:
    """The layout that PyTorch reads into a 4-D or 5-D tensor's strides, and gives its results."""
    if tensor.dim() not in (4, 5) or tensor.stride(1) == 0:
        return "contiguous"
    least = 0
    for axis in (1, *range(tensor.dim() - 1, 1, -1), 0):
        if tensor.stride(axis) < least or (axis == 0 and least == tensor.stride(1)):
            return "contiguous"
        least = tensor.stride(axis) * tensor.shape[axis]
    return "channels_last"


def blank(like: Tensor, shape: Shape, layout: Layout) -> Tensor:
    """An uninitialised tensor with exactly the layout's strides."""
    return like.new_empty_strided(shape, strides_of(shape, layout))


def layouts_differ(shape: Shape) -> bool:
    """Whether channels_last puts the elements in another order."""
    return len(shape) > 2 and shape[0] > 0 and shape[1] > 1 and math.prod(shape[2:]) > 1
