"""Whatever stock PyTorch does."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchplan.candidates.conv import cudnn_limits
from torchplan.candidates.conv.problem import PLAIN, TRANSPOSED, ConvCandidate, ConvProblem
from torchplan.common.shapes import Shape
from torchplan.native import private
from torchplan.native.layout import blank, relayout
from torchplan.nouns.candidate import STOCK

_PER_UNFOLDED = 100
_WIDEST_BLOCK = 16  # of oneDNN's channels
_PANEL_ROWS, _PANEL_DEPTH, _PANEL_COLUMNS = 512, 192, 6600  # MKL's largest, as measured
NNPACK_USES = ("nnpack", "fft", "winograd")  # it picks for itself, by the sizes and the processor
_FAMILIES = {
    "Mkldnn": "onednn",
    "MkldnnTranspose": "onednn",
    "Cudnn": "cudnn",
    "CudnnTranspose": "cudnn",
    "NnpackSpatial": "nnpack",
    "CudaDepthwise2d": "aten.depthwise",
    "CudaDepthwise3d": "aten.depthwise",
}


class Selection(NamedTuple):
    backend: str
    channels_last: bool


def select(problem: ConvProblem, image: Tensor, weight: Tensor) -> Selection:
    """Asks PyTorch what it would do."""
    if problem.rank == 1:  # it runs these as 2-D, on a contiguous input
        image = image if image.is_contiguous() else blank(image, problem.input, "contiguous")
        image, weight = image.unsqueeze(2), weight.unsqueeze(2)
    name, channels_last = private.conv_backend(image, weight, None, *problem.in_2d().options)
    backend = "aten.im2col" if name.startswith("Slow") else _FAMILIES.get(name, name.lower())
    return Selection(backend, channels_last)


def overflows_in_channels_last(problem: ConvProblem) -> bool:
    """oneDNN then writes past its workspace, and crashes, hangs or errs."""
    gradient = problem.direction == "grad_weight" and problem.device == "cpu"
    pointwise = set(problem.filter) == {1} and set(problem.stride) != {1}
    return gradient and pointwise and problem.weight[1] < _WIDEST_BLOCK


def backward(problem: ConvProblem, grad_output: Tensor, weight: Tensor, image: Tensor) -> Tensor:
    if overflows_in_channels_last(problem) and not image.is_mkldnn:
        weight, image = relayout(weight, "contiguous"), relayout(image, "contiguous")
    index = 0 if problem.direction == "grad_input" else 1
    mask = (index == 0, index == 1, False)
    operator = torch.ops.aten.convolution_backward
    return operator(grad_output, image, weight, None, *problem.options, mask)[index]


def backend_of(problem: ConvProblem) -> str:
    # One element, repeated, has the sizes without the memory. Only depthwise layers on CUDA are
    # also told apart by layout.
    one = torch.empty(1, dtype=getattr(torch, problem.dtype), device=problem.device)
    flat = problem.in_2d()
    weight = blank(one, flat.weight, flat.layout) if one.is_cuda else one.expand(flat.weight)
    return select(flat, one.expand(flat.input), weight).backend


class Stock(ConvCandidate):
    name = STOCK
    ops = PLAIN + TRANSPOSED
    directions = ("forward", "grad_input", "grad_weight")

    def backend(self, problem: ConvProblem) -> str:
        return backend_of(problem)

    def uses(self, problem: ConvProblem) -> tuple[str, ...]:
        backend = backend_of(problem)
        if backend == "cudnn":
            return backend, *cudnn_limits.stock_algorithms(problem)
        return NNPACK_USES if backend == "nnpack" else (backend,)

    def workspace(self, problem: ConvProblem) -> int:
        backend = backend_of(problem)
        if backend == "cudnn":
            return cudnn_limits.stock_workspace(problem)
        if backend == "aten.im2col":
            return im2col_workspace(problem)
        return reorder_workspace(problem) if backend in ("onednn", "nnpack") else 0

    def work(self, problem: ConvProblem) -> float:
        return im2col_work(problem) if backend_of(problem) == "aten.im2col" else problem.work()

    def is_deterministic(self, problem: ConvProblem) -> bool:
        asked = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        return asked or backend_of(problem) != "cudnn"

    def run(self, problem: ConvProblem, *operands: Any) -> Tensor:
        if problem.direction != "forward":
            return backward(problem, *operands)
        image, weight, bias = operands
        if problem.rank == 1:
            image = image.contiguous()
        return torch.convolution(image, weight, bias, *problem.options)


def im2col_workspace(problem: ConvProblem) -> int:
    """On the CPU, ATen unfolds the whole batch at once, except for dilated filters."""
    if set(problem.filter + problem.stride) == {1} and set(problem.padding) == {0}:
        return 0
    whole_batch = problem.device == "cpu" and set(problem.dilation) == {1}
    grouped = problem.bytes_of(problem.output) if problem.groups > 1 else 0
    unfolded = problem.unfolded_bytes(problem.input[0] if whole_batch else 1)
    return unfolded + grouped + blas_workspace(problem)


def blas_workspace(problem: ConvProblem) -> int:
    """For the product with one unfolded image, each thread packs a panel of both matrices."""
    if problem.device != "cpu":
        return 0
    rows, depth = problem.weight[0] // problem.groups, math.prod(problem.weight[1:])
    columns, threads = math.prod(problem.small[2:]), torch.get_num_threads()
    if problem.direction == "grad_weight":
        depth, columns = columns, depth
    elif problem.scatters:
        rows, depth = depth, rows
    depth = depth if depth <= _PANEL_DEPTH else min(-(-depth // 2), _PANEL_DEPTH)
    columns = min(threads * _PANEL_COLUMNS, min(threads, 2) * columns)
    return problem.bytes_of((depth, min(threads, 2) * min(rows, _PANEL_ROWS) + columns))


def unwritten(problem: ConvProblem, images: int) -> int:
    """The part of a new result that some images are yet to fill. Until then it has no pages."""
    return problem.bytes_of((images, *problem.result[1:])) * (problem.device == "cpu")


def im2col_work(problem: ConvProblem) -> float:
    """Unfolding an element takes as long as many multiplications, which shows with few filters."""
    return problem.work() * (1 + _PER_UNFOLDED * problem.groups / (2 * problem.weight[0]))


def reorder_workspace(problem: ConvProblem) -> int:
    """oneDNN copies the weight, and contiguous images too, into blocks of channels."""
    weight = problem.bytes_of(problem.weight)
    source, target = (_blocked(problem, it) for it in (problem.input, problem.output))
    if problem.direction != "forward" or problem.transposed:
        return source + weight + target
    # The first two are freed before the result is made from the third.
    return max(source + weight + target - problem.bytes_of(problem.output), target)


def _blocked(problem: ConvProblem, shape: Shape) -> int:
    block = _WIDEST_BLOCK if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    return problem.bytes_of((shape[0], -(-shape[1] // block) * block, *shape[2:]))


CANDIDATES = [Stock()]
