"""The operator `chain`: a call that needs no gradient, and is in no program.

Packages of release 0.1 have it do the calls around it too, which it now makes one by one:

    [cat of parts] -> before -> the operation -> after's norms -> + residual -> after's activation

`tensors` are the parts, and then the vectors that the norms name.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchplan.compiling.call import Call, Stage, parse
from torchplan.compiling.call_sites import CallSite, site_of
from torchplan.compiling.directions import operands_of
from torchplan.errors import UsageError
from torchplan.native.layout import blank, relayout

_ACTIVATIONS: dict[str, Callable[[Tensor, Any, Any], Tensor]] = {
    "": lambda x, *_: x,
    "relu": lambda x, *_: x.relu(),
    "relu6": lambda x, *_: F.relu6(x),
    "hardtanh": lambda x, low, high: x.clamp(
        -1 if low is None else low, 1 if high is None else high
    ),
    "leaky_relu": lambda x, slope, _: F.leaky_relu(x, 0.01 if slope is None else slope),
    "hardswish": lambda x, *_: F.hardswish(x),
    "silu": lambda x, *_: F.silu(x),
    "gelu": lambda x, *_: F.gelu(x),
    "gelu_tanh": lambda x, *_: F.gelu(x, approximate="tanh"),
}


def chain(
    tensors: list[Tensor], weight: Any, bias: Any, residual: Any, layer: Any, text: str
) -> Tensor:
    call = parse(text)
    parts, vectors = call.split(tensors)
    with torch.no_grad():
        given = iter(vectors)
        first = _through(call.before, _joined(parts), given, None, 1).resolve_neg()
        operands = operands_of(call, first, weight, bias)
        result = site_of(layer).runner(text, operands, _build, operands)(*operands)
        result = _through(call.after, result, given, residual, -1 if call.op == "linear" else 1)
        return relayout(result, call.result_layout)


def fake_chain(
    tensors: Any, weight: Any, bias: Any, residual: Any, layer: Any, text: str
) -> Tensor:
    call = parse(text)
    operands = operands_of(call, _joined(call.split(tensors)[0]), weight, bias)
    result = call.operation.stock(operands, call.decoded_options())
    return blank(result, result.shape, call.result_layout)


def _build(site: CallSite, call: Call, operands: Any) -> Any:
    if (problem := site.problem(call, operands)) is None:
        options = call.decoded_options()
        return lambda *operands: call.operation.stock(operands, options), None
    solution = site.solve(call, problem, operands, infers=True)
    return solution.solver, solution.candidate


def _joined(parts: list[Tensor]) -> Tensor:
    if any(
        (it.shape[:1], it.shape[2:]) != (parts[0].shape[:1], parts[0].shape[2:]) for it in parts[1:]
    ):
        raise UsageError("A chain's parts must be images of one size.")
    return torch.cat(parts, 1) if parts[1:] else parts[0]


def _through(
    stage: Stage, x: Tensor, vectors: Iterator[Tensor], residual: Any, axis: int
) -> Tensor:
    for norm in stage.norms:
        own = {name: next(vectors) for name in norm.vectors}
        if any(it.numel() != x.shape[axis] for it in own.values()):
            raise UsageError(f"A chain's vectors must each hold {x.shape[axis]} values.")
        own = {
            name: it.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim())) for name, it in own.items()
        }
        one = x.new_ones(())
        scale = own.get("weight", one) / (own.get("variance", one) + norm.epsilon).sqrt()
        x = torch.addcmul(own.get("bias", 0) - own.get("mean", 0) * scale, x, scale)
    if residual is not None:
        if (residual.shape, residual.dtype) != (x.shape, x.dtype):
            raise UsageError(f"A chain's residual must be like its result, {tuple(x.shape)}.")
        x = x + residual
    return _ACTIVATIONS[stage.activation](x, stage.low, stage.high)
