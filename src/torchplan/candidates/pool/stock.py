"""ATen's pooling kernels, which are all that stock PyTorch uses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchplan.candidates.pool.problem import NAMES, PoolProblem
from torchplan.native import private
from torchplan.native.layout import blank, relayout
from torchplan.nouns.candidate import STOCK, Candidate

# On CUDA, these gradients are added atomically wherever windows overlap.
_ATOMIC = ("max_pool3d", "avg_pool3d")


def call(op: str, image: Tensor, samples: Any, sizes: Any) -> Any:
    """`sizes` has the fields of a PoolProblem that its style uses."""
    function = getattr(F, op)
    if op.startswith("max"):
        windows = (sizes.kernel, sizes.stride, sizes.padding, sizes.dilation, sizes.ceil_mode)
        return function(image, *windows, sizes.indices)
    if op.startswith("avg"):
        windows = (
            sizes.kernel,
            sizes.stride,
            sizes.padding,
            sizes.ceil_mode,
            sizes.count_include_pad,
        )
        return function(image, *windows, *[sizes.divisor] * (op != "avg_pool1d"))
    if op.startswith("fractional"):
        return function(image, sizes.kernel, sizes.size, None, sizes.indices, samples)
    return function(image, sizes.size, *[sizes.indices] * ("max" in op))


def _gradient(problem: PoolProblem, grad: Tensor, indices: Any) -> Tensor:
    style, flat = problem.style, problem.rank == 1
    if style == "adaptive_avg" and set(problem.size) == {1}:  # stock takes a mean
        return grad.expand(problem.input) / torch.Size(problem.input[2:]).numel()
    if problem.op == "max_pool3d" and torch.are_deterministic_algorithms_enabled():
        # Stock then pools by indexing, and the gradient operator raises on a GPU.
        planes = grad.new_zeros(problem.input).flatten(2)
        return planes.scatter_add_(2, indices.flatten(2), grad.flatten(2)).view(problem.input)

    def lifted(sizes: tuple[int, ...], neutral: int) -> tuple[int, ...]:
        return (*sizes[:-1], neutral, sizes[-1]) if flat and sizes else sizes

    shape, kernel = lifted(problem.input, 1), lifted(problem.kernel, 1)
    stride, padding = lifted(problem.stride, 1), lifted(problem.padding, 0)
    if flat:
        grad, indices = grad.unsqueeze(2), None if indices is None else indices.unsqueeze(2)
    if indices is not None:
        indices = relayout(indices, problem.layout)
    rest = {
        "max": (kernel, stride, padding, lifted(problem.dilation, 1), problem.ceil_mode, indices),
        "avg": (
            kernel,
            stride,
            padding,
            problem.ceil_mode,
            problem.count_include_pad,
            problem.divisor,
        ),
        "adaptive_max": (indices,),
        "adaptive_avg": (),
        "fractional_max": (kernel, problem.size, indices),
    }[style]
    name = f"{style}_pool{len(shape) - 2}d" + "_with_indices" * (style == "max")
    operator = private.gradient_operators.get(name) or getattr(torch.ops.aten, f"{name}_backward")
    result = operator(grad, blank(grad, shape, problem.layout), *rest)
    return result.squeeze(2) if flat else result


class Stock(Candidate[PoolProblem]):
    name = STOCK
    ops = NAMES
    directions = ("forward", "grad_input")

    def backend(self, problem: PoolProblem) -> str:
        return "aten.plain" if problem.layout == "contiguous" else "aten.channels_last"

    def is_deterministic(self, problem: PoolProblem) -> bool:
        if problem.device == "cpu" or problem.direction == "forward":
            return True
        if problem.size:
            return problem.style == "adaptive_avg" and set(problem.size) == {1}
        if problem.op not in _ATOMIC:
            return True
        axes = zip(
            problem.kernel, problem.stride, problem.dilation or (1,) * problem.rank, strict=True
        )
        apart = all(step > gap * (size - 1) for size, step, gap in axes)  # so no two sums meet
        return apart or (problem.style == "max" and torch.are_deterministic_algorithms_enabled())

    def run(self, problem: PoolProblem, *operands: Any) -> Any:
        if problem.direction == "forward":
            return call(problem.op, operands[0], operands[1] if operands[1:] else None, problem)
        return _gradient(problem, *operands)
