"""Turns a planned call into our operators. The tensors may be real, fake or being traced."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from torchplan.candidates import OPERATIONS, through_handler
from torchplan.common.shapes import Layout
from torchplan.compiling import schemas
from torchplan.compiling.call import Call, constant, encoded_options
from torchplan.compiling.forward_backward import TENSOR, TRACKED, UPDATED
from torchplan.compiling.planned_uses import PlannedUses
from torchplan.errors import FallbackWarning
from torchplan.native import private, private_compiler
from torchplan.native.layout import suggested_layout
from torchplan.nouns.operation import Bilinear, ForwardBackward, Operands, Operation, Options

FUNCTIONS = [(call, each.name) for each in OPERATIONS.values() for call in each.handlers]


@private_compiler.run_while_tracing
def warn_of_stock(reason: str) -> bool:
    message = f"Pins do not hold under {reason}: stock PyTorch runs the pinned layers."
    warnings.warn(message, FallbackWarning, stacklevel=1)
    return True


def planned_call(
    layer: Tensor, uses: int, number: int, training: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """A call of FUNCTIONS[number], in the layer that has this handle."""
    function, result = FUNCTIONS[number][0], NotImplemented
    transformed = private.in_functorch() or private.in_forward_ad()
    if not transformed:
        dispatch = functools.partial(_emit, layer, PlannedUses(uses), training)
        result = through_handler(function, dispatch, args, kwargs)
    if result is not NotImplemented:
        return result
    if uses & PlannedUses.PINNED:
        warn_of_stock("torch.func" if transformed else "unusual arguments")
    return function(*args, **kwargs)


def _emit(
    layer: Tensor,
    uses: PlannedUses,
    training: bool,
    operation: Operation[Any],
    operands: Operands,
    options: Options,
) -> Any:
    """With its first three arguments bound, this is a Dispatch."""
    tracked = [torch.is_grad_enabled() and getattr(it, "requires_grad", False) for it in operands]
    if not uses & (PlannedUses.TRAINING if any(tracked) else PlannedUses.INFERENCE):
        return operation.stock(operands, options)
    if (
        autocasts(operands)
        and operation.autocasts_within(operands)
        and not uses & PlannedUses.PINNED
    ):
        return operation.stock(operands, options)
    operands = as_autocast_would(operation, operands)
    with torch.autocast(operands[0].device.type, enabled=False):
        if isinstance(operation, ForwardBackward):
            return _joint(layer, operation, operands, options, tracked)
        call = call_for(operation, operands, options, uses)
        if not (any(tracked) or getattr(options, "indices", False)):
            return chain(call, operands, layer)
        first, second, third = (*operands, None, None)[:3]
        if isinstance(operation, Bilinear):
            call = call.but(changing=training and tracked[1])
        asked = getattr(options, "indices", False)
        call = call.but(held=False, indices="max" in call.op and not asked)
        results = schemas.forward(first, second, third, layer, call.text())
        return tuple(results) if asked else results[0]


def chain(call: Call, operands: Operands, layer: Tensor | None) -> Tensor:
    """A held call has copies on both sides. Inductor merges them into the calls between two."""
    first, (second, third) = operands[0], (*operands, None, None)[1:3]
    if not call.held:
        return schemas.chain([first], second, third, None, layer, call.text())
    last = torch.channels_last if first.dim() == 4 else torch.channels_last_3d
    images = [first.contiguous(memory_format=last)]
    result = schemas.chain(images, second, third, None, layer, call.text())
    return result.clone(memory_format=torch.contiguous_format)


def call_for(
    operation: Operation[Any], operands: Operands, options: Options, uses: PlannedUses
) -> Call:
    layout = _stock_layout(operation, operands, options)
    holdable = layout == "contiguous" and operation.name != "linear" and operands[0].dim() in (4, 5)
    held = holdable and bool(uses & PlannedUses.HOLDS)
    return Call(operation.name, encoded_options(options), layout=layout, held=held)


def named_joint(call: Call, operands: Operands, options: Any) -> Any:
    """For a package. The operator's results are contiguous, and get stock's strides here."""
    operation, (first, *rest) = call.operation, operands
    turned = operation.kind == "rnn" and options.batch_first
    if turned:
        first, options = first.transpose(0, 1), options._replace(batch_first=False)
    roles = tuple(TENSOR if isinstance(it, Tensor) else constant(it) for it in operands)
    text = call.but(options=encoded_options(options), operands=roles, dense=True).text()
    tensors = [it for it in (first, *rest) if isinstance(it, Tensor)]
    result, *states = schemas.joint(tensors, None, None, text)
    if operation.kind == "rnn":
        return result.transpose(0, 1) if turned else result, *states
    return torch.empty_like(operation.stock(operands, options)).copy_(result)


def autocasts(operands: Operands) -> bool:
    device = operands[0].device.type
    available = private.any_autocast() and torch.amp.is_autocast_available(device)
    return available and torch.is_autocast_enabled(device)


def as_autocast_would(operation: Operation[Any], operands: Operands) -> Operands:
    dtype = operation.autocast_dtype(operands[0].device.type) if autocasts(operands) else None

    def cast(operand: Any) -> Any:
        eligible = isinstance(operand, Tensor) and operand.is_floating_point()
        return operand.to(dtype) if eligible and operand.dtype != torch.float64 else operand

    return tuple(map(cast, operands)) if dtype else operands


def _stock_layout(operation: Operation[Any], operands: Operands, options: Options) -> Layout:
    if isinstance(operation, Bilinear):
        with private_compiler.assuming_nothing(operands[0]):
            problem = operation.problem(operands, constant(options))
        return problem.layout if problem else "contiguous"
    follows = operation.kind != "pool" or operation.likes_channels_last
    return suggested_layout(operands[0]) if follows else "contiguous"


def _joint(
    layer: Tensor,
    operation: ForwardBackward[Any],
    operands: Operands,
    options: Any,
    tracked: list[bool],
) -> Any:
    updates = operation.name == "batch_norm" and options[0]

    def role(at: int, operand: Any) -> Any:
        if not isinstance(operand, Tensor):
            return constant(operand)
        return TRACKED if tracked[at] else UPDATED if updates and at in (3, 4) else TENSOR

    roles = tuple(role(at, operand) for at, operand in enumerate(operands))
    layout = suggested_layout(operands[0]) if operation.name == "batch_norm" else "contiguous"
    call = Call(operation.name, encoded_options(options), layout=layout, operands=roles)
    drops = options.dropout if operation.kind == "rnn" else options[2:3] == (True,)
    seed = torch.randint(2**62, (), device="cpu") if drops else None
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    results = schemas.joint(tensors, seed, layer, call.text())
    targets = [operand for operand, it in zip(operands, roles, strict=True) if it == UPDATED]
    count = len(results) - len(targets)
    with torch.no_grad():
        for target, values in zip(targets, results[count:], strict=True):
            target.copy_(values)
    return results[0] if count == 1 else tuple(results[:count])
