"""Twins of our main candidates on the AVX2 kernels, for processors that run AVX-512 too.

Vectors run along output channels, so a layer with 8, 24 or 40 leaves part of a wide one empty. On
Zen 4 a twin is then 10 to 30% faster, and on multiples of 16 it is mostly slower.
"""

from collections.abc import Iterator
from typing import Any

from torchplan.candidates.conv.native import NativeCandidate
from torchplan.candidates.conv.problem import ConvProblem
from torchplan.candidates.linear.gemm import Gemm
from torchplan.candidates.linear.problem import LinearProblem
from torchplan.common.shapes import Layout
from torchplan.native import extension
from torchplan.native.conv import Geometry, NativeConv
from torchplan.nouns.candidate import TWIN, Candidate, needs
from torchplan.nouns.problem import Direction

_CONVOLUTIONS = ("depthwise", "direct.pixels", "direct.channels", "winograd.f4.small")
_PRODUCTS = ("gemm.rows",)
_WIDE_LANES = 16


class Twin(Candidate[Any]):
    directions: tuple[Direction, ...] = ("forward",)
    native = fuses = True

    def __init__(self, original: Any) -> None:
        self.name, self._original = TWIN + original.name, original

    def refusals(self, problem: Any) -> Iterator[str]:
        if extension.kernels:
            yield from needs("the kernels in use to be", "avx512", extension.kernels.isa)
        yield from self._original.refusals(problem)

    def uses(self, problem: Any) -> tuple[str, ...]:
        return self.name, self._original.name

    def hopeless(self, problem: Any, arriving: Layout) -> str:
        if self._width(problem) % _WIDE_LANES == 0:
            return "the output's channels fill whole AVX-512 vectors"
        return self._original.hopeless(problem, arriving)

    def _width(self, problem: Any) -> int:
        """The channels that the vectors run along."""
        return problem.weight[0]


class ConvTwin(Twin, NativeCandidate):
    ops = ("conv2d",)

    def _width(self, problem: ConvProblem) -> int:
        return problem.weight[0] // (1 if self._original.name == "depthwise" else problem.groups)

    def convolution(self, problem: ConvProblem, geometry: Geometry, layout: Layout) -> NativeConv:
        return _on_avx2(self._original.convolution(problem, geometry, layout))


class GemmTwin(Twin, Gemm):
    def _bind(self, problem: LinearProblem) -> NativeConv:
        return _on_avx2(self._original._bind(problem))


def _on_avx2(conv: NativeConv) -> NativeConv:
    arguments = (conv.kernel, conv.geometry, conv.schedule, conv._layout, conv.filters)
    return NativeConv(*arguments, extension.kernel_sets["avx2"])


def twins(op: str, candidates: list[Candidate[Any]]) -> list[Candidate[Any]]:
    kinds = dict.fromkeys(_CONVOLUTIONS, ConvTwin) | dict.fromkeys(_PRODUCTS, GemmTwin)
    return [kind(it) for it in candidates if (kind := kinds.get(it.name)) and op in kind.ops]
