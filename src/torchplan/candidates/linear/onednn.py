"""oneDNN's inner product."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.linear.problem import LinearCandidate, LinearProblem, PackingCandidate
from torchplan.common.shapes import Layout
from torchplan.native import private
from torchplan.nouns.candidate import Kernel

_aten = torch.ops.aten


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1]).contiguous()


class Plain(LinearCandidate):
    name = "onednn.plain"
    directions = ("forward", "grad_input", "grad_weight")

    def refusals(self, problem: LinearProblem) -> Iterator[str]:
        yield from libraries.onednn_refusals(problem)
        if problem.direction != "forward" and problem.dtype != "float32":
            yield f"needs dtype float32 for gradients, got {problem.dtype}"

    def workspace(self, problem: LinearProblem) -> int:
        outputs, inputs = problem.weight
        return problem.itemsize * (problem.rows * (inputs + outputs) + inputs * outputs)

    def run(self, problem: LinearProblem, *operands: Any) -> Tensor:
        first, weight, third = operands
        first = _matrix(first).to_mkldnn()
        if problem.direction == "forward":
            bias = None if third is None else third.contiguous()
            result = _aten.mkldnn_linear(first, weight.contiguous(), bias)
        elif problem.direction == "grad_input":
            sizes = (problem.rows, problem.weight[1])
            result = _aten.mkldnn_linear_backward_input(sizes, first, weight.contiguous())
        else:
            rows, sizes_only = _matrix(third).to_mkldnn(), third.new_empty(problem.weight)
            result = _aten.mkldnn_linear_backward_weights(first, rows, sizes_only, False)[0]
        return result.to_dense().reshape(problem.result)


class Prepacked(PackingCandidate):
    name = "onednn.prepacked"

    def refusals(self, problem: LinearProblem) -> Iterator[str]:
        operators = (private.onednn_pack_linear, private.onednn_packed_linear)
        return libraries.onednn_refusals(problem, *operators)

    def prepare(self, problem: LinearProblem, layout: Layout) -> Kernel:
        def pack(weight: Tensor) -> Tensor:
            return private.onednn_pack_linear(weight.detach().contiguous(), problem.rows)

        def run(rows: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
            bias = None if bias is None else bias.contiguous()
            result = private.onednn_packed_linear(_matrix(rows), packed, bias, "none", [], "")
            return result.view(problem.output)

        return Kernel(run, pack, f"{self.name}/{problem.dtype}")


CANDIDATES = [Plain(), Prepacked()]
