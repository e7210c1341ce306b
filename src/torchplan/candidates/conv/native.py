"""What the candidates on our own kernels share.

Each direction is one of three kernels on a 2-D geometry: a convolution, its transpose, or the
filters' gradient. A 1-D problem is one row, and a 3-D one a sum over the filter's slices.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.conv import slices
from torchplan.candidates.conv.identities import on_one_row
from torchplan.candidates.conv.problem import PLAIN, TRANSPOSED, ConvCandidate, ConvProblem
from torchplan.common.shapes import Layout, Shape
from torchplan.native import extension
from torchplan.native.conv import Geometry, NativeConv, Recipe, Schedule
from torchplan.native.gradient import NativeGradient
from torchplan.nouns.candidate import Kernel
from torchplan.nouns.problem import Direction


def geometry_of(problem: ConvProblem, batch: int | None = None) -> Geometry:
    """From what the direction's kernel reads to what it writes, along the last two axes."""
    problem = problem.in_2d()
    source, target = (problem.large, problem.small)[:: -1 if problem.scatters else 1]
    sizes = (source, target, problem.filter, problem.stride, problem.padding, problem.dilation)
    count = source[0] if batch is None else batch
    return Geometry(count, source[1], target[1], problem.groups, *(each[-2:] for each in sizes))


class NativeCandidate(ConvCandidate):
    ops: tuple[str, ...] = PLAIN + TRANSPOSED
    directions: tuple[Direction, ...] = ("forward", "grad_input", "grad_weight")
    native = fuses = True

    def __init__(self, name: str) -> None:
        self.name = name

    def recipe(self, problem: ConvProblem, geometry: Geometry) -> Recipe:
        return Recipe.of(self.name, geometry, problem.scatters, problem.rank)

    def convolution(self, problem: ConvProblem, geometry: Geometry, layout: Layout) -> NativeConv:
        return self.recipe(problem, geometry).bind(layout)

    def gradient(self, problem: ConvProblem, geometry: Geometry) -> tuple[str, Schedule]:
        """The kernel's name in csrc/python/kernels.cpp, and its schedule."""
        raise NotImplementedError

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        yield from libraries.native_refusals(problem)
        if extension.kernels:
            yield from self.recipe(problem, geometry_of(problem)).refusals

    def _bind(self, problem: ConvProblem, layout: Layout, batch: int | None = None) -> Any:
        geometry = geometry_of(problem, batch)
        if problem.direction != "grad_weight":
            return self.convolution(problem, geometry, layout)
        kernel, schedule = self.gradient(problem, geometry)
        return NativeGradient(kernel, geometry, schedule, layout)

    def _largest(self, problem: ConvProblem) -> Any:
        batch = slices.most_at_once(problem) if problem.rank == 3 else None
        return self._bind(problem, problem.layout, batch)

    def scratch(self, problem: ConvProblem) -> int:
        return self._largest(problem).workspace_bytes()

    def packed_bytes(self, problem: ConvProblem) -> int:
        if problem.direction == "grad_weight":
            return 0
        return self._largest(problem).packed_bytes() * (
            problem.filter[0] if problem.rank == 3 else 1
        )

    def workspace(self, problem: ConvProblem) -> int:
        """With the channels_last copies of what the kernel cannot take as it is."""
        kernel, copies = self._largest(problem), list[Shape]()
        source, target = (problem.large, problem.small)[:: -1 if problem.scatters else 1]
        if problem.direction == "grad_weight":
            copies += [source, target] * (2 if problem.rank == 3 else not kernel.reads_nchw)
        elif problem.layout == "contiguous":
            copies += [source] * (problem.rank == 3 or not kernel.reads_nchw)
            copies += [target] * (problem.rank == 3 or kernel.writes_nhwc)
        return kernel.workspace_bytes() + problem.bytes_of(*copies)

    def prepare(self, problem: ConvProblem, layout: Layout) -> Kernel:
        if problem.rank == 3:
            return slices.kernel(problem, lambda batch: self._bind(problem, "channels_last", batch))
        bound = self._bind(problem, layout)
        if problem.direction == "grad_weight":
            order = 1 if problem.transposed else -1
            kernel = Kernel(
                lambda grad, _, image: bound.run(*(grad, image)[::order]),
                exact_strides=True,
                gradient=bound,
            )
        elif problem.direction == "grad_input":
            kernel = _kernel_of(bound, _unbiased(bound.run), _unbiased(bound.run_unpacked))
        else:
            kernel = _kernel_of(bound, bound.run, bound.run_unpacked)
        return on_one_row(kernel) if problem.rank == 1 else kernel


def _kernel_of(conv: NativeConv, run: Any, unpacked: Any) -> Kernel:
    return Kernel(run, conv.pack, conv.packing, exact_strides=True, fused=conv, unpacked=unpacked)


def _unbiased(run: Any) -> Any:
    def without_bias(grad: Tensor, weight: Tensor, image: Any) -> Tensor:
        return run(grad, weight, None)

    return without_bias
