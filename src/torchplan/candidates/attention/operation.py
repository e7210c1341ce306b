"""Turns attention calls into problems."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from torchplan.candidates.attention.backends import SWITCHES, call
from torchplan.candidates.attention.judging import judge_of_gradients, sampling_judge
from torchplan.candidates.attention.problem import AttentionProblem
from torchplan.candidates.calls import same_floats
from torchplan.common.accuracy import noise_like
from torchplan.common.shapes import Layout
from torchplan.native import private
from torchplan.native.layout import relayout
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.operation import Dispatch, ForwardBackward, Judge, Operands, Options

_EDGES = ((1, 37), (5, 5), (35, 150))  # queries and keys, for checking a range
_MANY_SCORES = 1 << 22
_BACKENDS = dict(enumerate(("aten.math", "aten.flash", "aten.efficient", "cudnn")))


class Attention(ForwardBackward[AttentionProblem]):
    """Options are is_causal, enable_gqa, whether it drops out, and then the user's flags."""

    name = "scaled_dot_product_attention"
    kind = "attention"
    problem_type = AttentionProblem

    def __init__(self, candidates: list[Candidate[AttentionProblem]]) -> None:
        self.candidates = candidates
        self.handlers = {F.scaled_dot_product_attention: self._handler}

    def _handler(
        self,
        dispatch: Dispatch,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        operands = (query, key, value, attn_mask, float(dropout_p), scale and float(scale))
        flags = (enabled() for enabled in SWITCHES.values())
        return dispatch(self, operands, (is_causal, enable_gqa, dropout_p != 0, *flags))

    def stock(self, operands: Operands, options: Options) -> Any:
        return call(operands, options[0], options[1])

    def problem(self, operands: Operands, options: Options) -> AttentionProblem | None:
        query, key, value, mask, *_ = operands
        if (
            not same_floats(query, key, value)
            or key.shape[:-1] != value.shape[:-1]
            or not key.dim()
            or not key.numel()
        ):
            return None
        problem = AttentionProblem(
            **self.basics(query),
            key=tuple(key.shape),
            value_size=value.shape[-1],
            mask=_mask_kind(mask),
            causal=options[0],
            dropout=options[2],
        )
        if not problem.is_valid() or (problem.repeats > 1 and not options[1]):
            return None
        if mask is not None and not _mask_fits(mask, query, problem):
            return None
        try:
            picked = call(operands, options[0], options[1], private.attention_choice)
        except (RuntimeError, TypeError):  # the user's flags leave nothing, or torch cannot say
            picked = None
        return msgspec.structs.replace(problem, stock=_BACKENDS.get(picked, "unknown")).general()

    def at_other_sizes(self, operands: Operands) -> Iterator[Operands]:
        *tensors, mask, dropout, scale = operands
        for queries, keys in _EDGES:
            lengths = zip(tensors, (queries, keys, keys), strict=True)
            blanks = (it.new_empty(1, it.shape[1], n, it.shape[3]) for it, n in lengths)
            noise = [noise_like(it, seed) for seed, it in enumerate(blanks)]
            bias = noise_like(noise[0].new_empty(queries, keys), 3)
            bias[:, keys - keys // 3 :] = -math.inf
            some = bias > -1 if mask is not None and mask.dtype is torch.bool else bias
            yield *noise, None if mask is None else some, dropout, scale

    def trial_operands(self, problem: AttentionProblem, operands: Operands) -> Operands:
        return *operands[:4], 0.0, operands[5]

    def conformer(
        self, problem: AttentionProblem, layout: Layout, operands: Operands
    ) -> Callable[[Any], Any]:
        # Each step of decoding has a new signature, and must not run stock to learn its strides.
        decodes = problem.input[-2] == 1 and problem.device != "cpu" and operands[0].is_contiguous()
        if decodes or problem.stock in ("aten.math", "unknown"):
            return lambda result: relayout(result, "contiguous")
        if (problem.device, problem.direction) == ("cpu", "forward"):
            query, key, value, mask, *rest = operands  # one key gives the same strides
            mask = None if mask is None else mask[..., :1]
            operands = (query, key[..., :1, :], value[..., :1, :], mask, *rest)
        return super().conformer(problem, layout, operands)

    def exercise(
        self, problem: AttentionProblem, run: Callable[..., Any], operands: Operands
    ) -> Any:
        """Forward, the bare result: a race compares that with stock's in full."""
        if problem.direction != "forward":
            return super().exercise(problem, run, operands)
        with torch.no_grad():
            return run(*operands)

    def judge(self, problem: AttentionProblem, operands: Operands) -> Judge:
        if problem.direction == "forward":
            return sampling_judge(problem, operands)
        if (
            math.prod(problem.scores) > _MANY_SCORES
            and problem.mask != "learnt"
            and problem.key[2:]
        ):
            return judge_of_gradients(problem, operands, self.reference(problem))
        return super().judge(problem, operands)

    def reference(self, problem: AttentionProblem) -> Callable[..., Any]:
        """Not stock, which the user's flags may leave without a float64 backend."""
        (math,) = (each for each in self.candidates if each.name == "aten.math")
        return math.prepare(problem, problem.layout).run

    def autocast_dtype(self, device: str) -> torch.dtype | None:
        return torch.get_autocast_dtype(device)


def _mask_kind(mask: Tensor | None) -> str:
    if mask is None:
        return ""
    return "bool" if mask.dtype == torch.bool else "learnt" if mask.requires_grad else "float"


def _mask_fits(mask: Tensor, query: Tensor, problem: AttentionProblem) -> bool:
    sizes = zip(reversed(mask.shape), reversed(problem.scores), strict=False)
    broadcasts = 2 <= mask.dim() <= query.dim() and all(have in (1, need) for have, need in sizes)
    typed = mask.dtype in (torch.bool, torch.float32, query.dtype)
    return broadcasts and typed and mask.device == query.device
