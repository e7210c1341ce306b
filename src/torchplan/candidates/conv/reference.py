"""A convolution's true values at sampled points, in float64.

Sampling keeps the check affordable at full size, which matters: kernels exist that are right on a
small input and wrong on a large one. No convolution operator takes part.
"""

import itertools
import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchplan.candidates.conv.problem import ConvProblem
from torchplan.common.accuracy import relative_error
from torchplan.common.shapes import Shape
from torchplan.nouns.operation import Judge, Operands

_POINTS = 48
_ELEMENTS = 1 << 18  # the most float64 values to hold at once, where there is a choice


def judge(problem: ConvProblem, operands: Operands) -> Judge:
    first, weight, third = (None if each is None else each.detach() for each in operands)
    assert first is not None and weight is not None
    if problem.direction == "grad_weight":
        assert third is not None
        small, large = (third, first) if problem.transposed else (first, third)
        pick, expected = _filter_samples(problem, small, large)
    else:
        pick, expected = _image_samples(problem, first, weight)
        if problem.direction == "forward" and third is not None:
            expected += third
    shape, dtype = problem.result, first.dtype

    def error_of(result: Tensor) -> float:
        if (result.shape, result.dtype, result.device) != (shape, dtype, expected.device):
            return math.inf
        if result.is_cuda and result.amax().isnan():  # what an engine has left unwritten
            return math.inf
        return relative_error(pick(result), expected)

    return error_of


def _sample(sizes: Shape) -> list[Shape]:
    """Indices: the corners, some on the borders, and the rest anywhere."""
    if math.prod(sizes) <= _POINTS:
        return list(itertools.product(*map(range, sizes)))
    chance = random.Random(0)
    points = set(itertools.islice(itertools.product(*((0, n - 1) for n in sizes)), _POINTS // 3))
    while len(points) < _POINTS:
        point = [chance.randrange(size) for size in sizes]
        if chance.random() < 0.3:
            axis = chance.randrange(len(sizes))
            point[axis] = chance.choice((0, sizes[axis] - 1))
        points.add(tuple(point))
    return sorted(points)


def _image_samples(
    problem: ConvProblem, source: Tensor, weight: Tensor
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Every channel at some pixels, for the forward pass or the input gradient."""
    scatters = problem.scatters
    images, _, *sizes = problem.result
    points = torch.tensor(_sample((images, *sizes)), device=source.device)
    # [group][result channel][source channel][tap]
    filters = weight.unflatten(0, (problem.groups, -1)).flatten(3)
    filters = filters.transpose(1, 2) if scatters else filters
    # With a stride, few taps reach any one point of a scattered result.
    channels, taps = source.shape[1], filters.shape[3]
    reaching = max(taps // math.prod(problem.stride), 1) if scatters else taps
    count = max(_ELEMENTS // (channels * taps), math.isqrt(_ELEMENTS // (channels * reaching)), 1)
    rows = []
    for some in points.split(count if scatters else max(_ELEMENTS // (channels * taps), 1)):
        patches, used = _patches(problem, source, some, scatters)
        patches = patches.unflatten(1, (problem.groups, -1)).flatten(2)
        whole = filters.split(max(1, _ELEMENTS // max(patches[0].numel(), 1)), dim=1)
        parts = (part if len(used) == taps else part[..., used] for part in whole)
        sums = [torch.einsum("pgd,gkd->pgk", patches, part.double().flatten(2)) for part in parts]
        rows.append(torch.cat(sums, dim=2).flatten(1))
    return lambda result: result.movedim(1, -1)[tuple(points.T)], torch.cat(rows)


def _patches(
    problem: ConvProblem, source: Tensor, points: Tensor, scatters: bool
) -> tuple[Tensor, Tensor]:
    """The values that each point sums, as [point][source channel][tap], and the taps' numbers."""
    ranges = [torch.arange(size, device=source.device) for size in problem.filter]
    taps = torch.cartesian_prod(*ranges).view(-1, problem.rank)
    inside = torch.ones(len(points), len(taps), dtype=torch.bool, device=source.device)
    where = [points[:, :1]]
    for axis, size in enumerate(source.shape[2:]):
        offset = taps[:, axis] * problem.dilation[axis] - problem.padding[axis]
        position, stride = points[:, axis + 1, None], problem.stride[axis]
        if scatters:
            inside &= (position - offset) % stride == 0
            position = (position - offset) // stride
        else:
            position = position * stride + offset
        inside &= (position >= 0) & (position < size)
        where.append(position.clamp(0, size - 1))
    used = inside.any(0).nonzero()[:, 0]
    values = source.movedim(1, -1)[(where[0], *(each[:, used] for each in where[1:]))].double()
    return values.masked_fill_(~inside[:, used, None], 0).transpose(1, 2).contiguous(), used


def _filter_samples(
    problem: ConvProblem, small: Tensor, large: Tensor
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Some elements of the weight gradient. The filter slides over `large` to give `small`."""
    points = _sample(problem.weight)
    sums = []
    for outer, inner, *tap in points:
        channel = outer // (problem.weight[0] // problem.groups) * problem.weight[1] + inner
        mine: list[Any] = [slice(None), outer]
        theirs: list[Any] = [slice(None), channel]
        for axis, stride in enumerate(problem.stride):
            offset = tap[axis] * problem.dilation[axis] - problem.padding[axis]
            first = max(0, -(offset // stride))
            end = min(small.shape[axis + 2], (large.shape[axis + 2] - 1 - offset) // stride + 1)
            count, start = max(0, end - first), first * stride + offset
            mine.append(slice(first, first + count))
            theirs.append(slice(start, start + count * stride, stride))
        products = small[tuple(mine)].double() * large[tuple(theirs)]
        sums.append(products.sum())
    index = tuple(torch.tensor(points, device=small.device).T)
    return lambda result: result[index], torch.stack(sums)
