"""The batch norms that PyTorch ships."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.batch_norm.problem import BatchNormProblem
from torchplan.common.shapes import Layout
from torchplan.native.layout import relayout
from torchplan.nouns.candidate import SAME_AS_STOCK, STOCK, Candidate
from torchplan.nouns.problem import Direction

_CUDNN_BATCH = {True: 880_801, False: 65_535}  # the most, in training and out of it


class _Backend(Candidate[BatchNormProblem]):
    ops = ("batch_norm",)
    directions: tuple[Direction, ...] = ("forward", "backward")


def _arguments(problem: BatchNormProblem, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Those of ATen's operators, after the input."""
    # ATen's backward pass on the CPU misreads a weight with gaps.
    affine = (None if each is None else each.contiguous() for each in operands[1:3])
    return *affine, *operands[3:5], problem.training, *operands[5:]


def call(operands: tuple[Any, ...], training: bool) -> Tensor:
    arguments: Any = (*operands[:5], training, *operands[5:], torch.backends.cudnn.enabled)
    return torch.batch_norm(*arguments)


def _copies(problem: BatchNormProblem) -> int:
    return 2 * problem.itemsize * math.prod(problem.input)


class Stock(_Backend):
    name = STOCK

    def backend(self, problem: BatchNormProblem) -> str:
        if len(problem.input) > 2 and not any(Cudnn().refusals(problem)):
            return Cudnn.name
        return "aten.plain" if problem.layout == "contiguous" else "aten.channels_last"

    def run(self, problem: BatchNormProblem, *operands: Any) -> Tensor:
        return call(operands, problem.training)


class Aten(_Backend):
    def __init__(self, variant: str, layout: Layout) -> None:
        self.name, self._layout = f"aten.{variant}", layout

    def refusals(self, problem: BatchNormProblem) -> Iterator[str]:
        if self._layout == "channels_last" and len(problem.input) not in (4, 5):
            yield f"needs a 4-D or 5-D input, got {len(problem.input)}-D"

    def hopeless(self, problem: BatchNormProblem, arriving: Layout) -> str:
        return (
            SAME_AS_STOCK if Stock().backend(replace(problem, layout=arriving)) == self.name else ""
        )

    def workspace(self, problem: BatchNormProblem) -> int:
        return 0 if problem.layout == self._layout else _copies(problem)

    def run(self, problem: BatchNormProblem, *operands: Any) -> Tensor:
        image = relayout(operands[0], self._layout)
        return torch.native_batch_norm(image, *_arguments(problem, operands))[0]


class Onednn(_Backend):
    name = "onednn"
    directions = ("forward",)

    def refusals(self, problem: BatchNormProblem) -> Iterator[str]:
        yield from libraries.onednn_refusals(problem)
        if not problem.affine:
            yield "needs a weight and a bias"
        if problem.dtype != "float32" and not problem.mixed:
            yield f"needs float32 parameters, got {problem.dtype}"
        if len(problem.input) not in (4, 5):
            yield f"needs a 4-D or 5-D input, got {len(problem.input)}-D"
        if problem.training:  # its backward pass can corrupt memory
            yield "needs eval mode"

    def workspace(self, problem: BatchNormProblem) -> int:
        return _copies(problem)

    def run(self, problem: BatchNormProblem, *operands: Any) -> Tensor:
        image = operands[0].contiguous().to_mkldnn()
        return torch.native_batch_norm(image, *_arguments(problem, operands))[0].to_dense()


class Cudnn(_Backend):
    name = "cudnn"

    def refusals(self, problem: BatchNormProblem) -> Iterator[str]:
        yield from libraries.cudnn_refusals(problem)
        if not problem.affine:
            yield "needs a weight and a bias"
        if problem.dtype == "bfloat16":
            yield "needs dtype float16, float32 or float64, got bfloat16"
        if problem.dtype == "float16" and not problem.mixed:
            yield "needs float32 parameters, got float16"
        if problem.input[0] > (most := _CUDNN_BATCH[problem.training]):
            yield f"needs a batch of at most {most}, got {problem.input[0]}"
        if math.prod(problem.input) >= 2**31:
            yield f"needs fewer than 2^31 elements, got {math.prod(problem.input)}"

    def hopeless(self, problem: BatchNormProblem, arriving: Layout) -> str:
        return SAME_AS_STOCK if Stock().backend(problem) == self.name else ""

    def run(self, problem: BatchNormProblem, *operands: Any) -> Tensor:
        """Rows become images of one pixel. Stock PyTorch keeps them from cuDNN."""
        image, rows = relayout(operands[0], problem.layout), len(problem.input) == 2
        image = image.unsqueeze(2) if rows else image
        result = torch.cudnn_batch_norm(image, *_arguments(problem, operands))[0]
        return result.squeeze(2) if rows else result


CANDIDATES: list[Candidate[BatchNormProblem]] = [
    Stock(),
    Cudnn(),
    Aten("plain", "contiguous"),
    Aten("channels_last", "channels_last"),
    Onednn(),
]
