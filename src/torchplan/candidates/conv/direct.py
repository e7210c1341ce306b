"""Our GEMM microkernel straight on the pixels, for filters of any shape."""

from collections.abc import Iterator
from typing import Any

import msgspec
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.conv.native import NativeCandidate
from torchplan.candidates.conv.problem import ConvCandidate, ConvProblem, needs_ones
from torchplan.common.shapes import Layout
from torchplan.native.conv import Geometry, Schedule
from torchplan.nouns.candidate import Kernel

_GRADIENT_PIXELS = 128
_FEW_OUTPUTS = 4


class Direct(NativeCandidate):
    def __init__(self, variant: str, shared: bool) -> None:
        self.name = f"direct.{variant}"
        self.directions = self.directions[:2] if shared else self.directions

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        outputs = problem.result[0 if problem.direction == "grad_weight" else 1] // problem.groups
        return "its vectors run along a group's output channels" if outputs < 2 else ""

    def gradient(self, problem: ConvProblem, geometry: Geometry) -> tuple[str, Schedule]:
        return "direct", Schedule(_GRADIENT_PIXELS, shared=False)


class FewOutputs(ConvCandidate):
    """Fills the vectors by making each column of a filter an output, and adds those up shifted."""

    name = "direct.columns"
    ops = ("conv2d",)
    native = True
    _inner = Direct("pixels", shared=False)

    def _by_columns(self, problem: ConvProblem) -> ConvProblem:
        """For one image."""
        outputs, inputs, height, width = problem.weight
        sizes = {"input": (1, *problem.input[1:]), "weight": (width * outputs, inputs, height, 1)}
        return msgspec.structs.replace(problem, bias=False, **sizes)

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        yield from libraries.native_refusals(problem)
        yield from needs_ones(problem, "stride", "groups")

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        few = problem.weight[0] <= _FEW_OUTPUTS and problem.filter[1] > 1
        return "" if few else "it is for a few output channels under a wide filter"

    def workspace(self, problem: ConvProblem) -> int:
        inner = self._by_columns(problem)
        copy = [problem.output] * (problem.layout != "contiguous")
        return self._inner.workspace(inner) + problem.bytes_of(inner.output, *copy)

    def scratch(self, problem: ConvProblem) -> int:
        return self._inner.scratch(self._by_columns(problem))

    def packed_bytes(self, problem: ConvProblem) -> int:
        return self._inner.packed_bytes(self._by_columns(problem))

    def prepare(self, problem: ConvProblem, layout: Layout) -> Kernel:
        inner = self._inner.prepare(self._by_columns(problem), "contiguous")
        (_, outputs, height, width), gap = problem.output, problem.dilation[1]

        def pack(weight: Tensor) -> Tensor:
            assert inner.pack
            return inner.pack(weight.movedim(3, 0).flatten(0, 1).unsqueeze(3))

        def run(images: Tensor, packed: Tensor, bias: Any) -> Tensor:
            result = images.new_zeros(problem.output)
            for image, total in zip(images.split(1), result, strict=True):
                columns = inner.run(image, packed, None).view(
                    problem.filter[1], outputs, height, -1
                )
                for at, column in enumerate(columns):
                    total.add_(column[..., at * gap : at * gap + width])
                del columns, column
            return result if bias is None else result.add_(bias.view(-1, 1, 1))

        return Kernel(run, pack, f"{inner.packing}/columns")


# Threads divide the pixels, or the output channels.
CANDIDATES = [Direct("pixels", shared=False), Direct("channels", shared=True), FewOutputs()]
