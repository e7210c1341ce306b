"""Our recurrent kernel: the loop over time in C++, with a step's product and cell in one pass."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.rnn.cells import step_by_step
from torchplan.candidates.rnn.problem import RnnCandidate, RnnProblem
from torchplan.errors import UsageError
from torchplan.native import recurrent
from torchplan.native.recurrent import Recurrence
from torchplan.nouns.candidate import needs


def _recurrence(problem: RnnProblem, steps: int) -> Recurrence:
    plain = recurrent.RELU if problem.relu else recurrent.TANH
    cell = {"lstm": recurrent.LSTM, "gru": recurrent.GRU}.get(problem.op, plain)
    return Recurrence(cell, steps, problem.batch, problem.hidden)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous()


def _checked(batch_sizes: Tensor, rows: int, batch: int) -> Tensor:
    """A PackedSequence can be made by hand, and the kernel trusts these."""
    sizes = batch_sizes.tolist()
    if (
        sum(sizes) != rows
        or sizes != sorted(sizes, reverse=True)
        or not batch >= sizes[0] >= sizes[-1] >= 0
    ):
        raise UsageError("A packed sequence's batch_sizes must fall, and add up to its rows.")
    return batch_sizes.to("cpu", torch.int64).contiguous()


class FusedCell(RnnCandidate):
    name = "gemm.cell"
    directions = ("forward",)  # type: ignore[assignment]
    native = True

    def refusals(self, problem: RnnProblem) -> Iterator[str]:
        yield from libraries.native_refusals(problem)
        yield from needs("proj_size", 0, problem.projection)
        if problem.dropout:
            yield "needs no dropout between layers"

    def scratch(self, problem: RnnProblem) -> int:
        return _recurrence(problem, math.prod(problem.input[:-1])).workspace_bytes()

    def workspace(self, problem: RnnProblem) -> int:
        gates, between = problem.weight_shapes()[0][0], problem.ways * problem.hidden
        widths = gates + max(
            between * (problem.layers > 1), problem.input[-1] * problem.batch_first
        )
        return self.scratch(problem) + 4 * math.prod(problem.input[:-1]) * widths

    def run(self, problem: RnnProblem, *operands: Any) -> tuple[Tensor, ...]:
        if torch.is_autocast_enabled("cpu"):  # which asks for other arithmetic
            return step_by_step(problem, *operands)
        rows, live, h, c, _, *weights = operands
        if live is None:
            rows = (rows.transpose(0, 1) if problem.batch_first else rows).flatten(0, 1)
        else:
            live = _checked(live, len(rows), problem.batch)
        rows, weights = _dense(rows), [*map(_dense, weights)]
        states = [
            it.clone(memory_format=torch.contiguous_format) for it in (h, c) if it is not None
        ]
        recurrence = _recurrence(problem, len(rows) // problem.batch if live is None else len(live))
        ways, hidden, each = problem.ways, problem.hidden, 2 + 2 * problem.biases
        for layer in range(problem.layers):
            output = rows.new_empty(len(rows), ways * hidden)
            for way in range(ways):
                index = layer * ways + way
                offset = 4 * index * problem.batch * hidden
                state = (states[0].data_ptr() + offset, states[-1].data_ptr() + offset)
                own = weights[index * each : (index + 1) * each]
                recurrence.run(
                    rows, live, bool(way), own, state, output[:, hidden:] if way else output
                )
            rows = output
        if live is None:
            rows = rows.view(-1, problem.batch, ways * hidden)
            rows = rows.transpose(0, 1) if problem.batch_first else rows
        return rows, *states
