"""Turns batch norm calls and modules into problems."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchplan.candidates.batch_norm.backends import call
from torchplan.candidates.batch_norm.problem import BatchNormProblem
from torchplan.candidates.calls import same_floats
from torchplan.native.layout import layouts_differ, suggested_layout
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.operation import Dispatch, ForwardBackward, Operands, Options

_RANKS = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}


class BatchNorm(ForwardBackward[BatchNormProblem]):
    """The one option is `training`."""

    name = kind = "batch_norm"
    problem_type = BatchNormProblem
    module_types = tuple(_RANKS)

    def __init__(self, candidates: list[Candidate[BatchNormProblem]]) -> None:
        self.candidates = candidates
        self.handlers = {F.batch_norm: self._handler, torch.batch_norm: self._aten_handler}
        self.shortcut = self._shortcut

    def _handler(
        self,
        dispatch: Dispatch,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Any:
        if eps <= 0 or (training and (input.dim() < 2 or input.numel() == input.size(1))):
            return NotImplemented  # F.batch_norm has checks of its own for these
        operands = (input, weight, bias, running_mean, running_var, momentum, eps)
        return dispatch(self, operands, (training,))

    def _aten_handler(self, dispatch: Dispatch, *arguments: Any) -> Any:
        if len(arguments) != 9:
            return NotImplemented
        return dispatch(self, (*arguments[:5], *arguments[6:8]), (arguments[5],))

    def _shortcut(self, dispatch: Dispatch, module: Any, input: Tensor) -> Any:
        state = module.__dict__
        try:
            parameters, buffers = state["_parameters"], state["_buffers"]
            tensors = (parameters["weight"], parameters["bias"])
            statistics = (buffers["running_mean"], buffers["running_var"])
        except KeyError:  # something computes it
            return NotImplemented
        if not state.keys().isdisjoint((*parameters, *buffers, "_check_input_dim")):
            return NotImplemented  # the instance's own come first
        training, momentum = state["training"], state["momentum"]
        if (
            statistics[0] is None
            or state["eps"] <= 0
            or input.ndim not in _RANKS.get(type(module), ())
        ):
            return NotImplemented
        if training:
            count, shape = buffers.get("num_batches_tracked"), input.shape
            usual = state["track_running_stats"] and momentum is not None and count is not None
            if not usual or shape.numel() == shape[1]:
                return NotImplemented
            count.add_(1)
        operands = (input, *tensors, *statistics, momentum if training else 0.0, state["eps"])
        return dispatch(self, operands, (training,))

    def sketches(self, module: Any, **common: Any) -> list[BatchNormProblem]:
        ranks = next((ranks for kind, ranks in _RANKS.items() if isinstance(module, kind)), ())
        return [
            BatchNormProblem(
                **common,
                input=(2, module.num_features, *[4] * (rank - 2)),
                training=training,
                affine=module.affine,
                tracks=module.track_running_stats,
            )
            for rank in ranks
            for training in (False, True)
        ]

    def stock(self, operands: Operands, options: Options) -> Any:
        return call(operands, options[0])

    def problem(self, operands: Operands, options: Options) -> BatchNormProblem | None:
        image, weight, bias, mean, variance, *numbers = operands
        vectors = [each for each in (weight, bias, mean, variance) if each is not None]
        if not same_floats(image) or any(each.shape != image.shape[1:2] for each in vectors):
            return None
        if (mean is None) != (variance is None) or any(isinstance(n, Tensor) for n in numbers):
            return None
        if mean is not None and (mean.requires_grad or variance.requires_grad):
            return None
        mixed = not same_floats(image, *vectors)
        if mixed and not (
            image.itemsize == 2 and same_floats(image.new_empty(0).float(), *vectors)
        ):
            return None
        problem = BatchNormProblem(
            **self.basics(image),
            layout=suggested_layout(image),
            training=bool(options[0]),
            affine=weight is not None and bias is not None,
            tracks=mean is not None,
            mixed=mixed,
        )
        return problem if problem.is_valid() else None

    def updated(self, problem: BatchNormProblem) -> tuple[int, ...]:
        return (3, 4) if problem.training and problem.tracks else ()

    def trial_operands(self, problem: BatchNormProblem, operands: Operands) -> Operands:
        updated = self.updated(problem)
        return tuple(each.clone() if at in updated else each for at, each in enumerate(operands))

    def holdable(self, problem: BatchNormProblem) -> bool:
        return self.passes_layout(problem) and layouts_differ(problem.input)

    def passes_layout(self, problem: BatchNormProblem) -> bool:
        return len(problem.input) in (4, 5)

    def follows_layout(self, problem: BatchNormProblem) -> bool:
        """In training, ATen's CPU kernel sums less accurately in channels_last."""
        return not (problem.training and problem.device == "cpu") and self.passes_layout(problem)
