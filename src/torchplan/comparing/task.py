"""Task: what every runtime is asked to do, and how its answer is judged."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchplan.common import accuracy
from torchplan.common.trees import map_leaves, tensors_in
from torchplan.nouns.example import Call
from torchplan.tuning.answers import values_in

Runner = Callable[[], Any]


class Task(NamedTuple):
    model: nn.Module
    call: Call
    trains: bool = False  # a step is the forward and the backward pass

    def inputs(self) -> list[Tensor]:
        return [*tensors_in((self.call.args, self.call.kwargs))]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Task":
        """With each input tensor replaced."""
        args, kwargs = map_leaves(
            lambda it: function(it) if isinstance(it, Tensor) else it, self.call[:2]
        )
        return self._replace(call=Call(args, kwargs, self.call.function))

    def runner(self) -> Runner:
        """On the model as it is. For inference, the caller turns gradients off."""
        model, call, inputs = self.model, self.call, self.inputs()

        def step() -> list[Tensor]:
            torch.manual_seed(0)
            model.zero_grad()
            for each in inputs:
                each.grad = None
            outputs = [it for it in tensors_in(call.on(model)) if it.requires_grad]
            torch.autograd.backward([it.square().mean() for it in outputs])
            return [it.detach() for it in outputs]

        return step if self.trains else lambda: call.on(model)


def outputs_of(result: Any) -> list[Tensor]:
    """Copies of its tensors and arrays, or else of whatever can be compared."""

    def copied(value: Any) -> Any:
        return torch.as_tensor(value).clone() if hasattr(value, "__array__") else value

    return [*tensors_in(map_leaves(copied, result))] or [it.data for it in values_in(result)]


def difference(actual: list[Tensor], expected: list[Tensor]) -> float:
    """The largest, as a share of an output's largest value. Tokens and labels must be equal."""

    def error(got: Tensor, wanted: Tensor) -> float:
        got = got.reshape(wanted.shape).to(wanted)
        if wanted.is_floating_point():
            return accuracy.relative_error(got, wanted)
        return 0.0 if got.equal(wanted) else math.inf

    if [it.numel() for it in actual] != [it.numel() for it in expected]:
        return math.inf
    return max(map(error, actual, expected), default=0.0)
