"""PyTorch's attention kernels, each called by name: `sdpa_kernel` would set flags for everyone."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.attention.problem import AttentionProblem
from torchplan.common.shapes import Layout
from torchplan.errors import FallbackWarning
from torchplan.native import private
from torchplan.nouns.candidate import SAME_AS_STOCK, STOCK, Candidate, needs

SWITCHES = {
    "aten.math": torch.backends.cuda.math_sdp_enabled,
    "aten.flash": torch.backends.cuda.flash_sdp_enabled,
    "aten.efficient": torch.backends.cuda.mem_efficient_sdp_enabled,
    "cudnn": torch.backends.cuda.cudnn_sdp_enabled,
}
_CAN_USE = {
    "aten.flash": torch.backends.cuda.can_use_flash_attention,
    "aten.efficient": torch.backends.cuda.can_use_efficient_attention,
    "cudnn": torch.backends.cuda.can_use_cudnn_attention,
}
_CAN_REPEAT = ("aten.flash", "aten.efficient")  # their gradients, if torch's flag insists
SWITCHED_OFF = "turned off by sdpa_kernel or torch.backends.cuda"
_ALIGNMENT = 16  # elements, of a mask's rows on CUDA


def call(
    operands: tuple[Any, ...],
    causal: bool,
    grouped: bool,
    function: Callable[..., Any] = F.scaled_dot_product_attention,
) -> Any:
    return function(*operands[:5], causal, scale=operands[5], enable_gqa=grouped)


def _additive(mask: Tensor | None, like: Tensor) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill_(~mask, -math.inf)


def by_math(problem: AttentionProblem, operands: Any, keep: Tensor | None = None) -> Tensor:
    """`keep` is dropout's mask, if that is not to be drawn."""
    query, key, value, mask, dropout, scale = operands
    arguments = (
        query,
        key,
        value,
        _additive(mask, query),
        dropout * (keep is None),
        problem.causal,
    )
    output, weights = private.attention_math(
        *arguments, scale=scale, enable_gqa=problem.repeats > 1
    )
    if keep is None:
        return output
    value = value.repeat_interleave(problem.repeats, -3) if problem.repeats > 1 else value
    return (weights * (keep * (1 / (1 - dropout) if dropout < 1 else 0.0))) @ value


def _score_bytes(problem: AttentionProblem) -> int:
    """The scores and their softmax, in float32 or wider."""
    return 2 * max(problem.itemsize, 4) * math.prod(problem.scores)


class _Backend(Candidate[AttentionProblem]):
    ops = ("scaled_dot_product_attention",)
    directions = ("forward", "backward")

    def workspace(self, problem: AttentionProblem) -> int:
        return _score_bytes(problem) if self.backend(problem) == "aten.math" else 0

    def is_deterministic(self, problem: AttentionProblem) -> bool:
        backend = self.backend(problem)
        if problem.device == "cpu" or problem.direction == "forward" or backend == "aten.math":
            return True
        strict = not torch.is_deterministic_algorithms_warn_only_enabled()
        return backend in _CAN_REPEAT and strict and torch.are_deterministic_algorithms_enabled()

    def hopeless(self, problem: AttentionProblem, arriving: Layout) -> str:
        return SAME_AS_STOCK if self.name == problem.stock else ""

    def _absence(self, operator: object) -> Iterator[str]:
        if not operator:
            yield libraries.NOT_BUILT
        if not SWITCHES[self.name]():
            yield SWITCHED_OFF


class Stock(_Backend):
    name = STOCK

    def backend(self, problem: AttentionProblem) -> str:
        return problem.stock

    def run(self, problem: AttentionProblem, *operands: Any) -> Tensor:
        # A race drops nothing, so stock would take another way than in the model's call.
        if problem.dropout and not operands[4] and problem.stock == "aten.math":
            return by_math(problem, operands)
        return call(operands, problem.causal, problem.repeats > 1)


class Math(_Backend):
    name = "aten.math"

    def refusals(self, problem: AttentionProblem) -> Iterator[str]:
        return self._absence(private.attention_math)

    def run(self, problem: AttentionProblem, *operands: Any) -> Tensor:
        return by_math(problem, operands)


class _Fused(_Backend):
    """These take [batch][head][position][feature], with dense features."""

    def attend(self, problem: AttentionProblem, tensors: list[Tensor], *rest: Any) -> Tensor:
        raise NotImplementedError

    def _takes_groups(self, problem: AttentionProblem) -> bool:
        """Whether query heads can share keys and values without a copy."""
        return problem.device == "cuda" and self.name != "aten.efficient"

    def workspace(self, problem: AttentionProblem) -> int:
        repeats = problem.repeats * (problem.repeats > 1 and not self._takes_groups(problem))
        rows = repeats * math.prod(problem.key[:-2]) * problem.keys
        return problem.itemsize * rows * (problem.key[-1] + problem.value_size)

    def _laid_out(self, problem: AttentionProblem, operands: Any) -> tuple[list[Tensor], Any]:
        query, key, value, mask, *_ = operands
        if problem.repeats > 1 and not self._takes_groups(problem):
            key, value = (each.repeat_interleave(problem.repeats, -3) for each in (key, value))
        if (mask := _additive(mask, query)) is not None:
            mask = mask.expand(*mask.shape[:-1], key.shape[-2])
            if query.is_cuda:
                padded = F.pad(mask.to(query.dtype), (0, -mask.shape[-1] % _ALIGNMENT))
                mask = padded[..., : mask.shape[-1]]
            elif query.dtype == torch.float64 or mask.stride(-1) != 1:
                mask = mask.to(torch.promote_types(mask.dtype, query.dtype)).contiguous()
            mask = _four_axes(mask.expand(*query.shape[:-1], -1))
        return [_four_axes(each) for each in (query, key, value)], mask

    def refusal_of(self, problem: AttentionProblem, operands: tuple[Any, ...]) -> str:
        if problem.device == "cpu":
            return ""
        with torch.set_grad_enabled(problem.direction == "backward"):
            allowed = self._can_use(problem, *self._laid_out(problem, operands), operands[4])
        return "" if allowed else "PyTorch does not let it run this call on this GPU"

    def run(self, problem: AttentionProblem, *operands: Any) -> Tensor:
        (tensors, mask), (dropout, scale) = self._laid_out(problem, operands), operands[4:]
        if problem.device != "cpu" and not self._can_use(problem, tensors, mask, dropout):
            message = f"PyTorch does not let {self.name} run this call of {problem}, so stock does."
            warnings.warn(message, FallbackWarning, stacklevel=2)
            return call(operands, problem.causal, problem.repeats > 1)
        result = self.attend(problem, tensors, mask, dropout, scale)
        return result.reshape(*problem.input[:-1], problem.value_size)

    def _can_use(
        self, problem: AttentionProblem, tensors: list[Tensor], mask: Any, dropout: float
    ) -> bool:
        """Some of torch's limits are on what no problem has, such as the rate of dropout."""
        grouped = tensors[0].shape[1] != tensors[1].shape[1]
        arguments: Any = (*tensors, mask, dropout, problem.causal, grouped)
        return _CAN_USE[self.name](torch.backends.cuda.SDPAParams(*arguments))

    def _gpu_refusals(self, problem: AttentionProblem, widest: int | None) -> Iterator[str]:
        yield from needs("device", "cuda", problem.device)
        allowed = ("float16", "bfloat16") if widest else ("float16", "bfloat16", "float32")
        if problem.dtype not in allowed:
            yield f"needs dtype {' or '.join(allowed)}, got {problem.dtype}"
        for size in {problem.input[-1], problem.value_size}:
            if size % 8 or size > (widest or size):
                limit = f" up to {widest}" if widest else ""
                yield f"needs a head size in steps of 8{limit}, got {size}"


def _four_axes(tensor: Tensor) -> Tensor:
    tensor = (
        tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)
    )
    return tensor.flatten(0, -4) if tensor.dim() >= 4 else tensor[(None,) * (4 - tensor.dim())]


class Flash(_Fused):
    name = "aten.flash"

    def refusals(self, problem: AttentionProblem) -> Iterator[str]:
        on_cpu = problem.device == "cpu"
        yield from self._absence(private.attention_flash_cpu if on_cpu else private.attention_flash)
        yield from needs("a value size of", problem.input[-1], problem.value_size)
        if on_cpu:
            if problem.dropout:
                yield "cannot drop out on the CPU"
            if problem.mask == "learnt":
                yield "cannot give the mask a gradient"
            return
        yield from self._gpu_refusals(problem, widest=256)
        if problem.mask:
            yield "cannot take a mask"
        if problem.causal:
            yield from needs(
                "as many keys as queries when causal,", problem.input[-2], problem.key[-2]
            )

    def attend(self, problem: AttentionProblem, tensors: list[Tensor], *rest: Any) -> Tensor:
        mask, dropout, scale = rest
        arguments = (*tensors, dropout, problem.causal)
        if problem.device == "cpu":
            return private.attention_flash_cpu(*arguments, attn_mask=mask, scale=scale)[0]
        return private.attention_flash(*arguments, scale=scale)[0]


class Efficient(_Fused):
    name = "aten.efficient"

    def refusals(self, problem: AttentionProblem) -> Iterator[str]:
        yield from self._absence(private.attention_efficient)
        yield from self._gpu_refusals(problem, widest=None)

    def attend(self, problem: AttentionProblem, tensors: list[Tensor], *rest: Any) -> Tensor:
        mask, dropout, scale = rest
        flags = (problem.direction == "backward", dropout, problem.causal)
        return private.attention_efficient(*tensors, mask, *flags, scale=scale)[0]


class Cudnn(_Fused):
    name = "cudnn"

    def refusals(self, problem: AttentionProblem) -> Iterator[str]:
        yield from self._absence(private.attention_cudnn and torch.backends.cudnn.is_available())
        yield from self._gpu_refusals(problem, widest=256)
        if problem.mask == "learnt":
            yield "cannot give the mask a gradient"

    def attend(self, problem: AttentionProblem, tensors: list[Tensor], *rest: Any) -> Tensor:
        mask, dropout, scale = rest
        flags = (problem.direction == "backward", dropout, problem.causal)
        return private.attention_cudnn(*tensors, mask, *flags, scale=scale)[0]


CANDIDATES: list[Candidate[AttentionProblem]] = [Stock(), Flash(), Cudnn(), Efficient(), Math()]
