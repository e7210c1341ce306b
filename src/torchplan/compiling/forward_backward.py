"""The operators `joint` and `joint_gradient`: recurrent layers, attention and batch norm.

A candidate's backward pass is whatever autograd records of its forward pass, and a graph cannot
hold such a record. So the gradient runs forward again, with the same `seed` for dropout. The
results of `joint` end with new values for the operands that the operation writes to.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchplan.compiling import schemas
from torchplan.compiling.call import Call, parse
from torchplan.compiling.call_sites import CallSite, site_of
from torchplan.compiling.directions import as_list
from torchplan.native import private_compiler
from torchplan.native.layout import relayout
from torchplan.nouns.operation import Operands

TENSOR, TRACKED, UPDATED = "tensor", "tracked", "updated"


def _operands(call: Call, tensors: list[Tensor]) -> Operands:
    def operand(role: str, tensor: Tensor) -> Tensor:
        if role == UPDATED:
            return tensor.clone()
        return tensor.detach().requires_grad_(role == TRACKED)

    given = iter(tensors)
    return tuple(operand(it, next(given)) if isinstance(it, str) else it for it in call.operands)


def _having(role: str, call: Call, operands: Operands) -> list[Tensor]:
    return [operand for it, operand in zip(call.operands, operands, strict=True) if it == role]


@contextlib.contextmanager
def _running(call: Call, seed: Tensor | None, device: torch.device) -> Iterator[None]:
    """With gradients on in both passes, since that may steer the choice of a backend."""
    with contextlib.ExitStack() as stack:
        if TRACKED in call.operands:
            stack.enter_context(private_compiler.with_autograd())
        stack.enter_context(torch.set_grad_enabled(TRACKED in call.operands))
        if seed is not None:
            others = [] if device.type == "cpu" else [device]
            stack.enter_context(torch.random.fork_rng(others, device_type=device.type))
            torch.default_generator.manual_seed(int(seed))
            for each in others:
                with torch.accelerator.device_index(each.index):
                    torch.get_device_module(each).manual_seed(int(seed))
        yield


def _build(site: CallSite, call: Call, operands: Operands) -> Any:
    options, problem = call.decoded_options(), site.problem(call, operands)
    if problem is None:
        return lambda *operands: call.operation.stock(operands, options), None
    problem = problem.towards("backward" if TRACKED in call.operands else "forward")
    solution = site.solve(call, problem, operands)
    return solution.solver, solution.candidate


def _build_strides(site: CallSite, call: Call, tensors: list[Tensor], text: str) -> Any:
    """What gives results the strides that the graph was promised."""
    with private_compiler.faking(tensors) as fakes:
        strides = [each.stride() for each in fake_joint(fakes, None, None, text)]

    def restride(results: list[Tensor]) -> list[Tensor]:
        return [
            it if it.stride() == wanted else it.new_empty_strided(it.shape, wanted).copy_(it)
            for it, wanted in zip(results, strides, strict=True)
        ]

    return restride, None


def _dense(results: list[Tensor]) -> list[Tensor]:
    return [relayout(it, "contiguous") for it in results]


def joint(tensors: list[Tensor], seed: Tensor | None, layer: Any, text: str) -> list[Tensor]:
    site, call = site_of(layer), parse(text)
    restride = _dense if call.dense else site.runner(text, tensors, _build_strides, tensors, text)
    with _running(call, seed, tensors[0].device):
        operands = _operands(call, tensors)
        solver = site.runner(text, tensors, _build, operands)
        results = [each.detach() for each in as_list(solver(*operands))]
    return restride(results + _having(UPDATED, call, operands))


def fake_joint(tensors: list[Tensor], seed: Any, layer: Any, text: str) -> list[Tensor]:
    call = parse(text)
    if call.dense:  # stock would fix the length of a recurrent layer's sequences
        first, *others = tensors
        if call.operation.kind == "attention":
            return [first.new_empty((*first.shape[:-1], others[1].shape[-1]))]
        states, ways = others[: 1 + (call.op == "lstm")], 1 + call.options["bidirectional"]  # type: ignore[call-overload]
        shapes = [(*first.shape[:2], ways * states[0].shape[2]), *(it.shape for it in states)]
        return [*map(first.new_empty, shapes)]
    with torch.no_grad():
        operands = _operands(call, tensors)
        results = as_list(call.operation.stock(operands, call.decoded_options()))
        return [torch.empty_like(each) for each in results + _having(UPDATED, call, operands)]


def joint_gradient(
    grads: list[Tensor], tensors: list[Tensor], seed: Tensor | None, layer: Any, text: str
) -> list[Tensor]:
    site, call = site_of(layer), parse(text)
    with _running(call, seed, tensors[0].device):
        operands = _operands(call, tensors)
        results = as_list(site.runner(text, tensors, _build, operands)(*operands))
        pairs = [pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad]
        outputs, seeds = zip(*pairs, strict=True)
        leaves = _having(TRACKED, call, operands)
        found = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
    # Autograd may hand one tensor to two leaves, and an operator's results share no memory.
    return [torch.empty_like(leaf).copy_(each) for leaf, each in zip(leaves, found, strict=True)]


def fake_joint_gradient(grads: Any, tensors: list[Tensor], seed: Any, layer: Any, text: str) -> Any:
    roles = [it for it in parse(text).operands if isinstance(it, str)]
    return [
        torch.empty_like(it) for it, role in zip(tensors, roles, strict=True) if role == TRACKED
    ]


def save_joint(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    tensors, ctx.seed, ctx.layer, ctx.text = inputs
    ctx.roles = [it for it in parse(ctx.text).operands if isinstance(it, str)]
    ctx.outputs = len(output) - ctx.roles.count(UPDATED)
    ctx.mark_non_differentiable(*output[ctx.outputs :])
    # The caller goes on to overwrite the updated ones, whose values no gradient depends on.
    fresh = iter(output[ctx.outputs :])
    pairs = zip(tensors, ctx.roles, strict=True)
    ctx.save_for_backward(*(next(fresh) if role == UPDATED else it for it, role in pairs))


def differentiate_joint(ctx: Any, grads: list[Tensor]) -> Any:
    arguments = (list(ctx.saved_tensors), ctx.seed, ctx.layer, ctx.text)
    found = iter(schemas.joint_gradient(grads[: ctx.outputs], *arguments))
    return [next(found) if role == TRACKED else None for role in ctx.roles], None, None, None
