"""ATen's own convolutions: unfold the input (im2col) and multiply, and CUDA's depthwise kernel."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.conv import stock
from torchplan.candidates.conv.identities import Library, Steps, group_by_group
from torchplan.candidates.conv.problem import ConvProblem
from torchplan.common.shapes import Layout, Shape
from torchplan.native import private
from torchplan.nouns.candidate import needs

_aten = torch.ops.aten
_MANY_GROUPS = 8


def _dense(*tensors: Any) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


class Im2col(Library):
    name = "aten.im2col"

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        if not (private.im2col_conv2d and private.im2col_conv2d_backward):
            yield libraries.NOT_BUILT
        if problem.device not in ("cpu", "cuda"):
            yield f"needs device cpu or cuda, got {problem.device}"
        yield from libraries.matmul_refusals(problem, "conv")

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        return "it makes a call for each group" if problem.groups > _MANY_GROUPS else ""

    def workspace(self, problem: ConvProblem) -> int:
        return stock.im2col_workspace(problem)

    def work(self, problem: ConvProblem) -> float:
        return stock.im2col_work(problem)

    def gather(self, image: Tensor, weight: Tensor, bias: Any, steps: Steps) -> Tensor:
        def one_group(image: Tensor, weight: Tensor, bias: Any) -> Tensor:
            image, weight, bias = _dense(image, weight, bias)
            arguments = (image, weight, weight.shape[2:], bias, steps.stride, steps.padding)
            flat = image.dim() == 4
            if set(steps.dilation) == {1} and (flat or image.is_cpu):
                return (private.im2col_conv2d if flat else _aten.slow_conv3d)(*arguments)
            dilated = _aten.slow_conv_dilated2d if flat else _aten.slow_conv_dilated3d
            return dilated(*arguments, steps.dilation)

        return group_by_group(one_group, image, weight, bias, steps.groups)

    def scatter(
        self, image: Tensor, weight: Tensor, bias: Any, steps: Steps, extra: Shape
    ) -> Tensor:
        operator = _aten.slow_conv_transpose2d if image.dim() == 4 else _aten.slow_conv_transpose3d

        def one_group(image: Tensor, weight: Tensor, bias: Any) -> Tensor:
            image, weight, bias = _dense(image, weight, bias)
            sizes = (steps.stride, steps.padding, extra, steps.dilation)
            return operator(image, weight, weight.shape[2:], bias, *sizes)

        return group_by_group(one_group, image, weight, bias, steps.groups)

    def run(self, problem: ConvProblem, *operands: Any) -> Tensor:
        plain = problem.op == "conv2d" and {*problem.dilation, problem.groups} == {1}
        if problem.direction == "forward" or not plain:
            return super().run(problem, *operands)
        grad_output, weight, image = _dense(*operands)
        index = 0 if problem.direction == "grad_input" else 1
        sizes = (problem.filter, problem.stride, problem.padding)
        mask = (index == 0, index == 1, False)
        return private.im2col_conv2d_backward(grad_output, image, weight, *sizes, mask)[index]


class Depthwise(Library):
    name = "aten.depthwise"
    ops = ("conv1d", "conv2d")
    directions = ("forward",)

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        if not private.depthwise_conv2d:
            yield libraries.NOT_BUILT
        yield from needs("device", "cuda", problem.device)
        yield from needs("groups", problem.input[1], problem.groups)

    def gather(self, image: Tensor, weight: Tensor, bias: Any, steps: Steps) -> Tensor:
        image, weight, bias = _dense(image, weight, bias)
        return private.depthwise_conv2d(image, weight, weight.shape[2:], bias, *steps[:3])


CANDIDATES = [Depthwise(), Im2col()]
