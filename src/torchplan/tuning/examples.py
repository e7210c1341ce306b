"""Example: a call to make on the model, as often as needed, each time on fresh arguments."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchplan.common import accuracy
from torchplan.common.trees import map_leaves, tensors_in
from torchplan.common.units import format_shape
from torchplan.errors import Error, ExampleError, summarize
from torchplan.nouns.example import Call, decode, hint_for_text
from torchplan.planning.bench import timed
from torchplan.tuning.answers import leaves_of
from torchplan.tuning.snapshot import Snapshot

_NO_GRAPH = "does not require grad"  # in autograd's complaints


class Run(NamedTuple):
    seconds: float  # with the backward pass
    result: Any
    gradients: list[Tensor]


class Example:
    def __init__(self, given: Any, number: int, model: nn.Module) -> None:
        self.given, self._number = given, number
        args, kwargs, self.function = decode(given, model)
        self._arguments = args, kwargs
        # What a function refers to cannot be replaced by copies, so it needs saving and restoring.
        self.captured = list(tensors_in(_captured_by(given))) if self.function else []
        self.differentiates = False  # the call itself does, even with no backward pass after it
        self.went_backward = False

    def tensors(self) -> list[Tensor]:
        return [*tensors_in(self._arguments), *self.captured]

    def run(self, model: nn.Module, backward: bool) -> Run:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module  # ranks make different numbers of calls, so none may synchronize
        records = backward or self.differentiates
        if backward:  # in training, stock casts its weights anew in each step
            torch.clear_autocast_cache()
        with torch.inference_mode(False) if records else contextlib.nullcontext():
            args, kwargs = map_leaves(_fresh, self._arguments)

        inputs = [*model.parameters(), *tensors_in((args, kwargs)), *self.captured]
        sources = [tensor for tensor in inputs if tensor.requires_grad]

        def call() -> tuple[Any, list[Tensor]]:
            with torch.set_grad_enabled(records):
                result = Call(args, kwargs, self.function).on(model)
            return result, _differentiate(result, sources) if backward else []

        devices = {t.device.type for t in (*model.parameters(), *self.tensors())} - {"cpu", "meta"}
        try:
            # Leaving inference mode would also undo set_multithreading_enabled(False).
            leaves = records and torch.is_inference_mode_enabled()
            with torch.inference_mode(False) if leaves else contextlib.nullcontext():
                seconds, (result, gradients) = timed(min(devices, default="cpu"), call)
        except Error:
            raise
        except Exception as error:
            cause, hint = summarize(error), hint_for_text(self.given, model)
            raise ExampleError(
                f"The model rejects {self}. {cause}{'.' * bool(hint)}{hint}"
            ) from error
        gradients += [it.grad for it in sources if it.is_leaf and it.grad is not None]
        self.went_backward |= bool(gradients) or self.differentiates
        return Run(seconds, result, gradients)

    def run_from(self, snapshot: Snapshot, model: nn.Module, backward: bool) -> Run:
        """`run`, and once more with gradients on if the call turns out to take some itself."""
        try:
            return self.run(model, backward)
        except ExampleError as error:
            if backward or self.differentiates or _NO_GRAPH not in str(error.__cause__):
                raise
        self.differentiates = True
        snapshot.rewind()
        return self.run(model, backward)

    def __str__(self) -> str:
        shapes = ", ".join(format_shape(t.shape) for t in self.tensors()[:4] if not t.is_nested)
        return f"example {self._number}" + (f" ({shapes})" if shapes else "")


def _captured_by(function: Any) -> list[Any]:
    if isinstance(function, functools.partial):
        return [function.args, function.keywords, _captured_by(function.func)]
    if not inspect.isfunction(function):
        return []
    try:
        names = inspect.getclosurevars(function)
    except ValueError:  # one of its variables is not set yet
        return []
    return [names.nonlocals, names.globals, function.__defaults__, function.__kwdefaults__]


def _fresh(value: Any) -> Any:
    """Models write to their arguments: to tensors, and to objects such as caches."""
    if isinstance(value, Tensor):
        with torch.inference_mode(False) if value.requires_grad else contextlib.nullcontext():
            tensor = value.detach().clone().requires_grad_(value.requires_grad)
            with torch.enable_grad():
                return tensor if value.is_leaf else tensor.clone()
    if callable(value):
        return value
    try:
        return copy.deepcopy(value)
    except Exception:
        return value


def _differentiate(result: Any, sources: list[Tensor]) -> list[Tensor]:
    """The gradients, apart from those that are left in `grad`."""
    tensors = (leaf for leaf, _ in leaves_of(result) if isinstance(leaf, Tensor))
    outputs = [t for t in tensors if t.grad_fn is not None and t.is_floating_point()]
    if not (outputs and sources):
        return []
    seeds = [accuracy.pattern_like(output) for output in outputs]
    if _has_reentrant_checkpoint(outputs):  # which refuses torch.autograd.grad
        torch.autograd.backward(outputs, seeds)
        return []
    # This way no hook that steps an optimizer or reduces across ranks is run.
    gradients = torch.autograd.grad(outputs, sources, seeds, allow_unused=True)
    return [gradient for gradient in gradients if gradient is not None]


def _has_reentrant_checkpoint(outputs: list[Tensor]) -> bool:
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if "Checkpoint" in type(node).__name__:
                return True
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return False


def wants_backward(model: nn.Module, examples: Sequence[Example], asked: bool | None) -> bool:
    if asked is not None:
        return asked
    if torch.is_inference_mode_enabled():
        return False
    tensors = (tensor for example in examples for tensor in example.tensors())
    return model.training or any(tensor.requires_grad for tensor in tensors)
