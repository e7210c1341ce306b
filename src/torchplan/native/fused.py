"""The fused layers of csrc/training.h, on CPU float32 tensors with their channels innermost."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, get_num_threads

from torchplan.common.shapes import Shape
from torchplan.native import extension
from torchplan.native.conv import NativeConv
from torchplan.native.gradient import NativeGradient
from torchplan.native.layout import layouts_differ, strides_of
from torchplan.native.memory import in_huge_pages, scratch
from torchplan.native.pointwise import IDENTITY

NO_KERNEL, CONV, TRANSPOSED_CONV, LAYER_NORM, RMS_NORM = range(5)
NO_STATISTICS, MOMENTS, MEANS = range(3)

# FusedTensors has these, in this order. Any but the first may be None.
INPUT, RESIDUAL, NORM_MOMENTS, SCALE, SHIFT, GATE, WEIGHT, BIAS = range(8)
Tensors = Sequence[Any]

_LARGE = 3 << 20  # bytes. After a backward pass, glibc gives much of its heap back to the system


class Parts(NamedTuple):
    """What FusedLayer has besides sizes and kernels."""

    has_prologue: bool = False
    has_gate: bool = False
    adds_last: bool = False
    activation: int = IDENTITY.kind
    low: float = IDENTITY.low
    high: float = IDENTITY.high
    epsilon: float = 0.0
    dropout_scale: float = 1.0
    kernel: int = NO_KERNEL
    kernel_epsilon: float = 0.0
    statistics: int = NO_STATISTICS

    def activates(self) -> bool:
        return (self.activation, self.low, self.high) != IDENTITY[1:]


def _addresses(tensors: Tensors) -> list[int]:
    return [0 if it is None else it.data_ptr() for it in tensors]


def _strides(shape: Shape, axis: int) -> Shape:
    return strides_of(
        shape, "channels_last" if axis == 1 and layouts_differ(shape) else "contiguous"
    )


def pixel_stride(tensor: Tensor, axis: int) -> int:
    """Or 0 if its pixels are not evenly spaced, or not dense."""
    shape, strides = tensor.shape, tensor.stride()
    dense, channels = _strides(shape, axis), shape[axis]
    others = [at for at, size in enumerate(shape) if at != axis and size > 1]
    pitch = strides[others[-1]] if others else channels
    even = all(strides[at] * channels == dense[at] * pitch for at in others)
    return pitch if even and (strides[axis] == 1 or channels == 1) else 0


class NativeFused:
    """The channels are along `axis`, which is 1 or the last. The caller checks the operands."""

    def __init__(
        self, parts: Parts, axis: int, source: Shape, target: Shape, strides: Shape = (0, 0)
    ) -> None:
        """`strides` are between the pixels of the input and of the residual, unless dense."""
        if strides[0] not in (0, source[axis]):
            parts = parts._replace(has_prologue=True)  # which makes it dense
        self.parts, self.axis, self.source, self.target = parts, axis, source, target
        images = source[0] if axis else 1
        sides = [(math.prod(it) // it[axis] // images, it[axis]) for it in (source, target)]
        self._core = extension.core.FusedLayer(extension.kernels, images, *sides, parts, strides)
        self.target_strides, self._workspaces = _strides(target, axis), dict[Any, int]()
        self._statistics = (2 if parts.statistics == MOMENTS else images, target[axis])
        ins, outs = ((it[axis],) for it in (source, target))
        dense = [(2, *ins), ins, ins, (images, *ins), outs, outs]
        # The sizes and strides of each of the tensors' gradients.
        self.layouts = [(source, _strides(source, axis))] * 2
        self.layouts += [(it, strides_of(it, "contiguous")) for it in dense]

    def convolve_with(
        self,
        convs: tuple[NativeConv, NativeConv | None],
        gradient: NativeGradient | None,
        weight: Tensor,
        packs: bool,
    ) -> None:
        """`convs` give the output and the input's gradient. Later weights must lie as this one."""
        filters = weight.detach()[(slice(None), slice(None), *[None] * (4 - weight.dim()))]
        found = [(it or convs[0]).filters_in(filters) for it in convs]
        offsets = [(address - weight.data_ptr(), strides) for address, strides in found]
        last = bool(gradient and gradient.writes_nhwc and weight.dim() == 4)
        cores = (it and it.core for it in (*convs, gradient))
        self._core.convolve_with(*cores, offsets, packs, last)
        shape = tuple(weight.shape)
        self.layouts[WEIGHT] = shape, strides_of(shape, "channels_last" if last else "contiguous")

    def workspace_size(self, backward: bool, threads: int) -> int:
        if (backward, threads) not in self._workspaces:
            self._workspaces[backward, threads] = self._core.workspace_size(backward, threads)
        return self._workspaces[backward, threads]

    def forward(
        self, given: Tensors, keep: Any = None, running: Any = (None, None), momentum: float = 0.0
    ) -> tuple[Tensor, Any]:
        """The output and its statistics. It updates the `running` mean and variance."""
        first, parts, threads = given[INPUT], self.parts, get_num_threads()
        if parts.has_prologue or parts.kernel:
            output = in_huge_pages(
                first.new_empty_strided(self.target, self.target_strides), _LARGE
            )
        else:
            output = first.detach()
        statistics = first.new_empty(self._statistics) if parts.statistics else None
        more = _addresses((keep, output, statistics, *running))
        workspace = scratch(self.workspace_size(False, threads))
        self._core.forward(_addresses(given), more, momentum, workspace, threads)
        return output, statistics

    def backward(
        self,
        given: Tensors,
        saved: Tensors,
        grads: tuple[Tensor, Any],
        wanted: Sequence[bool],
        by_output: bool = False,
        into: Tensor | None = None,
    ) -> list[Any]:
        """`saved` is dropout's mask and both results, and `grads` has the results' gradients.

        The first of those may be a slice of channels. `into` takes the input's gradient.
        """
        grad, threads = grads[0], get_num_threads()
        stride = (
            self.target[self.axis]
            if grad.stride() == self.target_strides
            else pixel_stride(grad, self.axis)
        )
        if not stride:
            grad = grad.new_empty_strided(self.target, self.target_strides).copy_(grad)
            stride = self.target[self.axis]
        found = [
            grad.new_empty_strided(*layout) if needed else None
            for needed, layout in zip(wanted[1:], self.layouts[1:], strict=True)
        ]
        if into is None and (any(wanted[:WEIGHT]) or self.parts.kernel >= LAYER_NORM):
            into = in_huge_pages(grad.new_empty_strided(*self.layouts[INPUT]), _LARGE)
        more = _addresses((*saved, grad, grads[1]))
        workspace = scratch(self.workspace_size(True, threads))
        targets = _addresses((into, *found))
        self._core.backward(_addresses(given), more, stride, targets, by_output, workspace, threads)
        return [into if wanted[INPUT] else None, *found]
