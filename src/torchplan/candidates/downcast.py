"""float32 layers on the narrow kernels of other libraries: tensor cores, AMX, and Arm's units."""

import functools
import math
import platform
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.conv.identities import on_one_row
from torchplan.candidates.conv.problem import PLAIN
from torchplan.candidates.linear.problem import LinearProblem
from torchplan.candidates.quantized import MOST_DECODING_ROWS
from torchplan.common import accuracy
from torchplan.common.shapes import Layout
from torchplan.native import extension, private
from torchplan.nouns.candidate import STOCK, Candidate, Kernel, needs

_HALF_RANGE = 2.0**15
_MOST_FEATURES = 2**31 // 127**2


def _must_repeat() -> bool:
    return torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


def _product(problem: Any, first: Tensor, weight: Tensor) -> Tensor:
    if problem.op == "linear":
        return F.linear(first, weight)
    return torch.convolution(first, weight, None, *problem.options)


def _biased(problem: Any, result: Tensor, bias: Tensor | None) -> Tensor:
    axes = 0 if problem.op == "linear" else result.dim() - 2
    return result if bias is None else result.add_(bias.view(-1, *[1] * axes))


def _scales(sizes: Tensor, limit: float) -> Tensor:
    return (sizes / limit).clamp_min(torch.finfo(torch.float32).tiny)


def _with_scales(values: Tensor, scales: Tensor) -> Tensor:
    """A packed weight is one tensor. The values come first, and so stay aligned."""
    first, last = (it.contiguous().flatten().view(torch.uint8) for it in (values, scales))
    return torch.cat([first, first.new_zeros(-len(first) % 4), last])


def _apart(packed: Tensor, problem: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values = packed[: dtype.itemsize * math.prod(problem.weight)].view(dtype)
    return values.view(problem.weight), packed[-4 * problem.weight[0] :].view(torch.float32)


class _Downcast(Candidate[Any]):
    ops: tuple[str, ...] = ("linear", *PLAIN)

    def __init__(self, name: str, weight_bytes: int) -> None:
        self.name, self.lowers_to = name, name.partition(".")[0]
        self._weight_bytes = weight_bytes

    def refusals(self, problem: Any) -> Iterator[str]:
        yield from needs("dtype", "float32", problem.dtype)

    def workspace(self, problem: Any) -> int:
        """With what packing takes, where each call does that."""
        packing = (
            6 * math.prod(problem.weight) * (problem.packs_in_each_call and self._weight_bytes > 0)
        )
        return 6 * (math.prod(problem.input) + math.prod(problem.output)) + packing

    def packed_bytes(self, problem: Any) -> int:
        return self._weight_bytes and self._weight_bytes * math.prod(problem.weight) + (
            4 * problem.weight[0]
        )


class SixteenBits(_Downcast):
    """Stock PyTorch on copies in 16 bits. For float16 they are scaled, so no sum overflows."""

    def __init__(self, dtype: str) -> None:
        super().__init__(f"{dtype}.{STOCK}", 2)
        self._dtype = getattr(torch, dtype)

    def refusals(self, problem: Any) -> Iterator[str]:
        yield from super().refusals(problem)
        if problem.device == "cpu" and not private.onednn_supports[self.lowers_to]():
            yield f"needs a processor with {self.lowers_to} instructions"
        elif problem.device not in ("cpu", "cuda"):
            yield f"needs device cpu or cuda, got {problem.device}"

    def uses(self, problem: Any) -> tuple[str, ...]:
        if problem.device == "cpu":
            return self.name, "onednn"
        return (self.name,) if problem.op == "linear" else (self.name, "cudnn", "fft", "winograd")

    def is_deterministic(self, problem: Any) -> bool:
        return problem.device == "cpu" or problem.op == "linear" or _must_repeat()

    def prepare(self, problem: Any, layout: Layout) -> Kernel:
        if self._dtype is torch.float16:
            return Kernel(functools.partial(_run_halves, problem), _pack_halves, self.name)

        def run(first: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return _biased(problem, _product(problem, first.bfloat16(), weight).float(), bias)

        return Kernel(run, lambda weight: weight.detach().bfloat16(), self.name)


def _pack_halves(weight: Tensor) -> Tensor:
    """The sizes of each filter's weights add up to half the range."""
    filters = weight.detach().flatten(1)
    scales = _scales(filters.abs().sum(1, keepdim=True), _HALF_RANGE)
    return _with_scales((filters / scales).half(), scales)


def _run_halves(problem: Any, first: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    """Each row or image is scaled to at most 1."""
    weight, scales = _apart(packed, problem, torch.float16)
    axes = (-1,) if problem.op == "linear" else tuple(range(1, first.dim()))
    own = _scales(first.abs().nan_to_num_(0, 0).amax(axes, keepdim=True), 1)
    result = _product(problem, (first / own).half(), weight) * own
    return _biased(problem, result.mul_(scales.view(-1, *[1] * (len(axes) - 1))), bias)


class TensorFloat(_Downcast):
    """cuDNN takes TF32 as an argument, where matrix products have only a global flag."""

    def is_deterministic(self, problem: Any) -> bool:
        return _must_repeat()

    def refusals(self, problem: Any) -> Iterator[str]:
        yield from super().refusals(problem)
        yield from libraries.cudnn_refusals(problem)

    def uses(self, problem: Any) -> tuple[str, ...]:
        return self.name, "cudnn", "fft", "winograd"

    def hopeless(self, problem: Any, arriving: Layout) -> str:
        kind = "linear" if problem.op == "linear" else "conv"
        allowed = accuracy.float32_precision(kind, problem.device) == "tf32"
        return "torch's flags already allow TF32" * allowed

    def prepare(self, problem: Any, layout: Layout) -> Kernel:
        if problem.op == "conv1d":
            return on_one_row(super().prepare(problem.in_2d(), layout))
        return super().prepare(problem, layout)

    def run(self, problem: Any, *operands: Any) -> Tensor:
        (first, weight, bias), flags = (
            operands,
            (torch.backends.cudnn.benchmark, _must_repeat(), True),
        )
        if problem.op == "linear":
            first, weight = (it.reshape(-1, it.shape[-1], 1, 1) for it in (first, weight))
            result = torch.cudnn_convolution(first, weight, (0, 0), (1, 1), (1, 1), 1, *flags)
            return _biased(problem, result.reshape(problem.output), bias)
        steps = (problem.padding, problem.stride, problem.dilation, problem.groups)
        return _biased(problem, torch.cudnn_convolution(first, weight, *steps, *flags), bias)


def _in_bytes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """With a scale for each row, which is not finite if the row is not."""
    scales = _scales(rows.abs().amax(1, keepdim=True), 127)
    return (rows / scales).nan_to_num_(0, 0, 0).round_().to(torch.int8), scales


class _Bytes(_Downcast):
    ops = ("linear",)

    def refusals(self, problem: LinearProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        yield from needs("device", "cpu", problem.device)

    def multiply(self, rows: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        raise NotImplementedError

    def prepare(self, problem: LinearProblem, layout: Layout) -> Kernel:
        def run(rows: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
            rows = rows.reshape(-1, rows.shape[-1]).contiguous()
            result = self.multiply(rows, *_apart(packed, problem, torch.int8))
            return _biased(problem, result.view(problem.output), bias)

        return Kernel(run, lambda weight: _with_scales(*_in_bytes(weight.detach())), "bytes")


class OnednnInt8(_Bytes):
    """oneDNN's product, which uses AMX where there is one."""

    def refusals(self, problem: LinearProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        if private.int8_product is None:
            yield libraries.NOT_BUILT
        if problem.weight[1] > _MOST_FEATURES:
            yield f"needs at most {_MOST_FEATURES} features, got {problem.weight[1]}"

    def uses(self, problem: LinearProblem) -> tuple[str, ...]:
        return self.name, "onednn"

    def hopeless(self, problem: LinearProblem, arriving: Layout) -> str:
        fast = extension.has("vnni") and extension.kernels.isa == "avx512"
        return "" if fast else "without AVX-512 VNNI, torch multiplies bytes in plain loops"

    def multiply(self, rows: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        values, own = _in_bytes(rows)
        columns = weight.T if weight.shape[1] > 1 else weight.view(1, -1)  # or oneDNN misreads it
        return (private.int8_product(values, columns) * scales).mul_(own)


class AtenWeights8(_Bytes):
    """The kernel behind torchao's weight-only int8."""

    def refusals(self, problem: LinearProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        if private.weights8_product is None:
            yield libraries.NOT_BUILT
        if problem.weight[1] % 16:  # its vector loops have no tail
            yield f"needs a multiple of 16 features, got {problem.weight[1]}"

    def hopeless(self, problem: LinearProblem, arriving: Layout) -> str:
        on_arm = platform.machine() in ("aarch64", "arm64")
        fits = on_arm and problem.rows <= MOST_DECODING_ROWS
        return "" if fits else "it is made for a few rows on Arm"

    def multiply(self, rows: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        return private.weights8_product(rows, weight, scales)


CANDIDATES: list[Candidate[Any]] = [
    TensorFloat("tf32.cudnn", 0),
    SixteenBits("float16"),
    SixteenBits("bfloat16"),
    OnednnInt8("int8.onednn", 1),
    AtenWeights8("weights8.aten", 1),
]
