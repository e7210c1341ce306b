"""Convolution by FFT, in overlapping blocks, a few at a time, so that memory is bounded.

Everything is a correlation at stride 1. A stride is outputs left out, or zeros put between inputs.

    spectra of blocks    [block][group][channel][frequency]
    spectra of filters   [group][frequency][source channel][target channel], or with one source
                         channel in a group, [group][target channel][frequency]
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.conv import stock
from torchplan.candidates.conv.problem import PLAIN, TRANSPOSED, ConvCandidate, ConvProblem
from torchplan.candidates.conv.windows import overlap, overlaps, pieces, window
from torchplan.common.shapes import Layout, Shape
from torchplan.nouns.candidate import Kernel

_LENGTHS = sorted(odd << twos for odd in (1, 3, 5, 9, 15) for twos in range(1, 26))
_FEWEST_TAPS = 16
_MOST_SPECTRA = 512 << 20  # bytes, of the filters
_TABLES = 128 << 10  # bytes that the library takes itself, beside a small share of the data
# Costs, in the operations that a direct kernel would do in the same time.
_PER_ELEMENT, _PER_LEVEL, _PER_PRODUCT, _PER_BYTE = 150, 12, 24, 8


class _Blocks(NamedTuple):
    size: Shape  # of a transform
    step: Shape  # the outputs that one gives
    slab: Shape  # how many images, and blocks along each axis, are worked on at once
    cost: float


class _Sides(NamedTuple):
    """The correlation that a problem comes to."""

    sources: int  # channels, in all groups
    targets: int
    padding: Shape
    outputs: Shape
    spare: Shape  # zeros at both ends of the padded source, which one transform can share


def _sides(problem: ConvProblem) -> _Sides:
    axes = zip(problem.small[2:], problem.stride, strict=True)
    spread = tuple((n - 1) * step + 1 for n, step in axes)
    channels, padding = (problem.large[1], problem.small[1]), problem.padding
    inputs, outputs = problem.large[2:], spread
    if problem.scatters:
        padding = tuple(r - 1 - pad for r, pad in zip(problem.reach, padding, strict=True))
        channels, inputs, outputs = channels[::-1], outputs, inputs
    ends = zip(padding, outputs, problem.reach, inputs, strict=True)
    spare = tuple(max(min(pad, out + r - 1 - pad - n), 0) for pad, out, r, n in ends)
    return _Sides(*channels, padding, outputs, spare)


def _meets(large: int, small: int, taps: int, stride: int, padding: int, dilation: int) -> bool:
    runs = (overlap(padding - tap * dilation, large, small, stride)[0] for tap in range(taps))
    return any(run.stop > run.start for run in runs)


def _spectra_bytes(problem: ConvProblem, size: Shape) -> int:
    return 2 * problem.bytes_of((*problem.weight[:2], *size[:-1], size[-1] // 2 + 1))


def _block_bytes(problem: ConvProblem, size: Shape) -> int:
    """At its fullest, a block has four forms of one side's channels, or two of each."""
    return 4 * problem.bytes_of((max(problem.large[1], problem.small[1]), *size))


@functools.lru_cache(maxsize=256)
def _blocks(problem: ConvProblem, most_bytes: int) -> _Blocks:
    sides, images = _sides(problem), problem.input[0]

    def along(outputs: int, reach: int, spare: int) -> list[tuple[int, int]]:
        whole = next(n for n in _LENGTHS if n >= max(outputs + reach - 1 - spare, outputs, reach))
        shorter = [n for n in _LENGTHS if 1.2 * reach <= n < min(whole, 64 * reach)]
        thinned = shorter[:: problem.rank**2 // 3 + 1]
        return [(n, n - reach + 1) for n in thinned] + [
            (1 if outputs == reach == 1 else whole, outputs)
        ]

    def plan(size: Shape, step: Shape) -> _Blocks:
        counts = [images, *(-(-n // each) for n, each in zip(sides.outputs, step, strict=True))]
        room, slab = max(most_bytes // _block_bytes(problem, size), 1), list[int]()
        for count in reversed(counts):
            slab.insert(0, -(-count // -(-count // room)))
            room = max(room // slab[0], 1)
        elements, blocks = math.prod(size), math.prod(counts)
        transform = elements * (_PER_ELEMENT + _PER_LEVEL * math.log2(elements))
        filters = problem.weight[0] * problem.weight[1]
        cost = blocks * (
            (sides.sources + sides.targets) * transform + filters * elements * _PER_PRODUCT / 2
        )
        cost += _PER_BYTE * _spectra_bytes(problem, size) * blocks / math.prod(slab)
        renewed = problem.packs_in_each_call or problem.direction == "grad_weight"
        excess = max(
            _block_bytes(problem, size) / most_bytes, _spectra_bytes(problem, size) / most_bytes / 4
        )
        return _Blocks(
            size, step, tuple(slab), (cost + filters * transform * renewed) * max(excess, 1)
        )

    options = itertools.product(*map(along, sides.outputs, problem.reach, sides.spare))
    return min((plan(*zip(*axes, strict=True)) for axes in options), key=lambda it: it.cost)


class _Transformer:
    def __init__(self, problem: ConvProblem, blocks: _Blocks) -> None:
        self._problem, self._blocks, self._sides = problem, blocks, _sides(problem)
        self._axes = tuple(range(-problem.rank, 0))
        self._frequencies = (*blocks.size[:-1], blocks.size[-1] // 2 + 1)
        self._taps: Any = (..., *map(slice, itertools.repeat(0), problem.reach, problem.dilation))

    def _slabs(self) -> Iterator[tuple[slice, Shape, Shape]]:
        """Some images, where their outputs start, and how many blocks there are along each axis."""
        step = self._blocks.step
        counts = (-(-n // each) for n, each in zip(self._sides.outputs, step, strict=True))
        for (image, *firsts), (images, *some) in pieces(
            (self._problem.input[0], *counts), self._blocks.slab
        ):
            yield slice(image, image + images), tuple(map(int.__mul__, firsts, step)), tuple(some)

    def _spectra(
        self, tensor: Tensor, starts: Any, counts: Shape, sizes: Shape, strides: Shape
    ) -> Tensor:
        """Of blocks of `sizes`, padded to the transform's."""
        size, step = self._blocks[:2]
        lengths = [(n - 1) * s + each for n, s, each in zip(counts, step, sizes, strict=True)]
        blocks = window(tensor, starts, lengths, strides)
        for axis, (length, gap) in enumerate(zip(sizes, step, strict=True), 2):
            blocks = blocks.unfold(axis, length, gap)
        spectra = torch.fft.rfftn(blocks.movedim(1, 1 + len(size)), size, self._axes)
        return spectra.reshape(
            len(tensor) * math.prod(counts), self._problem.groups, -1, math.prod(self._frequencies)
        )

    def _source_spectra(self, source: Tensor, starts: Shape, counts: Shape) -> Tensor:
        corner = tuple(map(int.__sub__, starts, self._sides.padding))
        strides = self._problem.stride if self._problem.scatters else ()
        return self._spectra(source, corner, counts, self._blocks.size, strides)

    def pack(self, weight: Tensor) -> Tensor:
        problem = self._problem
        filters = weight.detach().unflatten(0, (problem.groups, -1))
        if problem.scatters:
            filters = filters.transpose(1, 2).flip(self._axes)
        groups, targets, sources = filters.shape[:3]
        count = math.prod(self._frequencies)
        shape = (groups, targets, count) if sources == 1 else (groups, count, sources, targets)
        # In torch 2.11, a package misreads a complex dtype that is given as an argument.
        packed = torch.view_as_complex(weight.new_empty(*shape, 2))
        padded = weight.new_zeros(groups, sources, *self._blocks.size)
        for target in range(targets):  # one at a time, to take no more memory than a call
            padded[self._taps] = filters[:, target]
            spectra = torch.fft.rfftn(padded, dim=self._axes).flatten(2).conj()
            (packed[:, target, None] if sources == 1 else packed[..., target].mT).copy_(spectra)
        return packed

    def run(self, first: Tensor, packed: Tensor, third: Any) -> Tensor:
        problem, (size, step, *_) = self._problem, self._blocks
        result, rank = first.new_empty(problem.result), problem.rank
        for images, starts, counts in self._slabs():
            blocks = self._source_spectra(first[images], starts, counts)
            if packed.dim() == 3:
                blocks = blocks.mul_(packed) if packed.shape[1] == 1 else blocks * packed
            else:
                blocks = blocks.permute(1, 3, 0, 2).contiguous()
                blocks = (blocks @ packed).permute(2, 0, 3, 1).contiguous()
            blocks = blocks.reshape(-1, *counts, problem.result[1], *self._frequencies)
            blocks = torch.fft.irfftn(blocks, size, self._axes)[(..., *map(slice, step))]
            order = [at for axis in range(1, rank + 1) for at in (axis, axis + rank + 1)]
            lengths = tuple(map(int.__mul__, counts, step))
            blocks = blocks.permute(0, rank + 1, *order).reshape(-1, problem.result[1], *lengths)
            strides = () if problem.scatters else problem.stride
            of_result, of_blocks = overlaps(starts, lengths, problem.result[2:], strides)
            result[images][of_result] = blocks[of_blocks]
            del blocks
        if problem.direction == "forward" and third is not None:
            result += third.view(-1, *[1] * rank)
        return result

    def gradient(self, grad: Tensor, _: Any, image: Tensor) -> Tensor:
        problem, total = self._problem, None
        small, large = (image, grad) if problem.transposed else (grad, image)
        for images, starts, counts in self._slabs():
            inputs = self._source_spectra(large[images], starts, counts)
            grads = self._spectra(small[images], starts, counts, self._blocks.step, problem.stride)
            if problem.weight[1] == 1:
                part = grads.conj_physical_().mul_(inputs).sum(0)
            else:
                left = grads.conj_physical_().permute(1, 3, 2, 0).contiguous()
                part = (left @ inputs.permute(1, 3, 0, 2).contiguous()).movedim(1, -1)
            total = part if total is None else total.add_(part)
            del inputs, grads, part
        assert total is not None
        spectra = total.reshape(*problem.weight[:2], *self._frequencies)
        return torch.fft.irfftn(spectra, self._blocks.size, self._axes)[self._taps].clone()


class Fft(ConvCandidate):
    ops = PLAIN + TRANSPOSED
    directions = ("forward", "grad_input", "grad_weight")

    def __init__(self, variant: str, most_bytes: int) -> None:
        self.name, self._most_bytes = f"fft.{variant}", most_bytes

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        yield from libraries.matmul_refusals(problem, "conv")
        if problem.itemsize == 2:
            yield f"needs dtype float32 or float64, got {problem.dtype}"
        if not all(
            map(_meets, problem.large[2:], problem.small[2:], problem.filter, *problem.options[:3])
        ):
            yield "needs a tap that meets the input: rounding would stand in for exact zeros"
        if problem.device not in ("cpu", "cuda"):
            yield f"needs device cpu or cuda, got {problem.device}"
        if (
            longest := max(problem.large[2:]) + 2 * max(problem.reach + problem.padding)
        ) > _LENGTHS[-1]:
            yield f"needs padded sides of at most {_LENGTHS[-1]}, got {longest}"

    def _blocks(self, problem: ConvProblem) -> _Blocks:
        return _blocks(problem, self._most_bytes * (1 if problem.device == "cpu" else 8))

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        if math.prod(problem.filter) < _FEWEST_TAPS * math.prod(problem.stride):
            return "the filter is too small to pay for the transforms"
        # With few channels, direct kernels leave most of each vector or tile idle.
        idle = 8 if problem.weight[0] * problem.weight[1] < 16 * problem.large[1] else 2
        if self.work(problem) > idle * problem.work():
            return "the transforms cost more than a direct sum"
        spectra = _spectra_bytes(problem, self._blocks(problem).size)
        return "the filters' spectra would be too large" if spectra > _MOST_SPECTRA else ""

    def work(self, problem: ConvProblem) -> float:
        small = math.prod(problem.filter) < _FEWEST_TAPS
        return problem.work() if small else self._blocks(problem).cost

    def workspace(self, problem: ConvProblem) -> int:
        (size, step, slab, _), sides = self._blocks(problem), _sides(problem)
        copy = problem.bytes_of(problem.result) * (problem.layout != "contiguous")
        if problem.direction == "grad_weight":
            sums = 4 * _spectra_bytes(problem, size)
            return math.prod(slab) * _block_bytes(problem, size) + sums + copy
        # Spectra are a little larger than blocks. The inverse transform copies its input.
        spectrum = 2 * problem.bytes_of((*slab, *size[:-1], size[-1] // 2 + 1))
        inverse = (3 if problem.rank == 1 else 4) * sides.targets
        need = spectrum * max(3 * sides.sources, inverse)
        need += _TABLES + need // 64
        if all(map(operator.ge, map(operator.mul, slab[1:], step), sides.outputs)):
            need -= stock.unwritten(problem, slab[0])
        return max(need, copy)

    def packed_bytes(self, problem: ConvProblem) -> int:
        spectra = _spectra_bytes(problem, self._blocks(problem).size)
        return spectra * (problem.direction != "grad_weight")

    def prepare(self, problem: ConvProblem, layout: Layout) -> Kernel:
        blocks = self._blocks(problem)
        transformer = _Transformer(problem, blocks)
        if problem.direction == "grad_weight":
            return Kernel(transformer.gradient)
        packing = f"fft/{blocks.size}/{problem.dilation}/{problem.groups}/{problem.scatters}"
        return Kernel(transformer.run, transformer.pack, packing)


CANDIDATES = [Fft("large", 48 << 20), Fft("small", 6 << 20)]
