"""The float64 answer for a sample of heads and queries: all the scores would not fit in memory."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchplan.candidates.attention.problem import AttentionProblem
from torchplan.common import accuracy
from torchplan.nouns.operation import Judge, Operands

_QUERIES = 32  # of each head
_LEAST_HEADS, _KEYS = 3, 1024  # further heads are taken while their keys come to no more


def _some(size: int, count: int) -> list[int]:
    """Both ends, and one from each of the equal parts between them."""
    if size <= count:
        return list(range(size))
    chance, cuts = random.Random(0), [1 + (size - 2) * n // (count - 2) for n in range(count - 1)]
    return [0, *map(chance.randrange, cuts, cuts[1:]), size - 1]


def sampling_judge(problem: AttentionProblem, operands: Operands) -> Judge:
    query, key, value, mask, _, scale = operands
    rows, keys, device = query.shape[:-1], key.shape[-2], query.device
    count = max(_LEAST_HEADS, _KEYS // keys)
    heads = torch.tensor(_some(math.prod(rows[:-1]), count), device=device)
    queries = torch.tensor(_some(rows[-1], _QUERIES), device=device)

    def pick(tensor: Tensor, heads: Tensor, *rest: Tensor) -> Tensor:
        """`heads` counts along all but the last two axes."""
        tensor = tensor.detach()[None]
        index: list[Tensor] = []
        for size in reversed(tensor.shape[:-2]):
            heads, index = heads // size, [heads % size, *index]
        return tensor[(*index, *rest)]

    def sample(tensor: Tensor) -> Tensor:
        return pick(tensor, heads[:, None], queries)

    some_keys, some_values = (pick(it, heads // problem.repeats).double() for it in (key, value))
    scores = sample(query).double() @ some_keys.mT
    scores *= 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if problem.causal:
        scores.masked_fill_(torch.arange(keys, device=device) > queries[:, None], -math.inf)
    if mask is not None:
        bias = sample(mask.expand(*rows, keys))
        scores += bias.double().log() if bias.dtype == torch.bool else bias
    blind = (scores == -math.inf).all(-1, keepdim=True)
    expected = scores.softmax(-1).masked_fill_(blind, 0) @ some_values
    kind = ((*rows, problem.value_size), query.dtype, device)

    def error_of(result: Any) -> float:
        if not isinstance(result, Tensor) or (result.shape, result.dtype, result.device) != kind:
            return math.inf
        return accuracy.relative_error(sample(result), expected)

    return error_of


def judge_of_gradients(
    problem: AttentionProblem, operands: Operands, reference: Callable[..., Tensor]
) -> Judge:
    """On the first and the last head of keys, each with the queries that share it."""
    *tensors, mask, dropout, scale = operands
    query, heads = tensors[0], problem.key[-3]
    seed = accuracy.pattern_like(query.new_empty(()).expand(*query.shape[:-1], problem.value_size))

    def part(tensor: Tensor, last: bool) -> Tensor:
        for axis in range(-tensor.dim(), -2):
            size = tensor.shape[axis]
            count = max(size // heads, 1) if axis == -3 else 1
            tensor = tensor.narrow(axis, (size - count) * last, count)
        return tensor

    expected = []
    for last in (False, True):
        wide = [part(it.detach(), last).double().requires_grad_(it.requires_grad) for it in tensors]
        own = None if mask is None else part(mask, last)
        own = own.double() if own is not None and own.is_floating_point() else own
        with torch.enable_grad():
            output = reference(*wide, own, dropout, scale)
        leaves = [it for it in wide if it.requires_grad]
        gradients = torch.autograd.grad(output, leaves, part(seed, last).double())
        expected.append(([output.detach()], [*gradients]))
    kind = (seed.shape, seed.dtype)

    def error_of(actual: Any) -> float:
        if (actual[0][0].shape, actual[0][0].dtype) != kind:
            return math.inf
        return max(
            accuracy.joint_error([part(it, bool(last)) for it in got], wanted)
            for last, both in enumerate(expected)
            for got, wanted in zip(actual, both, strict=True)
        )

    return error_of
