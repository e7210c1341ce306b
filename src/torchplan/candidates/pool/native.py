"""Our pooling kernels, with vectors along channels or along rows."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.pool.problem import PoolProblem
from torchplan.common.shapes import Layout
from torchplan.native.conv import Geometry
from torchplan.native.pool import NativePool, Pooling, pool, unpool
from torchplan.nouns.candidate import Candidate, Kernel

_WIDE = 8  # outputs in a row, from which NCHW is pooled as it lies


class Windows(Candidate[PoolProblem]):
    name = "simd.windows"
    ops = ("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d")
    native = True

    def refusals(self, problem: PoolProblem) -> Iterator[str]:
        yield from libraries.native_refusals(problem)
        if problem.indices:
            yield "cannot return indices"
        yield from problem.uneven_windows()

    def workspace(self, problem: PoolProblem) -> int:
        if problem.layout == "contiguous" and problem.output[3] < _WIDE:
            return problem.bytes_of(problem.input, problem.output)
        return 8 * torch.get_num_threads() * (problem.input[3] + 256)

    def prepare(self, problem: PoolProblem, layout: Layout) -> Kernel:
        geometry = _geometry(problem)
        how = Pooling(problem.style == "max", problem.count_include_pad, problem.divisor or 0)
        wide = problem.output[3] >= _WIDE

        def run(image: Tensor) -> Tensor:
            by_rows = wide and image.is_contiguous()
            return pool(geometry, how, "contiguous" if by_rows else "channels_last", image)

        return Kernel(run, pooling=NativePool(geometry, how, bool(problem.size)))


class Scatter(Candidate[PoolProblem]):
    name = "simd.scatter"
    ops = ("max_pool2d", "adaptive_max_pool2d", "fractional_max_pool2d")
    directions = ("grad_input",)
    native = True

    def refusals(self, problem: PoolProblem) -> Iterator[str]:
        return libraries.native_refusals(problem)

    def prepare(self, problem: PoolProblem, layout: Layout) -> Kernel:
        return Kernel(functools.partial(unpool, _geometry(problem), layout), exact_strides=True)


def _geometry(problem: PoolProblem) -> Geometry:
    batch, channels, *sides = problem.input
    windows = (problem.kernel, problem.stride, problem.padding, problem.dilation)
    if problem.size:
        size = tuple(map(int.__floordiv__, sides, problem.size))
        windows = (size, size, (0, 0), (1, 1))
    return Geometry(batch, channels, channels, 1, tuple(sides), problem.output[2:], *windows)
