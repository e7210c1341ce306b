"""The whole-sequence kernels that PyTorch ships. It takes cuDNN's or oneDNN's whenever it can."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.rnn import cells
from torchplan.candidates.rnn.problem import RnnCandidate, RnnProblem
from torchplan.common.shapes import Layout
from torchplan.native import private
from torchplan.native.cudnn import gpu
from torchplan.nouns.candidate import SAME_AS_STOCK, STOCK, Kernel


def call(op: str, operands: tuple[Any, ...], flags: Any) -> tuple[Tensor, ...]:
    """`flags` is a problem, or a call's options, which have the same names."""
    sequence, batch_sizes, h, c, dropout, *weights = operands
    function = getattr(torch, op if op != "rnn" else "rnn_relu" if flags.relu else "rnn_tanh")
    state = (h, c) if op == "lstm" else h
    rest = (
        state,
        weights,
        flags.biases,
        flags.layers,
        dropout,
        flags.training,
        flags.bidirectional,
    )
    if batch_sizes is None:
        return function(sequence, *rest, flags.batch_first)
    return function(sequence, batch_sizes, *rest)


@functools.cache
def _takes_even_packed() -> bool:
    """Whether this torch unpacks sequences of one length for oneDNN, as releases after 2.11 may."""
    with private.unobserved(), torch.inference_mode(False), torch.enable_grad():
        one = torch.ones(1, 1, dtype=torch.float32, device="cpu")
        weights, state = [one.repeat(4, 1).requires_grad_()] * 2, (one[None], one[None])
        sizes = torch.ones(1, dtype=torch.int64, device="cpu")
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            node = torch.lstm(one, sizes, state, weights, False, 1, 0.0, False, False)[0].grad_fn
    while node and "Mkldnn" not in node.name():
        node = node.next_functions[0][0] if node.next_functions else None
    return node is not None


def _keeps_from_cudnn(problem: RnnProblem) -> Iterator[str]:
    """Why stock PyTorch would not call it."""
    yield from libraries.cudnn_refusals(problem)
    if problem.dtype == "bfloat16" and problem.device == "cuda":
        model = gpu.current_model()
        if model is None or model.capability < (8, 0):
            yield "needs a GPU of compute capability 8.0 or more for bfloat16"


class Stock(RnnCandidate):
    name = STOCK

    def backend(self, problem: RnnProblem) -> str:
        if not any(_keeps_from_cudnn(problem)):
            return Cudnn.name
        return Native.name if any(Onednn().refusals(problem)) else Onednn.name

    def is_deterministic(self, problem: RnnProblem) -> bool:
        # PyTorch warns that cuDNN's RNNs may not repeat their results, as reported with dropout.
        return not (problem.dropout and problem.device == "cuda" and torch.backends.cudnn.enabled)

    def run(self, problem: RnnProblem, *operands: Any) -> tuple[Tensor, ...]:
        return call(problem.op, operands, problem)


class _SameAsStock(Stock):
    def backend(self, problem: RnnProblem) -> str:
        return self.name

    def hopeless(self, problem: RnnProblem, arriving: Layout) -> str:
        return SAME_AS_STOCK


class Cudnn(_SameAsStock):
    name = "cudnn"

    def refusals(self, problem: RnnProblem) -> Iterator[str]:
        yield from _keeps_from_cudnn(problem)
        if problem.device == "cuda" and problem.direction == "backward" and not problem.training:
            yield "has no backward pass in eval mode"


class Onednn(_SameAsStock):
    name = "onednn"

    def refusals(self, problem: RnnProblem) -> Iterator[str]:
        yield from libraries.onednn_refusals(problem)
        if problem.op != "lstm":
            yield f"needs an LSTM, got a {'GRU' if problem.op == 'gru' else 'plain RNN'}"
        if problem.projection:
            yield f"needs proj_size 0, got {problem.projection}"
        if problem.packed and torch.backends.mkldnn.enabled and not _takes_even_packed():
            yield "cannot take packed sequences"
        elif problem.uneven:
            yield "cannot take packed sequences of different lengths"
        if problem.dtype == "float16" and problem.direction == "backward":
            yield "has no float16 backward pass"


class Native(RnnCandidate):
    name = "aten.native"

    def refusals(self, problem: RnnProblem) -> Iterator[str]:
        if Stock().backend(problem) != self.name:
            yield from libraries.matmul_refusals(problem, "rnn")

    def hopeless(self, problem: RnnProblem, arriving: Layout) -> str:
        return SAME_AS_STOCK if Stock().backend(problem) == self.name else ""

    def prepare(self, problem: RnnProblem, layout: Layout) -> Kernel:
        stock = Stock()
        run = stock.run if stock.backend(problem) == self.name else cells.step_by_step
        return Kernel(functools.partial(run, problem))


CANDIDATES: list[RnnCandidate] = [Stock(), Cudnn(), Onednn(), Native()]
