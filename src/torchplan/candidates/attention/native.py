"""Our own kernel, whose memory is linear in the length."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchplan.candidate import Candidate, Kernel
from torchplan.candidates import libraries
from torchplan.candidates.attention.backends import SWITCHED_OFF, SWITCHES
from torchplan.candidates.attention.problem import AttentionProblem
from torchplan.native import attention
from torchplan.native.attention import readable
from torchplan.problem import Layout


class Simd(Candidate[AttentionProblem]):
    name = "simd.attention"
    ops = ("scaled_dot_product_attention",)
    native = True

    def refusals(self, problem: AttentionProblem) -> Iterator[str]:
        yield from libraries.native_refusals(problem, widens=True)
        if problem.dropout:
            yield "cannot drop out"
        if not SWITCHES["aten.flash"]():  # it is a kernel of that kind
            yield SWITCHED_OFF

    def scratch(self, problem: AttentionProblem) -> int:
        key = (*problem.key[:-2], problem.keys, problem.key[-1])
        return attention.scratch_bytes(problem.input, key, problem.value_size)

    def workspace(self, problem: AttentionProblem) -> int:
        return self.scratch(problem) + 4 * problem.elements() * (problem.itemsize == 2)

    def run(self, problem: AttentionProblem, *operands: Any) -> Tensor:
        query, key, value, mask, _, scale = operands
        rows, features = query.shape[:-1], readable(query)
        if mask is not None:
            mask = readable(mask.expand(*rows, key.shape[-2]))
        if problem.stock == "aten.flash":  # whose result lies as the query does
            output = torch.empty_like(features)
        if problem.stock != "aten.flash" or output.stride(-1) != 1:
            output = features.new_empty((*rows, problem.value_size))
        tensors = (features, readable(key), readable(value), mask)
        attention.attend(*tensors, problem.causal, scale, output)
        return output if problem.itemsize == 4 else output.to(query.dtype)

    def prepare(self, problem: AttentionProblem, layout: Layout) -> Kernel:
        return Kernel(functools.partial(self.run, problem), attends=len(problem.input) == 4)
