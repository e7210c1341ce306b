"""A problem with the calls that follow it, set up for timing and checking on made-up numbers."""

import functools
import math

import torch
from torch import Tensor

from torchplan.common import accuracy
from torchplan.common.shapes import Shape
from torchplan.native import pointwise
from torchplan.native.conv import NativeConv
from torchplan.native.layout import relayout
from torchplan.native.pointwise import ACTIVATIONS, AFFINES
from torchplan.nouns.operation import Judge, Operands

_SAMPLED = 1 << 15  # elements of the result, in whole pixels


class Epilogue:
    """Tensors are dense, with the channels, which are along `axis`, innermost.

    It works in float32, as programs do, whatever the problem's type.
    """

    def __init__(self, names: tuple[str, ...], shape: Shape, axis: int) -> None:
        self._names = sorted(names, key=lambda name: name in ACTIVATIONS)  # which costs the same
        self._axis, self._channels = axis, shape[axis]
        vector = torch.empty(self._channels, dtype=torch.float32, device="cpu")
        self._norm = [accuracy.noise_like(vector, seed).abs() + 0.5 for seed in range(4)]
        self._pixels = math.prod(shape) // self._channels
        rows = vector.expand(self._pixels, -1)
        self._residual = accuracy.pattern_like(rows) if "add" in names else None
        self._address = 0 if self._residual is None else self._residual.data_ptr()

    @functools.cached_property
    def _result(self) -> Tensor:
        return self._norm[0].new_empty(self._pixels, self._channels)

    def _step(self, bias: Tensor | None) -> pointwise.Step:
        step = pointwise.new_step(self._channels, bias)
        for name in self._names:
            if name in AFFINES:
                step = step.normalized(*(vector.data_ptr() for vector in self._norm), 0.0)
            elif name != "add":
                step = step.activated(*ACTIVATIONS[name][1:])
        return step

    def inside(self, conv: NativeConv, packed: Tensor, operands: Operands) -> Tensor:
        first = relayout(operands[0].float(), "channels_last" if self._axis == 1 else "contiguous")
        bias = None if operands[2] is None else operands[2].float()
        parts, step = [(first.data_ptr(), conv.in_channels)], self._step(bias)
        return conv.launch(parts, None, packed, step, self._address, self._result)

    def as_a_pass(self, result: Tensor) -> Tensor:
        result = result.float()
        parts, step = [(result.data_ptr(), self._channels)], self._step(None)
        return pointwise.gather(parts, step, self._address, self._result, self._pixels)

    def judge(self, unfused: Tensor) -> Judge:
        """Against stock PyTorch's own calls on some pixels of the unfused result."""
        count = min(self._pixels, max(_SAMPLED // self._channels, 16))
        last = self._pixels - 1
        picks = torch.linspace(0, last, count, dtype=torch.float64, device="cpu").round().long()
        rows = unfused.movedim(self._axis, -1).reshape(-1, self._channels)
        expected, scale = rows[picks].float(), 0.0
        for name in self._names:
            if name in AFFINES:
                weight, bias, mean, variance = self._norm
                expected = (expected - mean) * (weight / variance.sqrt()) + bias
            elif self._residual is not None and name == "add":
                expected = expected + self._residual[picks]
            else:
                scale = float(expected.abs().max())  # which a clamp would hide
                _, kind, low, high = ACTIVATIONS[name]
                expected = pointwise.IN_TORCH[kind](expected, low, high)
        floor = scale if math.isfinite(scale) else 0.0
        return lambda fused: accuracy.relative_error(fused[picks], expected, floor)
