"""Every direction of every convolution, from a library's two forward operators.

PyTorch has no way to name the library for a backward pass: `convolution_backward` follows the
global flags. But an input gradient is the opposite kind of convolution, and a weight gradient is a
convolution in which batch and channels, and stride and dilation, have changed places.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchplan.candidates.conv.problem import PLAIN, TRANSPOSED, ConvCandidate, ConvProblem
from torchplan.common.shapes import Layout, Shape
from torchplan.nouns.candidate import Kernel
from torchplan.nouns.problem import Direction


class Steps(NamedTuple):
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int


def on_one_row(kernel: Kernel) -> Kernel:
    """A kernel for `problem.in_2d()`, made to take the 1-D problem's operands."""
    pack = kernel.pack

    def lift(tensor: Any) -> Any:
        return tensor.unsqueeze(2) if tensor is not None and tensor.dim() == 3 else tensor

    def lifting(run: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *operands: run(*map(lift, operands)).squeeze(2)

    return Kernel(
        lifting(kernel.run),
        pack and (lambda weight: pack(lift(weight))),
        kernel.packing,
        fused=kernel.fused,
        gradient=kernel.gradient,
        unpacked=kernel.unpacked and lifting(kernel.unpacked),
    )


def group_by_group(
    function: Callable[..., Tensor], image: Tensor, weight: Tensor, bias: Any, groups: int
) -> Tensor:
    if groups == 1:
        return function(image, weight, bias)
    biases = [None] * groups if bias is None else bias.chunk(groups)
    parts = zip(image.chunk(groups, 1), weight.chunk(groups), biases, strict=True)
    return torch.cat([function(*part) for part in parts], 1)


def _cropped(tensor: Tensor, shape: Shape) -> Tensor:
    return tensor if tensor.shape == shape else tensor[tuple(map(slice, shape))]


class Library(ConvCandidate):
    """Subclasses see only 2-D and 3-D problems."""

    ops: tuple[str, ...] = PLAIN + TRANSPOSED
    directions: tuple[Direction, ...] = ("forward", "grad_input", "grad_weight")

    def gather(self, image: Tensor, weight: Tensor, bias: Any, steps: Steps) -> Tensor:
        """A plain convolution."""
        raise NotImplementedError

    def scatter(
        self, image: Tensor, weight: Tensor, bias: Any, steps: Steps, extra: Shape
    ) -> Tensor:
        """A transposed convolution, with `extra` as its output padding."""
        raise NotImplementedError

    def prepare(self, problem: ConvProblem, layout: Layout) -> Kernel:
        kernel = super().prepare(problem.in_2d(), layout)
        return on_one_row(kernel) if problem.rank == 1 else kernel

    def run(self, problem: ConvProblem, *operands: Any) -> Tensor:
        first, weight, third = operands
        steps = Steps(problem.stride, problem.padding, problem.dilation, problem.groups)
        if problem.direction == "forward":
            if problem.transposed:
                return self.scatter(first, weight, third, steps, problem.output_padding)
            return self.gather(first, weight, third, steps)
        if problem.direction == "grad_weight":
            small, large = (third, first) if problem.transposed else (first, third)
            return _cropped(self._correlate(small, large, steps), problem.weight)
        if problem.transposed:
            return _cropped(self.gather(first, weight, None, steps), problem.input)
        sizes = zip(problem.input[2:], problem.filter, *steps[:3], strict=True)
        unreached = tuple(
            (n + 2 * pad - gap * (k - 1) - 1) % step for n, k, step, pad, gap in sizes
        )
        return self.scatter(first, weight, None, steps, unreached)

    def _correlate(self, small: Tensor, large: Tensor, steps: Steps) -> Tensor:
        """The filter that slid over `large` to give `small` gets this gradient."""
        images = large.unflatten(1, (steps.groups, -1)).transpose(0, 2).flatten(1, 2)
        swapped = steps._replace(stride=steps.dilation, dilation=steps.stride)
        return self.gather(images, small.transpose(0, 1), None, swapped).transpose(0, 1)
