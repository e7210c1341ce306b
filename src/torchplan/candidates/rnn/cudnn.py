"""cuDNN's recurrent algorithms, each called by name."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.rnn.problem import RnnCandidate, RnnProblem
from torchplan.common import accuracy
from torchplan.native.cudnn import gpu, library, rnn
from torchplan.native.cudnn.constants import Cell, Math, RnnAlgorithm

NAMES = {
    RnnAlgorithm.STANDARD: "cudnn.standard",
    RnnAlgorithm.PERSIST_STATIC: "cudnn.persistent",
    RnnAlgorithm.PERSIST_STATIC_SMALL_H: "cudnn.persistent_small",
    RnnAlgorithm.PERSIST_DYNAMIC: "cudnn.persistent_compiled",
}


def _math(dtype: str) -> Math:
    if dtype == "float16":
        return Math.TENSOR_OP_MATH
    exact = dtype == "float32" and accuracy.float32_precision("rnn", "cuda") != "tf32"
    return Math.FMA_MATH if exact else Math.DEFAULT_MATH


def _cell(problem: RnnProblem) -> Cell:
    plain = Cell.RNN_RELU if problem.relu else Cell.RNN_TANH
    return {"lstm": Cell.LSTM, "gru": Cell.GRU}.get(problem.op, plain)


class Algorithm(RnnCandidate):
    def __init__(self, algorithm: RnnAlgorithm) -> None:
        self.name, self._algorithm = NAMES[algorithm], algorithm

    def _networks(self, problem: RnnProblem) -> list[rnn.Network]:
        """With dropout each layer is a call, so that the masks come from torch's generator."""
        whole = rnn.Network(
            algorithm=self._algorithm,
            cell=_cell(problem),
            dtype=problem.dtype,
            math=_math(problem.dtype),
            steps=problem.steps,
            batch=problem.batch,
            features=problem.input[-1],
            hidden=problem.hidden,
            width=problem.width,
            layers=problem.layers,
            ways=problem.ways,
            biases=problem.biases,
        )
        if not problem.dropout:
            return [whole]
        later = whole._replace(layers=1, features=problem.ways * problem.width)
        return [whole._replace(layers=1), *[later] * (problem.layers - 1)]

    def refusals(self, problem: RnnProblem) -> Iterator[str]:
        reasons = list(libraries.cudnn_refusals(problem))
        if problem.uneven:
            reasons.append("cannot take packed sequences of different lengths")
        if problem.projection and self._algorithm != RnnAlgorithm.STANDARD:
            reasons.append(f"needs proj_size 0, got {problem.projection}")
        if reasons:
            yield from reasons
        elif library.missing or not gpu.current_model():
            yield library.missing or libraries.NO_GPU
        else:
            try:
                self.workspace(problem)
            except library.CudnnError as error:
                yield f"cuDNN {library.version()} refuses it: {error}"

    def workspace(self, problem: RnnProblem) -> int:
        """With the reserve for the backward pass, and a copy of weights that may not be flat."""
        model, training = gpu.current_model(), problem.direction == "backward"
        assert model
        handle, passing, lasting = gpu.target_for(model), 0, 0
        with handle:
            for network in self._networks(problem):
                setup = rnn.setup(handle, network)
                work, reserve = setup.scratch_bytes(training)
                passing, lasting = max(passing, work + setup.weight_bytes), lasting + reserve
        return passing + lasting

    def run(self, problem: RnnProblem, *operands: Any) -> tuple[Tensor, ...]:
        rows, _, h, c, dropout, *weights = operands
        if problem.packed:
            rows = rows.unflatten(0, (-1, problem.batch))
        elif problem.batch_first:
            rows = rows.transpose(0, 1)
        networks = self._networks(problem)
        if len(networks) == 1:
            rows, h, c = rnn.run(networks[0], rows, h, c, weights)
        else:
            rows, h, c = _layer_by_layer(networks, rows, h, c, dropout, weights)
        if problem.packed:
            rows = rows.flatten(0, 1)
        elif problem.batch_first:
            rows = rows.transpose(0, 1)
        return (rows, h) if c is None else (rows, h, c)


def _layer_by_layer(
    networks: list[rnn.Network],
    rows: Tensor,
    h: Tensor,
    c: Any,
    dropout: float,
    weights: Sequence[Tensor],
) -> tuple[Tensor, Tensor, Any]:
    each, finals = len(weights) // len(networks), []
    for layer, network in enumerate(networks):
        own = slice(layer * network.ways, (layer + 1) * network.ways)
        states = h[own], None if c is None else c[own]
        rows = F.dropout(rows, dropout) if layer else rows
        rows, *final = rnn.run(network, rows, *states, weights[layer * each : (layer + 1) * each])
        finals.append(final)
    last_h, last_c = zip(*finals, strict=True)
    return rows, torch.cat(last_h), None if c is None else torch.cat(last_c)


CANDIDATES: list[RnnCandidate] = [Algorithm(algorithm) for algorithm in NAMES]
