"""Our batch norm for training. It works in channels_last, where ATen's sums lose accuracy."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.batch_norm.problem import BatchNormProblem
from torchplan.common.shapes import Shape
from torchplan.native import extension, private
from torchplan.native.fused import MOMENTS, NativeFused, Parts
from torchplan.native.layout import relayout
from torchplan.nouns.candidate import Candidate, needs


def _dense(vector: Any) -> Any:
    return None if vector is None else vector.resolve_neg().contiguous()


@functools.lru_cache(256)
def _layers(shape: Shape, epsilon: float, isa: str) -> tuple[NativeFused, NativeFused]:
    """One takes the moments, and one normalizes by them."""
    both = Parts(statistics=MOMENTS), Parts(has_prologue=True, epsilon=epsilon)
    return NativeFused(both[0], 1, shape, shape), NativeFused(both[1], 1, shape, shape)


class _Normalize(torch.autograd.Function):
    """It saves what ATen's batch norm does, so that a checkpoint may take either in each pass."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
        running_mean, running_variance, momentum, ctx.epsilon = rest
        dense = relayout(image.resolve_neg(), "channels_last")
        measure, normalize = _layers(tuple(image.shape), ctx.epsilon, extension.kernels.isa)
        _, moments = measure.forward((dense, *[None] * 7))
        result, _ = normalize.forward(
            (dense, None, moments, _dense(weight), _dense(bias), *[None] * 3)
        )
        mean, variance = moments
        if running_mean is not None:  # as in stock, their versions stay as they are
            count = image.numel() // len(mean)
            running_mean.data.lerp_(mean, momentum)
            running_variance.data.lerp_(variance * (count / max(count - 1, 1)), momentum)
        scale = variance.add(ctx.epsilon).rsqrt_()
        ctx.save_for_backward(image, running_mean, running_variance, weight, mean, scale)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (image, _, _, weight, mean, scale), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled() or not private.is_ordinary(grad):
            arguments = (_dense(weight), None, None, mean, scale, True, ctx.epsilon, wanted)
            found = torch.ops.aten.native_batch_norm_backward(grad, image, *arguments)
            return *(it if on else None for it, on in zip(found, wanted, strict=True)), *[None] * 4
        dense, grad = (relayout(it.resolve_neg(), "channels_last") for it in (image, grad))
        measure, normalize = _layers(tuple(image.shape), 0.0, extension.kernels.isa)
        moments, nothing = torch.stack((mean, scale**-2)), [None] * 8
        given = (dense, None, moments, _dense(weight), *nothing[4:])
        needed = (wanted[0], False, wanted[0], *wanted[1:], False, False, False)
        total, _, more, *found = normalize.backward(given, nothing[:3], (grad, None), needed)
        if wanted[0]:
            needed = (True, *[False] * 7)
            measure.backward(nothing, (None, dense, moments), (total, more), needed, into=total)
            total = total if dense is image else relayout(total, "contiguous")
        return total, *found[:2], *[None] * 4


class Simd(Candidate[BatchNormProblem]):
    name = "simd"
    ops = ("batch_norm",)
    directions = ("forward", "backward")
    native = True

    def refusals(self, problem: BatchNormProblem) -> Iterator[str]:
        yield from libraries.native_refusals(problem)
        yield from needs("training", True, problem.training)

    def scratch(self, problem: BatchNormProblem) -> int:
        threads, layers = (
            torch.get_num_threads(),
            _layers(problem.input, 0.0, extension.kernels.isa),
        )
        return 4 * max(it.workspace_size(True, threads) for it in layers)

    def workspace(self, problem: BatchNormProblem) -> int:
        copies = 0 if problem.layout == "channels_last" else 2 + (problem.direction == "backward")
        return self.scratch(problem) + 4 * copies * math.prod(problem.input)

    def run(self, problem: BatchNormProblem, *operands: Any) -> Tensor:
        return _Normalize.apply(*operands)
