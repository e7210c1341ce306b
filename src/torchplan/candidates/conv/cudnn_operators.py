"""cuDNN through torch's operators, which pick the engine and do not say what workspace it takes.

These stand in for the engines where the library cannot be called directly.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.conv import stock
from torchplan.candidates.conv.identities import Library, Steps
from torchplan.candidates.conv.problem import ConvProblem
from torchplan.common import accuracy
from torchplan.common.shapes import Layout, Shape
from torchplan.native.layout import relayout


class Operators(Library):
    def __init__(self, variant: str, layout: Layout, deterministic: bool) -> None:
        self.name = f"cudnn.{variant}"
        self._layout, self.deterministic = layout, deterministic

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        return libraries.cudnn_refusals(problem)

    def uses(self, problem: ConvProblem) -> tuple[str, ...]:
        return self.name, "fft", "winograd"  # cuDNN picks, and does not say what

    def _call(self, operator: Any, image: Tensor, weight: Tensor, bias: Any, *sizes: Any) -> Tensor:
        image, weight = relayout(image, self._layout), relayout(weight, self._layout)
        flags = (False, self.deterministic, accuracy.float32_precision("conv", "cuda") == "tf32")
        result = operator(image, weight, *sizes, *flags)
        return result if bias is None else result.add_(bias.view(-1, *[1] * (result.dim() - 2)))

    def gather(self, image: Tensor, weight: Tensor, bias: Any, steps: Steps) -> Tensor:
        sizes = (steps.padding, steps.stride, steps.dilation, steps.groups)
        return self._call(torch.cudnn_convolution, image, weight, bias, *sizes)

    def scatter(
        self, image: Tensor, weight: Tensor, bias: Any, steps: Steps, extra: Shape
    ) -> Tensor:
        sizes = (steps.padding, extra, steps.stride, steps.dilation, steps.groups)
        return self._call(torch.cudnn_convolution_transpose, image, weight, bias, *sizes)

    def run(self, problem: ConvProblem, *operands: Any) -> Tensor:
        # cuDNN's own weight gradient can be reached only where stock PyTorch would pick it.
        reachable = problem.direction == "grad_weight" and not self.deterministic
        if reachable and stock.backend_of(problem) == "cudnn":
            return stock.backward(problem, *(relayout(each, self._layout) for each in operands))
        return super().run(problem, *operands)


VARIANTS = [
    Operators("plain", "contiguous", deterministic=False),
    Operators("channels_last", "channels_last", deterministic=False),
    Operators("deterministic", "contiguous", deterministic=True),
]
