"""Our GEMM on packed weights. Rows are the pixels of a one-line image under a 1x1 filter."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.linear.problem import LinearCandidate, LinearProblem, PackingCandidate
from torchplan.common.shapes import Layout
from torchplan.native import extension
from torchplan.native.conv import Geometry, NativeConv, Recipe, Schedule
from torchplan.native.gradient import NativeGradient
from torchplan.native.pointwise import new_step
from torchplan.nouns.candidate import Kernel
from torchplan.nouns.problem import DIRECTIONS

_GRADIENT_ROWS = 128
_WIDEST_PANEL, _MANY_PANELS = 64, 8


class Adaptive(LinearCandidate):
    """One packed form for every count of rows, in 16 bits where that loses nothing.

    Its `fused` always reads and writes float32, whatever the problem's type.
    """

    name = "gemm.adaptive"
    directions = DIRECTIONS[:2]
    native = fuses = True

    def refusals(self, problem: LinearProblem) -> Iterator[str]:
        yield from libraries.native_refusals(problem, widens=True)
        if extension.kernels:
            yield from _recipe(self.name, problem).refusals

    def _bind(self, problem: LinearProblem) -> NativeConv:
        return _recipe(self.name, problem).bind("channels_last", linear=True)

    def scratch(self, problem: LinearProblem) -> int:
        return self._bind(problem).workspace_bytes()

    def workspace(self, problem: LinearProblem) -> int:
        widened = problem.rows * sum(problem.weight) + problem.weight[0]
        return self.scratch(problem) + 4 * widened * (problem.itemsize == 2)

    def packed_bytes(self, problem: LinearProblem) -> int:
        conv = self._bind(problem)
        return conv.narrow_bytes() if problem.itemsize == 2 else conv.packed_bytes()

    def prepare(self, problem: LinearProblem, layout: Layout) -> Kernel:
        conv, dtype = self._bind(problem), getattr(torch, problem.dtype)
        run = _runner(conv, problem)

        def widening(rows: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
            bias = bias.float() if bias is not None and problem.direction == "forward" else None
            return run(rows.float(), packed, bias).to(dtype)

        return Kernel(
            widening if problem.itemsize == 2 else run,
            lambda weight: conv.pack(weight.detach().float()[:, :, None, None]),
            conv.packing,
            exact_strides=True,
            fused=conv,
            unpacked=_unpacked(conv, problem) if problem.itemsize == 4 else None,
        )


class Gemm(PackingCandidate):
    native = fuses = True

    def __init__(self, variant: str, shared: bool) -> None:
        self.name = f"gemm.{variant}"
        self._shared = shared
        self.directions = DIRECTIONS[: 2 if shared else 3]

    def refusals(self, problem: LinearProblem) -> Iterator[str]:
        return libraries.native_refusals(problem)

    def hopeless(self, problem: LinearProblem, arriving: Layout) -> str:
        outputs = problem.weight[0]
        fills_panels = outputs % _WIDEST_PANEL == 0 or outputs > _MANY_PANELS * _WIDEST_PANEL
        if problem.direction == "forward" and not problem.changing_weights and fills_panels:
            return f"{Adaptive.name} is at least as fast"
        return "" if self._shared else super().hopeless(problem, arriving)

    def _bind(self, problem: LinearProblem) -> Any:
        geometry = _geometry(problem)
        if problem.direction == "grad_weight":
            return NativeGradient("direct", geometry, Schedule(_GRADIENT_ROWS, False), "contiguous")
        return _recipe(self.name, problem).bind("channels_last")

    def workspace(self, problem: LinearProblem) -> int:
        return self._bind(problem).workspace_bytes()

    scratch = workspace

    def prepare(self, problem: LinearProblem, layout: Layout) -> Kernel:
        conv, shape = self._bind(problem), problem.result

        def gradient(grad: Tensor, _: Any, rows: Tensor) -> Tensor:
            return conv.run(_as_image(rows), _as_image(grad)).view(shape)

        if problem.direction == "grad_weight":
            return Kernel(gradient, exact_strides=True, gradient=conv)
        return Kernel(
            _runner(conv, problem),
            lambda weight: conv.pack(weight[:, :, None, None]),
            conv.packing,
            exact_strides=True,
            fused=conv,
            unpacked=_unpacked(conv, problem),
        )


def _geometry(problem: LinearProblem) -> Geometry:
    outputs, inputs = problem.weight[:: -1 if problem.direction == "grad_input" else 1]
    line, one = (1, problem.rows), (1, 1)
    return Geometry(1, inputs, outputs, 1, line, line, one, one, (0, 0), one)


def _recipe(candidate: str, problem: LinearProblem) -> Recipe:
    return Recipe.of(candidate, _geometry(problem), problem.direction == "grad_input", rank=0)


def _runner(conv: NativeConv, problem: LinearProblem) -> Callable[..., Tensor]:
    shape, forward = problem.result, problem.direction == "forward"

    def run(rows: Tensor, packed: Tensor, third: Tensor | None) -> Tensor:
        rows = rows.resolve_neg().contiguous()
        after = new_step(conv.out_channels, third if forward else None)
        parts = [(rows.data_ptr(), conv.in_channels)]
        return conv.launch(parts, None, packed, after, 0, rows.new_empty(shape))

    return run


def _unpacked(conv: NativeConv, problem: LinearProblem) -> Callable[..., Tensor]:
    shape, forward = problem.result, problem.direction == "forward"

    def run(rows: Tensor, weight: Tensor, third: Tensor | None) -> Tensor:
        operands = (_as_image(rows), weight[:, :, None, None], third if forward else None)
        return conv.run_unpacked(*operands).movedim(1, -1).view(shape).detach()

    return run


def _as_image(rows: Tensor) -> Tensor:
    return rows.reshape(1, 1, -1, rows.shape[-1]).movedim(-1, 1)


# In the last two, threads divide the rows, or the output features.
CANDIDATES = [Adaptive(), Gemm("rows", shared=False), Gemm("columns", shared=True)]
