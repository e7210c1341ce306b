"""Our own kernel, whose memory is linear in the length."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.attention.backends import SWITCHED_OFF, SWITCHES, by_math
from torchplan.candidates.attention.problem import AttentionProblem
from torchplan.common.shapes import Layout
from torchplan.native import attention, private
from torchplan.native.attention import readable
from torchplan.native.dropout import keep_mask
from torchplan.nouns.candidate import Candidate, Kernel


def _blank_result(problem: AttentionProblem, query: Tensor) -> Tensor:
    """That of stock's flash attention lies as the query does."""
    if problem.stock == "aten.flash" and (result := torch.empty_like(query)).stride(-1) == 1:
        return result
    return query.new_empty((*query.shape[:-1], problem.value_size))


def _attend(problem: AttentionProblem, operands: Any, keep: Any, grads: Any = ()) -> Tensor:
    """`grads` has the output's, and then room for the others."""
    query, key, value, mask, rate, scale = operands
    rows, features = query.shape[:-1], readable(query)
    if mask is not None:
        mask = readable(mask.expand(*rows, key.shape[-2]))
    output = readable(grads[0]) if grads else _blank_result(problem, features)
    tensors = (features, readable(key), readable(value), mask)
    attention.attend(*tensors, problem.causal, scale, output, keep, rate, grads[1:])
    return output


class _Attention(torch.autograd.Function):
    """It saves its operands and dropout's mask, and no weights."""

    @staticmethod
    def forward(ctx: Any, problem: AttentionProblem, *operands: Any) -> Tensor:
        query, key, value, mask, rate, _ = operands
        keep = keep_mask((*query.shape[:-1], key.shape[-2]), rate) if rate else None
        ctx.problem, ctx.numbers = problem, operands[4:]
        copies = mask is not None and mask.dtype is torch.bool  # as stock does, so it may change
        ctx.save_for_backward(query, key, value, mask.clone() if copies else mask, keep)
        return _attend(problem, operands, keep)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (*tensors, mask, keep), records = ctx.saved_tensors, torch.is_grad_enabled()
        if records or not private.is_ordinary(grad):
            with torch.enable_grad(), private.without_autocast():
                tensors = [it.view_as(it).requires_grad_() for it in tensors]
                output = by_math(ctx.problem, (*tensors, mask, *ctx.numbers), keep)
            found = torch.autograd.grad(output, tensors, grad, create_graph=records)
        else:
            found = tuple(readable(torch.empty_like(it)) for it in tensors)
            _attend(ctx.problem, (*tensors, mask, *ctx.numbers), keep, (grad, *found))
        return None, *found, None, None, None


class Simd(Candidate[AttentionProblem]):
    name = "simd.attention"
    ops = ("scaled_dot_product_attention",)
    directions = ("forward", "backward")
    native = True

    def refusals(self, problem: AttentionProblem) -> Iterator[str]:
        trains = problem.direction == "backward"
        yield from libraries.native_refusals(problem, widens=not trains)
        if problem.dropout and not trains:
            yield "cannot drop out without gradients"
        if problem.mask == "learnt" and trains:
            yield "cannot give the mask a gradient"
        if not SWITCHES["aten.flash"]():  # it is a kernel of that kind
            yield SWITCHED_OFF

    def scratch(self, problem: AttentionProblem) -> int:
        key = (*problem.key[:-2], problem.keys, problem.key[-1])
        trains = problem.direction == "backward"
        return attention.scratch_bytes(problem.input, key, problem.value_size, trains)

    def workspace(self, problem: AttentionProblem) -> int:
        drawn = 5 * math.prod(problem.scores) * problem.dropout  # as integers, and then as bytes
        return self.scratch(problem) + drawn + 4 * problem.elements() * (problem.itemsize == 2)

    def run(self, problem: AttentionProblem, *operands: Any) -> Tensor:
        if problem.direction == "backward":
            return _Attention.apply(problem, *operands)
        output = _attend(problem, operands, None)
        return output if problem.itemsize == 4 else output.to(operands[0].dtype)

    def prepare(self, problem: AttentionProblem, layout: Layout) -> Kernel:
        attends = len(problem.input) == 4 and problem.direction == "forward"
        return Kernel(functools.partial(self.run, problem), attends=attends)
