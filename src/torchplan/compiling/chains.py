"""The operator `chain`: a call that needs no gradient, with the calls around it that it took in.

    [cat of parts] -> before -> the operation -> after's norms -> + residual -> after's activation

`tensors` are the parts, and then the vectors that the norms name. They share a list because
AOTInductor cannot pass an empty one.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchplan.compiling import arena
from torchplan.compiling.call import Call, Stage, parse
from torchplan.compiling.directions import operands_of
from torchplan.compiling.sites import Site, Solution, site_of
from torchplan.errors import RuleError, UsageError
from torchplan.native import extension, pointwise
from torchplan.native.layout import blank, relayout, relayouter, strides_of
from torchplan.native.pointwise import ACTIVATIONS, Step
from torchplan.problem import Layout, Shape

# Between two kernels the caches are cold, so all that a signature decides is decided once. The
# dispatcher has resolved negative views.
Tensors = list[Any]  # the parts, the vectors, and then these three, which may be None:
_WEIGHT, _BIAS, _RESIDUAL = -3, -2, -1
Run = Callable[[Tensors], Tensor]
Fixes = dict[int, Callable[[Tensor], Tensor]]  # for those that a kernel cannot read where they lie


def chain(
    tensors: list[Tensor], weight: Any, bias: Any, residual: Any, layer: Any, text: str
) -> Tensor:
    given = [*tensors, weight, bias, residual]
    run = site_of(layer).runner(text, given, _build, given)
    if torch.is_grad_enabled():
        with torch.no_grad():
            return run(given)
    return run(given)


def fake_chain(
    tensors: Any, weight: Any, bias: Any, residual: Any, layer: Any, text: str
) -> Tensor:
    call = parse(text)
    parts = call.split(tensors)[0]
    operands = operands_of(call, torch.cat(parts, 1) if parts[1:] else parts[0], weight, bias)
    result = call.operation.stock(operands, call.decoded_options())
    return blank(result, result.shape, call.result_layout)


@torch.no_grad()
def _build(site: Site, call: Call, given: Tensors) -> Any:
    parts, residual = call.split(given[:_WEIGHT])[0], given[_RESIDUAL]
    gathers, finishes = bool(len(parts) > 1 or call.before), call.after or residual is not None
    if gathers or finishes:
        _check_fusable(call, parts, gathers)
    gather = _gatherer(call, given, parts) if gathers else operator.itemgetter(0)
    operands = operands_of(call, gather(given), given[_WEIGHT], given[_BIAS])
    problem: Any = site.problem(call, operands)
    if problem is None:
        if finishes and operands[0].numel():
            raise UsageError(f"No {call.op} call has this chain's sizes and options.")
        options, layout = call.decoded_options(), call.result_layout

        def stock(given: Tensors) -> Tensor:
            operands = operands_of(call, gather(given), given[_WEIGHT], given[_BIAS])
            return relayout(call.operation.stock(operands, options), layout)

        return stock, None
    if residual is not None and (residual.shape, residual.dtype) != (problem.output, torch.float32):
        raise UsageError(f"A chain's residual must be float32, of the sizes {problem.output}.")
    solution = site.solve(call, problem, operands)
    fuses = solution.kernel.fused and problem.dtype == "float32" and call.op != "conv1d"
    in_one = fuses and (call.held or call.op == "linear")
    build = _in_one_pass if in_one else _in_passes
    return build(call, given, solution, problem.output, gather), solution.candidate


def _check_fusable(call: Call, parts: list[Tensor], gathers: bool) -> None:
    if extension.kernels is None:
        raise RuleError(f"A fused chain cannot run: {extension.missing}.")
    first, rows = parts[0], call.op == "linear"
    ours = all(part.is_cpu and part.dtype is torch.float32 for part in parts)
    alike = all((p.dim(), len(p), p.shape[2:]) == (4, len(first), first.shape[2:]) for p in parts)
    if not (ours and (not gathers if rows else alike)):
        raise UsageError("A chain fuses only float32 images of one size, or rows, on the CPU.")


def _fixes(given: Tensors, positions: Any, layout: Layout) -> Fixes:
    return {
        at: relayouter(tuple(tensor.shape), layout)
        for at in positions
        if (tensor := given[at]) is not None and tensor.stride() != strides_of(tensor.shape, layout)
    }


def _readable(given: Tensors, fixes: Fixes) -> tuple[Tensors, list[int]]:
    """The tensors, which must outlive their addresses, and those. None has the address 0."""
    if fixes:
        given = given.copy()
        for at, fix in fixes.items():
            given[at] = fix(given[at])
    return given, [0 if tensor is None else tensor.data_ptr() for tensor in given]


class _Steps:
    """Makes a stage's step from a bias and the addresses of the tensors."""

    def __init__(self, stage: Stage, channels: int, given: Tensors, start: int) -> None:
        """`start` is the position of the stage's first vector."""
        positions = range(start, start + stage.vectors)
        for vector in given[start : positions.stop]:
            if (vector.dtype, vector.numel(), vector.is_cpu) != (torch.float32, channels, True):
                raise UsageError(f"A chain's vectors must each hold {channels} float32 values.")
        self.fixes, self._channels = _fixes(given, positions, "contiguous"), channels
        zeros = torch.zeros(channels, dtype=torch.float32, device="cpu")
        # For what a norm lacks, in Step's order. Their addresses follow the tensors' in `make`.
        self._neutral = {"weight": zeros + 1, "bias": zeros, "mean": zeros, "variance": zeros + 1}
        self._absent = [vector.data_ptr() for vector in self._neutral.values()]
        self._norms = []
        for norm in stage.norms:
            at = {name: start + offset for offset, name in enumerate(norm.vectors)}
            four = [at.get(name, len(given) + n) for n, name in enumerate(self._neutral)]
            self._norms.append((operator.itemgetter(*four), norm.epsilon))
            start += len(norm.vectors)
        self._activation = None
        if stage.activation:
            kind, low, high = ACTIVATIONS[stage.activation][1:]
            low = low if stage.low is None else stage.low
            self._activation = (kind, low, high if stage.high is None else stage.high)

    def make(self, bias: int, addresses: list[int]) -> Step:
        step = extension.core.Step(self._channels, bias)
        for vectors_in, epsilon in self._norms:
            step = step.normalized(*vectors_in(addresses + self._absent), epsilon)
        return step.activated(*self._activation) if self._activation else step


def _gatherer(call: Call, given: Tensors, parts: list[Tensor]) -> Run:
    widths = [part.shape[1] for part in parts]
    shape = (len(parts[0]), sum(widths), *parts[0].shape[2:])
    if 0 in shape:
        return lambda given: given[0].new_empty(shape)
    before, pixels = _Steps(call.before, shape[1], given, len(parts)), math.prod(shape) // shape[1]
    fixes = _fixes(given, range(len(parts)), "channels_last") | before.fixes

    def gather(given: Tensors) -> Tensor:
        given, addresses = _readable(given, fixes)
        step = before.make(0, addresses) if call.before else None
        sources = list(zip(addresses, widths, strict=False))
        return pointwise.gather(sources, step, 0, arena.take(shape), pixels)

    return gather


def _finishing(call: Call, given: Tensors, output: Shape) -> tuple[_Steps, Layout, Fixes]:
    """The step after the operation, the layout that has the channels innermost, and their fixes."""
    rows = call.op == "linear"
    layout: Layout = "contiguous" if rows else "channels_last"
    start = len(given) + _WEIGHT - call.after.vectors
    after = _Steps(call.after, output[-1 if rows else 1], given, start)
    return after, layout, after.fixes | _fixes(given, [_RESIDUAL], layout)


def _in_one_pass(call: Call, given: Tensors, solution: Solution, output: Shape, gather: Run) -> Run:
    _, kernel, packer, _ = solution
    conv, rows, parts = kernel.fused, call.op == "linear", call.split(given[:_WEIGHT])[0]
    assert conv
    after, layout, fixes = _finishing(call, given, output)
    fixes |= _fixes(given, [_BIAS], "contiguous")
    inside = conv.gathers or not (len(parts) > 1 or call.before)
    before: Any = None
    widths = [part.shape[-1 if rows else 1] for part in parts] if inside else [conv.in_channels]
    if inside:
        before = _Steps(call.before, conv.in_channels, given, len(parts)) if call.before else None
        fixes |= _fixes(given, range(len(parts)), layout) | (before.fixes if before else {})

    def run(given: Tensors) -> Tensor:
        if not inside:
            given = [gather(given), *given[1:]]
        given, addresses = _readable(given, fixes)
        return conv.launch(
            list(zip(addresses, widths, strict=False)),
            before and before.make(0, addresses),
            packer(kernel, given[_WEIGHT]),
            after.make(addresses[_BIAS], addresses),
            addresses[_RESIDUAL],
            given[0].new_empty(output) if rows else arena.take(output),
        )

    return run


def _in_passes(call: Call, given: Tensors, solution: Solution, output: Shape, gather: Run) -> Run:
    solver, laid_out = solution.solver, relayouter(output, call.result_layout)

    def solve(given: Tensors) -> Tensor:
        return solver(*operands_of(call, gather(given), given[_WEIGHT], given[_BIAS]))

    if not call.after and given[_RESIDUAL] is None:
        return lambda given: laid_out(solve(given))
    after, layout, fixes = _finishing(call, given, output)
    dense, channels = relayouter(output, layout), output[-1 if call.op == "linear" else 1]

    def run(given: Tensors) -> Tensor:
        result = dense(solve(given))
        given, addresses = _readable(given, fixes)
        source, pixels = [(result.data_ptr(), channels)], result.numel() // channels
        step = after.make(0, addresses)
        return laid_out(pointwise.gather(source, step, addresses[_RESIDUAL], result, pixels))

    return run
