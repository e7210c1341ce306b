"""Autograd nodes whose every direction runs on the candidate that the plan gives it.

The gradients of a bilinear operation are bilinear too, and their own gradients are the other two
directions. So three nodes serve derivatives of any order, and pins hold in all of them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torchplan.candidates import OPERATIONS, stock_for
from torchplan.native import private
from torchplan.nouns.operation import Operands
from torchplan.nouns.problem import Direction
from torchplan.planning.solver import Solver
from torchplan.runtime import fallback
from torchplan.runtime.channels_last import materialize
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import CallContext, Step


class Passes:
    """One call's directions. A gradient's candidate is materialized when it is first wanted."""

    def __init__(self, layer: Layer, forward: Step) -> None:
        problem, self._layouts = forward.problem, forward.conditions
        self.bias_shape: torch.Size | None = None
        self.operation: Any = OPERATIONS[problem.op]
        self.problem = problem
        self._layer = layer
        self._solvers: dict[Direction, Solver] = {"forward": forward.solver}

    def solve(self, direction: Direction, operands: Operands) -> Any:
        solver = self._solvers.get(direction)
        if solver is None:
            held_input, held_output = self._layouts.held_input, self._layouts.hold_output
            fuse = () if self._layouts.in_graph else None
            if direction == "grad_input":
                context = CallContext(held_output, held_input, fuse)
            else:
                context = CallContext(held_input or held_output, False, fuse)
            step = self._layer.step(self.problem.towards(direction), context, operands)
            solver = self._solvers[direction] = step.solver
        return solver(*operands)

    def in_backward(self, direction: Direction, node: type[Function], *operands: Any) -> Any:
        """Runs a direction from inside a backward pass, as a node if that pass is recorded."""
        if reason := fallback.reason() or unusual(operands):
            self._layer.fall_back(self.operation, operands[0], reason)
            problem = self.problem.towards(direction)
            return stock_for(problem).run(problem, *operands)
        with private.without_autocast():
            if torch.is_grad_enabled():
                return node.apply(self, *operands)
            return self.solve(direction, operands)


def unusual(operands: Operands) -> str:
    for operand in operands:
        if isinstance(operand, Tensor):
            materialize(operand)  # a backward pass may run inside the model's call
            if type(operand) not in fallback.PLAIN_TYPES:
                return fallback.SUBCLASS
            if private.is_batched(operand):
                return "batched gradients"
            if operand.layout is not torch.strided:
                return fallback.UNUSUAL
    return ""


def _wanted(ctx: Any) -> list[bool]:
    """For each operand. `needs_input_grad` stays true for what `torch.autograd.grad` skips."""
    edges = iter(ctx.next_functions)
    nodes = [next(edges)[0] if is_tensor else None for is_tensor in ctx.is_tensor]
    return [node is not None and private.will_execute(node) for node in nodes]


def _begin(ctx: Any, passes: Passes, direction: Direction, operands: Operands) -> Any:
    ctx.passes = passes
    ctx.is_tensor = [isinstance(operand, Tensor) for operand in operands]
    result = passes.solve(direction, operands)
    return tuple(map(_whole, result)) if isinstance(result, tuple) else _whole(result)


def _whole(result: Tensor) -> Tensor:
    """Autograd forbids in-place changes to a view that a Function returns."""
    whole = result.detach()
    whole.__dict__.update(result.__dict__)  # what a first pass has noted on it
    return whole


class BilinearForward(Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, image: Tensor, weight: Tensor, bias: Any) -> Tensor:
        both = passes.operation.saves_both
        passes.bias_shape = None if bias is None else bias.shape
        _, for_image, for_weight, _ = ctx.needs_input_grad
        # A checkpoint may take this node in one pass and stock's in the other. Stock's convolution
        # saves the same. Its linear layer does not, and the empty tensor makes that an error.
        kept = (image if both or for_weight else None, weight if both or for_image else None)
        ctx.save_for_backward(None if both else image.new_empty(0), *kept)
        return _begin(ctx, passes, "forward", (image, weight, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        passes, (_, image, weight) = ctx.passes, ctx.saved_tensors
        for_image, for_weight, for_bias = _wanted(ctx)
        return (
            None,
            _grad_input(passes, grad, weight, image) if for_image else None,
            _grad_weight(passes, grad, weight, image) if for_weight else None,
            passes.operation.grad_bias(grad) if for_bias else None,
        )


class _GradInput(Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, grad: Tensor, weight: Tensor, image: Any) -> Tensor:
        ctx.save_for_backward(grad, weight)
        return _begin(ctx, passes, "grad_input", (grad, weight, image))

    @staticmethod
    def backward(ctx: Any, like_image: Tensor) -> Any:
        passes, (grad, weight) = ctx.passes, ctx.saved_tensors
        for_grad, for_weight, _ = _wanted(ctx)
        return (
            None,
            _unbiased(passes, like_image, weight) if for_grad else None,
            _grad_weight(passes, grad, weight, like_image) if for_weight else None,
            None,
        )


class _GradWeight(Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, grad: Tensor, weight: Any, image: Tensor) -> Tensor:
        ctx.save_for_backward(grad, image)
        return _begin(ctx, passes, "grad_weight", (grad, weight, image))

    @staticmethod
    def backward(ctx: Any, like_weight: Tensor) -> Any:
        passes, (grad, image) = ctx.passes, ctx.saved_tensors
        for_grad, _, for_image = _wanted(ctx)
        return (
            None,
            _unbiased(passes, image, like_weight) if for_grad else None,
            None,
            _grad_input(passes, grad, like_weight, image) if for_image else None,
        )


def _unbiased(passes: Passes, image: Tensor, weight: Tensor) -> Tensor:
    zeros = None if passes.bias_shape is None else weight.new_zeros(passes.bias_shape)
    return passes.in_backward("forward", BilinearForward, image, weight, zeros)


def _grad_input(passes: Passes, grad: Tensor, weight: Tensor, image: Any) -> Tensor:
    image = _shape_only(passes, image)
    return passes.in_backward("grad_input", _GradInput, grad, weight, image)


def _grad_weight(passes: Passes, grad: Tensor, weight: Any, image: Tensor) -> Tensor:
    weight = _shape_only(passes, weight)
    return passes.in_backward("grad_weight", _GradWeight, grad, weight, image)


def _shape_only(passes: Passes, operand: Any) -> Any:
    return operand.detach() if passes.operation.saves_both else None


class UnaryForward(Function):
    """Its result is the output, or the output and the indices."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, image: Tensor, *constants: Any) -> Any:
        result = _begin(ctx, passes, "forward", (image, *constants))
        indices = result[1] if isinstance(result, tuple) else None
        if indices is not None:
            ctx.mark_non_differentiable(indices)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(indices)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        (indices,) = ctx.saved_tensors
        if grad is not None:
            grad = ctx.passes.in_backward("grad_input", _UnaryGradInput, grad, indices)
        return None, grad, *[None] * (len(ctx.is_tensor) - 1)


class _UnaryGradInput(Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, grad: Tensor, indices: Any) -> Tensor:
        ctx.save_for_backward(indices)
        return _begin(ctx, passes, "grad_input", (grad, indices))

    @staticmethod
    def backward(ctx: Any, like_image: Tensor) -> Any:
        (indices,) = ctx.saved_tensors
        if indices is None:
            grad = ctx.passes.in_backward("forward", UnaryForward, like_image)
        else:
            planes = (*indices.shape[:2], -1)
            grad = like_image.reshape(planes).gather(2, indices.reshape(planes)).view(indices.shape)
        return None, grad, None
