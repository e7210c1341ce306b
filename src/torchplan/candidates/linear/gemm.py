"""Our GEMM on packed weights. Rows are the pixels of a one-line image under a 1x1 filter."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchplan.candidate import Kernel
from torchplan.candidates import libraries
from torchplan.candidates.linear.problem import LinearProblem, PackingCandidate
from torchplan.native.conv import Blocking, Filters, Geometry, NativeConv, Schedule
from torchplan.native.gradient import NativeGradient
from torchplan.native.pointwise import new_step
from torchplan.problem import DIRECTIONS, Layout

_GRADIENT_ROWS = 128


class Gemm(PackingCandidate):
    native = fuses = True

    def __init__(self, variant: str, shared: bool) -> None:
        self.name = f"gemm.{variant}"
        self._shared = shared
        self.directions = DIRECTIONS[: 2 if shared else 3]

    def refusals(self, problem: LinearProblem) -> Iterator[str]:
        return libraries.native_refusals(problem)

    def hopeless(self, problem: LinearProblem, arriving: Layout) -> str:
        return "" if self._shared else super().hopeless(problem, arriving)

    def _bind(self, problem: LinearProblem) -> Any:
        outputs, inputs = problem.weight[:: -1 if problem.direction == "grad_input" else 1]
        line, one = (1, problem.rows), (1, 1)
        geometry = Geometry(1, inputs, outputs, 1, line, line, one, one, (0, 0), one)
        if problem.direction == "grad_weight":
            return NativeGradient("direct", geometry, Schedule(_GRADIENT_ROWS, False), "contiguous")
        blocking = Blocking.SHARED if self._shared else Blocking.LARGE
        filters = Filters.EXCHANGED if problem.direction == "grad_input" else Filters.AS_THEY_ARE
        return NativeConv("direct", geometry, blocking, "channels_last", filters)

    def workspace(self, problem: LinearProblem) -> int:
        return self._bind(problem).workspace_bytes()

    scratch = workspace

    def prepare(self, problem: LinearProblem, layout: Layout) -> Kernel:
        conv, shape, forward = self._bind(problem), problem.result, problem.direction == "forward"

        def gradient(grad: Tensor, _: Any, rows: Tensor) -> Tensor:
            return conv.run(_as_image(rows), _as_image(grad)).view(shape)

        def run(rows: Tensor, packed: Tensor, third: Tensor | None) -> Tensor:
            rows = rows.resolve_neg().contiguous()
            after = new_step(conv.out_channels, third if forward else None)
            parts = [(rows.data_ptr(), conv.in_channels)]
            return conv.launch(parts, None, packed, after, 0, rows.new_empty(shape))

        def unpacked(rows: Tensor, weight: Tensor, third: Tensor | None) -> Tensor:
            operands = (_as_image(rows), weight[:, :, None, None], third if forward else None)
            return conv.run_unpacked(*operands).movedim(1, -1).view(shape).detach()

        if problem.direction == "grad_weight":
            return Kernel(gradient, exact_strides=True)
        return Kernel(
            run,
            lambda weight: conv.pack(weight[:, :, None, None]),
            conv.packing,
            exact_strides=True,
            fused=conv if forward else None,
            unpacked=unpacked,
        )


def _as_image(rows: Tensor) -> Tensor:
    return rows.reshape(1, 1, -1, rows.shape[-1]).movedim(-1, 1)


# Threads divide the rows, or the output features.
CANDIDATES = [Gemm("rows", shared=False), Gemm("columns", shared=True)]
