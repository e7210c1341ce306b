"""oneDNN, called directly: PyTorch's own size thresholds play no part."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.conv import stock
from torchplan.candidates.conv.identities import Library, Steps, on_one_row
from torchplan.candidates.conv.problem import PLAIN, ConvCandidate, ConvProblem
from torchplan.common.shapes import Layout, Shape
from torchplan.native import private
from torchplan.native.layout import relayout
from torchplan.nouns.candidate import Kernel, needs


def _dense(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()


def _opaque(tensor: Tensor) -> Tensor:
    """PyTorch sends a tensor of oneDNN's own type to oneDNN, whatever its size."""
    return relayout(tensor, "contiguous").to_mkldnn()


class _Reordering(Library):
    """Takes the weights as they are, and lets oneDNN reorder them in every call."""

    layout: Layout

    def workspace(self, problem: ConvProblem) -> int:
        return stock.reorder_workspace(problem)

    def gather(self, image: Tensor, weight: Tensor, bias: Any, steps: Steps) -> Tensor:
        image, weight = relayout(image, self.layout), relayout(weight, self.layout)
        sizes = (steps.padding, steps.stride, steps.dilation, steps.groups)
        return torch.mkldnn_convolution(image, weight, _dense(bias), *sizes)


class Plain(_Reordering):
    name = "onednn.plain"
    layout = "contiguous"

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        yield from libraries.onednn_refusals(problem)
        yield from _output_padding_refusals(problem)
        if problem.transposed and problem.direction == "forward":
            yield from needs("dtype", "float32", problem.dtype)

    def scatter(
        self, image: Tensor, weight: Tensor, bias: Any, steps: Steps, extra: Shape
    ) -> Tensor:
        weight, sizes = relayout(weight, self.layout), (*steps[:3], True, extra, steps.groups)
        return torch.convolution(_opaque(image), weight, _dense(bias), *sizes).to_dense()

    def run(self, problem: ConvProblem, *operands: Any) -> Tensor:
        if problem.direction == "forward":
            return super().run(problem, *operands)
        grad_output, weight, image = operands
        weight = relayout(weight, self.layout)
        return stock.backward(problem, _opaque(grad_output), weight, _opaque(image)).to_dense()


class ChannelsLast(_Reordering):
    name = "onednn.channels_last"
    layout = "channels_last"

    def workspace(self, problem: ConvProblem) -> int:
        return super().workspace(problem) + problem.bytes_of(problem.weight)

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        refusals = [*libraries.onednn_refusals(problem), *_output_padding_refusals(problem)]
        yield from refusals
        if stock.overflows_in_channels_last(problem):
            yield "oneDNN corrupts memory on a strided 1x1 filter with fewer than 16 channels"
        direct = problem.direction == "forward" and not problem.transposed
        if not (refusals or direct) and stock.backend_of(problem) != "onednn":
            yield "can be reached only at sizes that stock PyTorch gives to oneDNN"

    def scatter(
        self, image: Tensor, weight: Tensor, bias: Any, steps: Steps, extra: Shape
    ) -> Tensor:
        image, weight = relayout(image, self.layout), relayout(weight, self.layout)
        return torch.convolution(image, weight, _dense(bias), *steps[:3], True, extra, steps.groups)

    def run(self, problem: ConvProblem, *operands: Any) -> Tensor:
        if problem.direction == "forward":
            return super().run(problem, *operands)
        return stock.backward(problem, *(relayout(each, self.layout) for each in operands))


def _output_padding_refusals(problem: ConvProblem) -> Iterator[str]:
    if any(map(int.__ge__, problem.output_padding, problem.stride)):
        yield f"needs output padding below the stride, got {max(problem.output_padding)}"


class Prepacked(ConvCandidate):
    name = "onednn.prepacked"
    ops: tuple[str, ...] = PLAIN

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        operators = (private.onednn_pack_conv, private.onednn_packed_conv)
        return libraries.onednn_refusals(problem, *operators)

    def workspace(self, problem: ConvProblem) -> int:
        return max(map(problem.bytes_of, (problem.input, problem.output)))

    def packed_bytes(self, problem: ConvProblem) -> int:
        return problem.bytes_of((-(-problem.weight[0] // 16) * 16, *problem.weight[1:]))

    def prepare(self, problem: ConvProblem, layout: Layout) -> Kernel:
        if problem.rank == 1:
            return on_one_row(self.prepare(problem.in_2d(), layout))
        sizes = (problem.padding, problem.stride, problem.dilation, problem.groups)

        def pack(weight: Tensor) -> Tensor:
            return private.onednn_pack_conv(weight.detach().contiguous(), *sizes, problem.input)

        def run(image: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
            image = relayout(image, "channels_last")
            return private.onednn_packed_conv(image, packed, _dense(bias), *sizes, "none", [], "")

        # Weights packed for one image size are right for any: oneDNN reorders them if it must.
        return Kernel(run, pack, f"{self.name}/{problem.dtype}/{problem.groups}")


class PostOps(Prepacked):
    """A name that plans and pins may have. The calls after it are one pass of the executor's."""

    name = "onednn.post_ops"
    ops = ("conv2d",)

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        return f"it is {Prepacked.name}"


CANDIDATES = [Plain(), ChannelsLast(), Prepacked(), PostOps()]
