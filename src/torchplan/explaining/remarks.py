"""What is worth saying of a call to cuDNN, beyond the candidate's name."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from torchplan.candidates.conv.cudnn import FAMILY, Engine
from torchplan.candidates.conv.problem import ConvProblem
from torchplan.candidates.rnn.problem import RnnProblem
from torchplan.candidates.rnn.stock_algorithm import stock_algorithm
from torchplan.native.cudnn import gpu
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.problem import Problem


def remarks(
    module: nn.Module | None, problem: Problem, candidate: Candidate[Any], backward: bool
) -> Iterator[str]:
    """`backward` says which pass is meant, where one choice covers both."""
    if isinstance(candidate, Engine) and isinstance(problem, ConvProblem):
        yield from candidate.notes(problem)
    elif isinstance(problem, RnnProblem) and candidate.backend(problem).startswith(FAMILY):
        if model := gpu.current_model():
            yield on_stock_algorithm(problem, model, backward)
        if isinstance(module, nn.RNNBase) and not _is_flat(module):
            yield "the weights are not flat, so every call copies them: call flatten_parameters()"


def on_stock_algorithm(problem: RnnProblem, model: gpu.Model, backward: bool) -> str:
    name, reason = stock_algorithm(problem, model, backward)
    return f"stock PyTorch takes the algorithm of {name} because {reason}"


def _is_flat(module: nn.RNNBase) -> bool:
    weights: Any = module.all_weights
    return len({each.untyped_storage().data_ptr() for layer in weights for each in layer}) == 1
