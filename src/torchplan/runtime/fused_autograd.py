"""The autograd node of a fused layer. For a gradient that is itself recorded, torch's calls run."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from torchplan.native import fused, pointwise, private
from torchplan.native.fused import BIAS, GATE, INPUT, RESIDUAL, SHIFT, WEIGHT, NativeFused, Parts
from torchplan.native.layout import with_strides
from torchplan.runtime import fallback
from torchplan.runtime.autograd import unusual


class Bound:
    """A fused layer for one signature. `tracked` says which of its tensors have gradients."""

    def __init__(self, native: NativeFused, tracked: Any, drops: bool, momentum: float) -> None:
        self.native, self.momentum, parts = native, momentum, native.parts
        self.forward, self.backward = native.forward, native.backward
        # For a convolution: the call as torch makes it, and what packs a frozen weight.
        self.convolve: Any = None
        self.packers: Any = None
        alone = not (parts.kernel or parts.has_gate or drops or parts.adds_last)
        learns = any(tracked[RESIDUAL + 1 : GATE + 1])
        is_relu = (parts.activation, parts.low, parts.high) == pointwise.ACTIVATIONS["relu"][1:]
        self.by_output = alone and is_relu and not learns  # as in stock
        repeats = tracked[WEIGHT] or parts.kernel >= fused.LAYER_NORM
        reads = (repeats or learns or parts.activates()) and not self.by_output
        self.saves = [True] * BIAS + [False]
        self.saves[INPUT], self.saves[SHIFT] = reads, reads
        adds_first = reads and not parts.adds_last and (parts.activates() or tracked[GATE])
        self.saves[RESIDUAL] = repeats or adds_first
        self.saves_output = self.by_output or parts.statistics == fused.MOMENTS

    def packed(self, given: Any, direction: int) -> Any:
        if not (self.packers and self.packers[direction]):
            return given
        return (*given[:WEIGHT], self.packers[direction](given[WEIGHT]), given[BIAS])


class FusedNode(Function):
    @staticmethod
    def forward(ctx: Any, bound: Bound, *operands: Any) -> Any:
        given, keep = operands[:8], operands[8]
        output, statistics = bound.forward(
            bound.packed(given, 0), keep, operands[9:], bound.momentum
        )
        ctx.bound, ctx.weight_edge = bound, sum(it is not None for it in given[:WEIGHT])
        ctx.set_materialize_grads(False)
        kept = (it if saves else None for it, saves in zip(given, bound.saves, strict=True))
        ctx.save_for_backward(*kept, keep, *((output, statistics) if bound.saves_output else ()))
        return output, statistics

    @staticmethod
    def backward(ctx: Any, grad: Any, grad_statistics: Any) -> Any:
        bound, wanted = ctx.bound, [*ctx.needs_input_grad[1:9]]
        native, tensors = bound.native, ctx.saved_tensors
        if grad is None and grad_statistics is None:
            return (None,) * 12
        if not (native.parts.has_prologue or native.parts.kernel or grad_statistics is not None):
            return None, grad, *[None] * 10
        # `needs_input_grad` stays true for what `torch.autograd.grad` skips.
        if wanted[WEIGHT] and bound.convolve:
            wanted[WEIGHT] = private.will_execute(ctx.next_functions[ctx.weight_edge][0])
        if grad is None:
            grad = grad_statistics.new_zeros(native.target)
        given, saved = tensors[:8], cast(Any, (*tensors[8:], None, None)[:3])
        reason = fallback.reason() or unusual((grad, grad_statistics))
        if reason or torch.is_grad_enabled():
            with private.without_autocast():
                found = _by_torch(bound, given, saved, (grad, grad_statistics), wanted, reason)
            return None, *found, None, None, None
        passes = wanted[RESIDUAL] and native.parts.adds_last and not native.parts.kernel
        passes = passes and grad_statistics is None
        wanted[RESIDUAL] &= not passes
        if not any(wanted):
            return None, None, grad if passes else None, *[None] * 9
        if bound.saves_output:  # a held tensor may have been materialized since
            saved = (saved[0], with_strides(saved[1], native.target_strides), saved[2])
        dense = grad_statistics if grad_statistics is None else grad_statistics.contiguous()
        grads = (grad.resolve_neg(), dense)
        given = bound.packed(given, 1) if any(wanted[:WEIGHT]) else given
        found = bound.backward(given, saved, grads, wanted, bound.by_output)
        if passes:
            found[RESIDUAL] = grad
        return None, *found, None, None, None


def _by_torch(
    bound: Bound, given: Any, saved: Any, grads: Any, wanted: list[bool], to_stock: str
) -> list[Any]:
    native, (keep, output, statistics), (grad, more) = bound.native, saved, grads
    parts, axis = native.parts, native.axis

    def along(vectors: Tensor) -> Tensor:
        """[channel] or [image][channel], to broadcast."""
        shape = [1] * len(native.source)
        shape[0], shape[axis] = -1, vectors.shape[-1]
        return vectors.reshape(shape)

    if more is not None:
        share = native.target[axis] / math.prod(native.target)
        if parts.statistics == fused.MEANS:
            grad = grad + along(more) * (share * native.target[0])
        else:
            grad = (
                grad
                + (along(more[0]) + 2 * along(more[1]) * (output - along(statistics[0]))) * share
            )
    if bound.by_output:
        grad = grad.masked_fill((output <= parts.low) | (output >= parts.high), 0)
        parts = parts._replace(low=-math.inf, high=math.inf)
    records = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep one tensor's gradient from passing through another that was made of it. What
        # was not saved has no part in any gradient.
        given = [
            it.view_as(it)
            if it is not None
            else torch.zeros(layout[0], dtype=torch.float32, device="cpu", requires_grad=needed)
            if needed or at == INPUT
            else None
            for at, (it, needed, layout) in enumerate(
                zip(given, wanted, native.layouts, strict=True)
            )
        ]
        result = _kernel(bound, _prologue(parts, along, given, keep), given, to_stock)
        sources = [it for it, needed in zip(given, wanted, strict=True) if needed]
        found = iter(
            torch.autograd.grad(result, sources, grad, create_graph=records) if sources else ()
        )
    return [next(found) if needed else None for needed in wanted]


def _prologue(parts: Parts, along: Callable[[Tensor], Tensor], given: Any, keep: Any) -> Tensor:
    x, residual, moments, scale, shift, gate = given[:WEIGHT]
    if moments is not None:
        x = (x - along(moments[0])) * along((moments[1] + parts.epsilon).rsqrt())
    x = x if scale is None else x * along(scale)
    x = x if shift is None else x + along(shift)
    x = x if residual is None or parts.adds_last else x + residual
    x = pointwise.IN_TORCH[parts.activation](x, parts.low, parts.high) if parts.activates() else x
    x = x if gate is None else x * along(gate)
    x = x if keep is None else x * (keep.float() * parts.dropout_scale)
    return x + residual if residual is not None and parts.adds_last else x


def _kernel(bound: Bound, x: Tensor, given: Any, to_stock: str) -> Tensor:
    parts, (weight, bias) = bound.native.parts, given[WEIGHT:]
    if parts.kernel == fused.LAYER_NORM:
        return F.layer_norm(x, x.shape[-1:], weight, bias, parts.kernel_epsilon)
    if parts.kernel == fused.RMS_NORM:
        return F.rms_norm(x, x.shape[-1:], weight, parts.kernel_epsilon)
    return bound.convolve(x, weight, bias, to_stock) if parts.kernel else x
