"""Convolution a piece at a time, and two ways to do a piece: stock PyTorch, and a matrix product.

A piece is a box of the small tensor, over which the filter's windows stand, with the padded window
of the large tensor that those cover.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.conv import aten, stock
from torchplan.candidates.conv.problem import (
    PLAIN,
    TRANSPOSED,
    ConvCandidate,
    ConvProblem,
    needs_ones,
)
from torchplan.candidates.conv.windows import overlaps, pieces, window
from torchplan.common.shapes import Layout, Shape

_FEW_OVERLAPS, _MOST_OVERLAPS = 4, 64

_MOST_LAUNCHES = 64  # on a GPU, for a candidate to be worth timing


def _piece(problem: ConvProblem, box: Shape) -> ConvProblem:
    """The plain, unpadded problem for a box of images and positions."""
    axes = zip(box[1:], problem.stride, problem.reach, strict=True)
    gathers = "grad_weight" if problem.direction == "grad_weight" else "forward"
    return msgspec.structs.replace(
        problem,
        op=PLAIN[problem.rank - 1],
        direction="grad_input" if problem.scatters else gathers,
        input=(box[0], problem.large[1], *((n - 1) * step + reach for n, step, reach in axes)),
        bias=False,
        padding=(0,) * problem.rank,
        output_padding=(),
    )


class _Piecewise(ConvCandidate):
    ops = PLAIN + TRANSPOSED
    directions = ("forward", "grad_input", "grad_weight")

    def box(self, problem: ConvProblem) -> Shape:
        raise NotImplementedError

    def solve(self, piece: ConvProblem, *operands: Any) -> Tensor:
        raise NotImplementedError

    def run(self, problem: ConvProblem, *operands: Any) -> Tensor:
        first, weight, third = operands
        sizes, box = (problem.small[0], *problem.small[2:]), self.box(problem)
        result = None
        for (image, *starts), lengths in pieces(sizes, box):
            piece, images = _piece(problem, lengths), slice(image, image + lengths[0])
            corner = [
                at * s - pad
                for at, s, pad in zip(starts, problem.stride, problem.padding, strict=True)
            ]
            of_small = overlaps(starts, lengths[1:], sizes[1:])[0]
            if problem.direction == "grad_weight":
                small, large = (third, first) if problem.transposed else (first, third)
                patch = window(large[images], corner, piece.input[2:])
                part = self.solve(piece, small[images][of_small], weight, patch)
                result = part.to(_summing(part)) if result is None else result.add_(part)
            elif problem.scatters:
                part = self.solve(piece, first[images][of_small], weight, None)
                if part.shape == problem.result and not any(corner) and box == sizes:
                    result = part
                else:
                    result = first.new_zeros(problem.result) if result is None else result
                    of_large, of_part = overlaps(corner, piece.input[2:], problem.large[2:])
                    result[images][of_large].add_(part[of_part])
            else:
                part = self.solve(
                    piece, window(first[images], corner, piece.input[2:]), weight, None
                )
                if box == sizes:
                    result = part
                else:
                    result = first.new_empty(problem.result) if result is None else result
                    result[images][of_small] = part
            del part
        assert result is not None
        if problem.direction == "forward" and third is not None:
            result += third.view(-1, *[1] * problem.rank)
        return result.to(first.dtype)


def _summing(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _inner(piece: ConvProblem, most: int | None) -> ConvCandidate:
    """oneDNN copies the weights, which no smaller piece makes up for."""
    heavy = most is not None and piece.device == "cpu" and piece.bytes_of(piece.weight) > most // 2
    return aten.Im2col() if heavy else stock.Stock()


def _need(piece: ConvProblem, most: int | None) -> int:
    sums = [piece.weight] * (piece.direction == "grad_weight")
    inner = _inner(piece, most)
    reorders = inner.name == "torch" and piece.device == "cpu"
    own = max(inner.workspace(piece), stock.reorder_workspace(piece) if reorders else 0)
    return own + piece.bytes_of(piece.input, piece.output, *sums)


@functools.lru_cache(maxsize=256)
def _box(problem: ConvProblem, most: int | None, threads: int) -> Shape:
    """Halves the batch, and then the longest side, until a piece fits. Stock goes by `threads`."""
    box = [problem.small[0], *problem.small[2:]]
    while max(box) > 1:
        if most is not None and _need(_piece(problem, tuple(box)), most) <= most:
            break
        axis = 0 if box[0] > 1 else box.index(max(box))
        box[axis] = -(-box[axis] // 2)
        if most is None:
            break
    return tuple(box)


class Chunked(_Piecewise):
    """Pieces that need at most `most` bytes where that can be, or without it, two halves."""

    def __init__(self, variant: str, most: int | None) -> None:
        self.name, self._most = f"chunked.{variant}", most

    def box(self, problem: ConvProblem) -> Shape:
        most = self._most
        if most is not None and problem.direction == "grad_weight":
            most += problem.bytes_of(problem.weight)
        return _box(problem, most, torch.get_num_threads())

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        if self._most is None and problem.device == "cuda":  # where a size may fall off a cliff
            return ""
        if self._most is None or stock.Stock().workspace(problem) <= 8 * self._most:
            return "it only saves memory"
        sizes = zip((problem.small[0], *problem.small[2:]), self.box(problem), strict=True)
        pieces = math.prod(-(-size // each) for size, each in sizes)
        return f"it needs {pieces} launches" * (
            problem.device == "cuda" and pieces > _MOST_LAUNCHES
        )

    def workspace(self, problem: ConvProblem) -> int:
        box = self.box(problem)
        need = _need(piece := _piece(problem, box), self._most)
        if problem.direction == "grad_weight":
            return need
        if box[1:] == problem.small[2:] and not problem.scatters:
            need -= stock.unwritten(problem, box[0] + problem.small[0] % box[0])
            as_it_is = piece.input[2:] == problem.large[2:] and not any(problem.padding)
            need -= problem.bytes_of(piece.input) * as_it_is
        return max(need, problem.bytes_of(problem.result) * (problem.layout != "contiguous"))

    def uses(self, problem: ConvProblem) -> tuple[str, ...]:
        piece = _piece(problem, self.box(problem))
        return _inner(piece, self._most).uses(piece)

    def work(self, problem: ConvProblem) -> float:
        piece = _piece(problem, self.box(problem))
        return _inner(piece, self._most).work(piece) * problem.work() / piece.work()

    def is_deterministic(self, problem: ConvProblem) -> bool:
        return stock.Stock().is_deterministic(_piece(problem, self.box(problem)))

    def solve(self, piece: ConvProblem, *operands: Any) -> Tensor:
        first, weight, third = operands
        if piece.direction == "grad_input":  # only its sizes are read
            third = first.new_empty(1).expand(piece.input)
        return _inner(piece, self._most).prepare(piece, piece.layout).run(first, weight, third)


class Patches(_Piecewise):
    """For filters that overlap little or not at all: 1x1, patch embeddings, and upsampling."""

    name = "gemm.patches"

    def _blocks(self, problem: ConvProblem) -> list[range]:
        """The first taps of runs that do not overlap themselves."""
        return [range(0, k, s) for k, s in zip(problem.filter, problem.stride, strict=True)]

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        yield from libraries.matmul_refusals(problem, "conv")
        yield from needs_ones(problem, "dilation")
        if (count := math.prod(map(len, self._blocks(problem)))) > _MOST_OVERLAPS:
            yield f"needs at most {_MOST_OVERLAPS} windows on an element, got {count}"

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        overlapping = math.prod(map(len, self._blocks(problem))) > _FEW_OVERLAPS
        if overlapping and not (problem.scatters and problem.rank == 1):
            return "its windows overlap, which makes it im2col"
        return (
            "it makes a product for each channel" if problem.weight[1] == 1 < problem.groups else ""
        )

    def box(self, problem: ConvProblem) -> Shape:
        return (problem.small[0], *problem.small[2:])

    def workspace(self, problem: ConvProblem) -> int:
        piece = _piece(problem, self.box(problem))
        unfolded = problem.groups * piece.unfolded_bytes(problem.small[0])
        in_place = {*problem.filter, *problem.stride} == {1} and problem.layout == "contiguous"
        copies = [piece.input] * (any(problem.padding) or problem.scatters)
        copies += [problem.small, problem.large] * (problem.direction == "grad_weight")
        copies += [problem.result] * (problem.layout == "channels_last")
        product = unfolded + stock.blas_workspace(problem)
        return product * (problem.scatters or not in_place) + problem.bytes_of(*copies)

    def solve(self, piece: ConvProblem, *operands: Any) -> Tensor:
        first, weight, third = operands
        if piece.direction == "grad_weight":
            small = first.flatten(2).unflatten(1, (piece.groups, -1))
            return torch.einsum("ngkp,ngdp->gkd", small, _columns(piece, third)).reshape(
                piece.weight
            )
        matrix = weight.reshape(piece.groups, piece.weight[0] // piece.groups, -1)
        if piece.direction == "forward":
            return (matrix @ _columns(piece, first)).view(piece.output)
        small = first.flatten(2).unflatten(1, (piece.groups, -1))
        long = piece.filter[-1] >= 8  # then taps lie innermost, for the additions that follow
        columns = (small.mT @ matrix).mT if long else matrix.mT @ small
        columns = columns.unflatten(3, piece.output[2:]).unflatten(2, piece.weight[1:])
        result, rank = first.new_zeros(piece.input), piece.rank
        patches = _patches(piece, result)
        for firsts in itertools.product(*self._blocks(piece)):
            taps = (slice(at, at + step) for at, step in zip(firsts, piece.stride, strict=True))
            block: Any = (..., *taps, *[slice(None)] * rank)
            patches[block].add_(columns[block])
        return result


def _patches(piece: ConvProblem, image: Tensor) -> Tensor:
    """A view: [image][group][channel][taps...][positions...]."""
    for axis, (taps, step) in enumerate(zip(piece.filter, piece.stride, strict=True), 2):
        image = image.unfold(axis, taps, step)
    spatial = tuple(range(2, 2 + piece.rank))
    return image.movedim(spatial, tuple(range(-piece.rank, 0))).unflatten(1, (piece.groups, -1))


def _columns(piece: ConvProblem, image: Tensor) -> Tensor:
    return _patches(piece, image).flatten(3 + piece.rank).flatten(2, -2)


CANDIDATES = [
    Patches(),
    Chunked("large", 32 << 20),
    Chunked("small", 1 << 20),
    Chunked("halves", None),
]
