"""Turns recurrent calls into problems."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from torchplan.candidates.calls import same_floats
from torchplan.candidates.rnn import backends, cells
from torchplan.candidates.rnn.problem import RnnCandidate, RnnProblem
from torchplan.nouns.operation import Dispatch, ForwardBackward, Operands, Options


class _Flags(NamedTuple):
    """A call's options, under the names of RnnProblem's fields."""

    relu: bool
    biases: bool
    layers: int
    dropout: bool
    training: bool
    bidirectional: bool
    batch_first: bool
    uneven: bool


class Recurrent(ForwardBackward[RnnProblem]):
    kind = "rnn"
    problem_type = RnnProblem

    def __init__(self, name: str, candidates: list[RnnCandidate]) -> None:
        self.name = name
        self.candidates = [each for each in candidates if name in each.ops]
        self.module_types = (getattr(nn, name.upper()),)
        calls = ("rnn_tanh", "rnn_relu") if name == "rnn" else (name,)
        self.handlers = {
            getattr(torch, call): functools.partial(self._handler, call == "rnn_relu")
            for call in calls
        }

    def _handler(self, relu: bool, dispatch: Dispatch, *arguments: Any) -> Any:
        if len(arguments) != 9:
            return NotImplemented
        if isinstance(arguments[3], bool):
            sequence, state, *rest, batch_first = arguments
            batch_sizes = None
        else:
            sequence, batch_sizes, state, *rest = arguments
            batch_first = False
        weights, biases, layers, dropout, training, bidirectional = rest
        if self.name == "lstm" and len(state) != 2:
            return NotImplemented
        h, c = state if self.name == "lstm" else (state, None)
        if h.is_cpu and h.dtype == torch.float32 and torch.is_autocast_enabled("cpu"):
            sequence = sequence.float() if sequence.itemsize == 2 else sequence
        drops = bool(dropout and training and layers > 1)
        uneven = batch_sizes is not None and len(set(batch_sizes.tolist())) > 1
        flags = _Flags(relu, biases, layers, drops, training, bidirectional, batch_first, uneven)
        return dispatch(self, (sequence, batch_sizes, h, c, float(dropout), *weights), flags)

    def sketches(self, module: Any, **common: Any) -> list[RnnProblem]:
        sizes = {"hidden": module.hidden_size, "projection": module.proj_size}
        return [RnnProblem(**common, input=(8, 8, module.input_size), **sizes)]

    def stock(self, operands: Operands, options: Options) -> Any:
        return backends.call(self.name, operands, options)

    def problem(self, operands: Operands, options: Any) -> RnnProblem | None:
        sequence, batch_sizes, h, c, _, *weights = operands
        if (
            not same_floats(sequence, h, c, *weights)
            or h.dim() != 3
            or (c is not None and c.dim() != 3)
        ):
            return None
        hidden = (h if c is None else c).shape[2]
        problem = RnnProblem(
            **self.basics(sequence),
            **options._asdict(),
            hidden=hidden,
            projection=0 if h.shape[2] == hidden else h.shape[2],
            packed=0 if batch_sizes is None else h.shape[1],
        )
        if not problem.is_valid() or [w.shape for w in weights] != problem.weight_shapes():
            return None
        states = (problem.layers * problem.ways, problem.batch)
        return problem if all(s is None or s.shape[:2] == states for s in (h, c)) else None

    def reference(self, problem: RnnProblem) -> Callable[..., Any]:
        """On CUDA not stock, which is cuDNN itself and has no backward pass in eval mode."""
        if problem.device == "cuda":
            return functools.partial(cells.step_by_step, problem)
        return super().reference(problem)

    def trial_operands(self, problem: RnnProblem, operands: Operands) -> Operands:
        return *operands[:4], 0.0, *operands[5:]

    def autocast_dtype(self, device: str) -> torch.dtype | None:
        """Stock's call of cuDNN is cast to float16, whichever type was asked for."""
        by_cudnn = device == "cuda" and torch.backends.cudnn.enabled
        return torch.float16 if by_cudnn else torch.get_autocast_dtype(device)

    def autocasts_within(self, operands: Operands) -> bool:
        """On the CPU a float32 state stays float32."""
        return operands[0].is_cpu and operands[2].dtype == torch.float32
