"""3-D convolution on 2-D kernels. In channels_last, a volume's slices are a batch of images, and
each slice of the filter adds to a run of the result's."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchplan.candidates.conv.problem import ConvProblem
from torchplan.candidates.conv.windows import overlap
from torchplan.native.layout import blank, relayout
from torchplan.native.pointwise import new_step
from torchplan.nouns.candidate import Kernel

Binder = Callable[[int], Any]  # gives the 2-D kernel for a number of slices


def _pairs(problem: ConvProblem) -> Iterator[tuple[int, slice, slice]]:
    """For each tap that meets any: the slices of the small volume, and those of the large one."""
    for tap in range(problem.filter[0]):
        start = problem.padding[0] - tap * problem.dilation[0]
        small, large = overlap(start, problem.large[2], problem.small[2], problem.stride[0])
        if small.stop > small.start:
            yield tap, small, large


def most_at_once(problem: ConvProblem) -> int:
    if problem.direction == "grad_weight":
        return problem.small[0] * problem.small[2]
    return problem.small[2] if problem.stride[0] == 1 else 1


def kernel(problem: ConvProblem, bind: Binder) -> Kernel:
    bind = functools.cache(bind)
    if problem.direction == "grad_weight":
        return Kernel(functools.partial(_gradient, problem, bind))

    def pack(weight: Tensor) -> Tensor:
        return torch.stack([bind(1).pack(each) for each in weight.unbind(2)])

    runs: list[Any] = []  # the tap, the kernel, and the first slices of its source and its target
    for tap, small, large in _pairs(problem):
        count = small.stop - small.start if problem.stride[0] == 1 else 1
        for at in range(0, small.stop - small.start, count):
            firsts = (large.start + at * large.step, small.start + at)
            runs.append((tap, bind(count), *firsts[:: -1 if problem.scatters else 1]))

    def run(first: Tensor, packed: Tensor, third: Any) -> Tensor:
        source = relayout(first.resolve_neg(), "channels_last")
        result = blank(first, problem.result, "channels_last")
        biased = problem.direction == "forward" and third is not None
        result.copy_(third.view(-1, 1, 1, 1)) if biased else result.zero_()
        step = new_step(result.shape[1])
        for volume, total in zip(source, result, strict=True):
            for tap, conv, begin, end in runs:
                parts, target = [(volume[:, begin].data_ptr(), conv.in_channels)], total[:, end]
                conv.launch(parts, None, packed[tap], step, target.data_ptr(), target)
        return result

    return Kernel(run, pack, f"{bind(1).packing}/3d")


def _gradient(problem: ConvProblem, bind: Binder, grad: Tensor, _: Any, image: Tensor) -> Tensor:
    def as_images(volumes: Tensor) -> Tensor:
        return volumes.movedim(1, -1).flatten(0, 1).movedim(-1, 1)

    volumes = (relayout(each, "channels_last") for each in (grad, image))
    large, small = volumes if problem.transposed else reversed([*volumes])
    result = grad.new_zeros(problem.weight)
    for tap, of_small, of_large in _pairs(problem):
        images = as_images(large[:, :, of_large])
        result[:, :, tap] = bind(len(images)).run(images, as_images(small[:, :, of_small]))
    return result
