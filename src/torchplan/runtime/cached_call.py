"""A cached call: all that happens to calls with one signature in one layer, worked out once."""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from torchplan.errors import RuleError
from torchplan.native import private
from torchplan.native.layout import relayout
from torchplan.nouns.candidate import STOCK
from torchplan.nouns.operation import Bilinear, ForwardBackward, Operands, Operation, Options, Unary
from torchplan.nouns.problem import Problem
from torchplan.planning.constraints import name_layer
from torchplan.runtime import fallback
from torchplan.runtime.autograd import BilinearForward, Passes, UnaryForward
from torchplan.runtime.channels_last import as_stock_sees, hold
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import CallContext, Step
from torchplan.runtime.packed import base_of

CachedCall = Callable[..., Any]  # takes the operands


def make_cached_call(
    layer: Layer,
    operation: Operation[Any],
    operands: Operands,
    options: Options,
    context: CallContext,
) -> CachedCall:
    held_input = context.held_input

    def stock(first: Any, *others: Any) -> Any:
        first = relayout(first, "contiguous") if held_input else first
        return operation.stock((first, *others), options)

    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if any(type(tensor) not in fallback.PLAIN_TYPES for tensor in tensors):
        return _falling_back(layer, operation, stock, fallback.SUBCLASS)
    if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in tensors):
        return _falling_back(layer, operation, stock, fallback.UNUSUAL)

    cast = _autocaster(operation, operands)
    seen = cast(operands) if cast else operands
    with private.unobserved():
        first = as_stock_sees(seen[0]) if held_input else seen[0]
    problem = problem_of(layer, operation, (first, *seen[1:]), options)
    if problem is None or problem.device == "meta" or 0 in problem.input:
        return _unplanned(layer, operation, stock, must_work=problem is None)

    records = private.records_gradients()
    tracked = [records and getattr(each, "requires_grad", False) for each in seen]
    if not operation.gives_one_tensor(problem):
        context = context._replace(may_hold=False)
    if any(tracked):
        cached = _tracked(layer, operation, problem, seen, tracked, context)
    else:
        cached = _untracked(layer, problem, seen, context)
    if cached is None:
        return stock
    return _under_autocast(cached, cast) if cast else cached


def problem_of(
    layer: Layer, operation: Operation[Any], operands: Operands, options: Options
) -> Problem | None:
    with private.unobserved():
        problem = operation.problem(operands, options)
    if problem and isinstance(operation, Bilinear) and _is_changing(operands[1], layer.module()):
        return msgspec.structs.replace(problem, changing_weights=True)
    return problem


def _untracked(
    layer: Layer, problem: Problem, operands: Operands, context: CallContext
) -> CachedCall | None:
    step = layer.step(problem, context, operands)
    solver = step.solver
    if step.conditions.hold_output:
        return lambda *operands: hold(solver(*operands))
    return None if _is_plain_stock(layer, step) else solver


def _is_plain_stock(layer: Layer, step: Step) -> bool:
    how = step.conditions
    altered = how.held_input or how.hold_output or how.flush_denormals or layer.observer
    return step.candidate.name == STOCK and not altered


def _tracked(
    layer: Layer,
    operation: Operation[Any],
    problem: Problem,
    operands: Operands,
    tracked: list[bool],
    context: CallContext,
) -> CachedCall | None:
    asked, stock_gradients = problem, []
    if isinstance(operation, ForwardBackward):
        problem = problem.towards("backward")
    else:
        problem = operation.with_indices(problem) if isinstance(operation, Unary) else problem
        wanted = [d for d, needed in zip(operation.directions[1:], tracked, strict=False) if needed]
        # Every direction is looked at now, so that a pin that cannot run raises from the call.
        stock_gradients = [layer.surely_stock(problem.towards(direction)) for direction in wanted]
    step = layer.step(problem, context, operands)
    holds, run = step.conditions.hold_output, step.solver
    if _is_plain_stock(layer, step) and all(stock_gradients):
        return None
    if not isinstance(operation, ForwardBackward):
        node = UnaryForward if isinstance(operation, Unary) else BilinearForward
        run = apply = functools.partial(node.apply, Passes(layer, step))
        if problem != asked:

            def run(*operands: Any) -> Any:
                return apply(*operands)[0]

    return (lambda *operands: hold(run(*operands))) if holds else run


def _is_changing(weight: Tensor, module: nn.Module | None) -> bool:
    if module is None:
        return True
    weight = base_of(weight)
    if type(weight) is nn.Parameter:
        return weight.requires_grad and module.training and private.records_gradients()
    kept = (*module.buffers(recurse=False), *vars(module).values())
    return weight.requires_grad or not any(weight is tensor for tensor in kept)


def _falling_back(
    layer: Layer, operation: Operation[Any], stock: CachedCall, reason: str
) -> CachedCall:
    def cached(*operands: Any) -> Any:
        layer.fall_back(operation, operands[0], reason)
        return stock(*operands)

    return cached


def _unplanned(
    layer: Layer, operation: Operation[Any], stock: CachedCall, must_work: bool
) -> CachedCall:
    """For empty tensors, integers and the like, and for calls that stock PyTorch rejects."""

    def cached(*operands: Any) -> Any:
        result = stock(*operands)
        first = operands[0]
        if must_work and first.numel() and layer.pinned_away(operation):
            raise RuleError(
                f"The pin on {name_layer(layer.name)} cannot run: only stock PyTorch takes this "
                f"{operation.name} call on {first.dtype} input. Pin 'auto' to unpin."
            )
        if layer.observer:
            reason = "arguments that only it takes" if first.numel() else "an empty input"
            layer.observer.left_to_stock(layer, operation.name, first, reason, fell_back=False)
        return result

    return cached


def _autocaster(
    operation: Operation[Any], operands: Operands
) -> Callable[[Operands], Operands] | None:
    """What does to the operands what autocast would, if it is on."""
    device = operands[0].device.type
    if not (private.any_autocast() and torch.amp.is_autocast_available(device)):
        return None
    if not torch.is_autocast_enabled(device) or operation.autocasts_within(operands):
        return None
    dtype = operation.autocast_dtype(device)

    def cast(operand: Any) -> Any:
        eligible = isinstance(operand, Tensor) and operand.is_floating_point()
        return operand.to(dtype) if eligible and operand.dtype != torch.float64 else operand

    return lambda operands: tuple(map(cast, operands)) if dtype else operands


def _under_autocast(cached: CachedCall, cast: Callable[[Operands], Operands]) -> CachedCall:
    def casting(*operands: Any) -> Any:
        with private.without_autocast():
            return cached(*cast(operands))

    return casting
