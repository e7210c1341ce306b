"""ATen's interpolation kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchplan.candidates.interpolate.problem import InterpolateProblem
from torchplan.native import private
from torchplan.native.layout import blank
from torchplan.nouns.candidate import STOCK, Candidate


class Stock(Candidate[InterpolateProblem]):
    name = STOCK
    ops = ("interpolate",)
    directions = ("forward", "grad_input")

    def backend(self, problem: InterpolateProblem) -> str:
        return "aten.plain" if problem.layout == "contiguous" else "aten.channels_last"

    def is_deterministic(self, problem: InterpolateProblem) -> bool:
        return problem.device == "cpu" or problem.direction == "forward" or problem.is_nearest

    def run(self, problem: InterpolateProblem, *operands: Any) -> Tensor:
        first, scales = operands[0], problem.scales or None
        corners = [] if problem.is_nearest else [problem.align_corners]
        if problem.direction == "forward":
            size, aligned = None if scales else problem.size, corners[0] if corners else None
            return F.interpolate(
                first, size, scales, problem.mode, aligned, None, problem.antialias
            )
        if torch.are_deterministic_algorithms_enabled():
            return self._by_autograd(problem, first)
        name = (
            f"upsample_{problem.mode.replace('-', '_')}{problem.rank}d" + "_aa" * problem.antialias
        )
        operator = private.gradient_operators.get(name) or getattr(
            torch.ops.aten, f"{name}_backward"
        )
        return operator(first, problem.size, problem.input, *corners, *problem.scales)

    def _by_autograd(self, problem: InterpolateProblem, grad: Tensor) -> Tensor:
        """Under that flag torch may make other forward calls, and the gradient operator raises."""
        image = blank(grad, problem.input, problem.layout).detach().clone().zero_()
        with torch.enable_grad():
            result = self.run(problem.towards("forward"), image.requires_grad_())
        return torch.autograd.grad(result, image, grad)[0]
