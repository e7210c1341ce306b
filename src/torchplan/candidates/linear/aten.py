"""The BLAS library that PyTorch is built with."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.linear.problem import LinearCandidate, LinearProblem, PackingCandidate
from torchplan.common.shapes import Layout
from torchplan.native import private
from torchplan.nouns.candidate import SAME_AS_STOCK, STOCK, Kernel, needs

_MANY_ROWS, _MUCH = 16, 1 << 25  # the second in multiply-adds


class Blas(LinearCandidate):
    name = "aten.blas"
    directions = ("forward", "grad_input", "grad_weight")

    def hopeless(self, problem: LinearProblem, arriving: Layout) -> str:
        return SAME_AS_STOCK

    def run(self, problem: LinearProblem, *operands: Any) -> Tensor:
        first, weight, third = operands
        if problem.direction == "forward":
            return F.linear(first, weight, third)
        if problem.direction == "grad_input":
            return first @ weight
        return first.reshape(-1, problem.weight[0]).T @ third.reshape(-1, problem.weight[1])


class Stock(Blas):
    name = STOCK

    def backend(self, problem: LinearProblem) -> str:
        return Blas.name

    def hopeless(self, problem: LinearProblem, arriving: Layout) -> str:
        """On Zen it then takes 25 times as long as we do, and was most of the time of a tuning."""
        large = problem.rows >= _MANY_ROWS and problem.rows * math.prod(problem.weight) >= _MUCH
        on_cpu = (problem.device, problem.direction, problem.itemsize) == ("cpu", "forward", 2)
        if large and on_cpu and not private.onednn_supports[problem.dtype]():
            return f"the processor has no {problem.dtype} instructions"
        return ""


class Mkl(PackingCandidate):
    name = "mkl.prepacked"

    def refusals(self, problem: LinearProblem) -> Iterator[str]:
        if not (private.mkl_pack_linear and private.mkl_packed_linear):
            yield libraries.NOT_BUILT
        yield from needs("device", "cpu", problem.device)
        yield from needs("dtype", "float32", problem.dtype)

    def prepare(self, problem: LinearProblem, layout: Layout) -> Kernel:
        # The operator reads the original weight only when the number of rows is another one.
        sizes_only = torch.empty(1, dtype=torch.float32, device="cpu").expand(problem.weight)

        def pack(weight: Tensor) -> Tensor:
            return private.mkl_pack_linear(weight.detach().contiguous(), problem.rows)

        def run(rows: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
            rows = rows.reshape(problem.rows, -1)
            bias = None if bias is None else bias.contiguous()
            result = private.mkl_packed_linear(rows, packed, sizes_only, bias, problem.rows)
            return result.view(problem.output)

        return Kernel(run, pack, f"{self.name}/{problem.rows}/{torch.get_num_threads()}")
