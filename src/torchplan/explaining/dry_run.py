"""The problems that a model would pose on a GPU, found without one."""

import contextlib
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchplan.candidates import HANDLERS, through_handler
from torchplan.native.layout import suggested_layout
from torchplan.nouns.operation import Operands, Operation, Options
from torchplan.nouns.problem import Direction, Problem

CallSite = tuple[str, Problem]  # with the name of the layer


class _Listener(TorchFunctionMode):
    def __init__(self, autocast: str | None) -> None:
        super().__init__()
        self.layers = [""]  # those that are running, innermost last
        self.sites: dict[CallSite, None] = {}
        self._autocast = autocast

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in HANDLERS:
            with contextlib.suppress(_Noted):
                through_handler(func, self._note, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def _note(self, operation: Operation[Any], operands: Operands, options: Options) -> None:
        if operation.kind in ("conv", "rnn"):
            problem = operation.problem(operands, options)
            if problem is not None and 0 not in problem.input:
                problem = self._on_gpu(operation, problem, operands)
                for direction in _directions(operation, operands):
                    self.sites[self.layers[-1], problem.towards(direction)] = None
        raise _Noted

    def _on_gpu(self, operation: Operation[Any], problem: Problem, operands: Operands) -> Problem:
        dtype = problem.dtype if problem.dtype == "float64" else self._autocast or problem.dtype
        follows = operation.kind == "conv" and dtype != "float64"
        last = follows and "channels_last" in map(suggested_layout, operands[:2])
        layout = "channels_last" if last else "contiguous"
        return msgspec.structs.replace(problem, device="cuda", dtype=dtype, layout=layout)


class _Noted(Exception):
    """Leaves a handler once it has shown its call."""


def _directions(operation: Operation[Any], operands: Operands) -> list[Direction]:
    recorded = torch.is_grad_enabled()
    tracked = [recorded and isinstance(each, Tensor) and each.requires_grad for each in operands]
    if "backward" in operation.directions:
        return ["backward" if any(tracked) else "forward"]
    gradients = zip(operation.directions[1:], tracked, strict=False)
    return ["forward", *(direction for direction, wanted in gradients if wanted)]


def sites_of(
    model: nn.Module, example: Callable[[nn.Module], Any], autocast: str | None = None
) -> list[CallSite]:
    """Its convolutions and recurrent calls in order, with their gradients if it is training.

    It is called once where it is, which may be the meta device.
    """
    listener = _Listener(autocast)
    names = {module: name for name, module in model.named_modules()}

    def enter(module: nn.Module, *_: Any) -> None:
        listener.layers.append(names[module])

    def leave(*_: Any) -> None:
        listener.layers.pop()

    with contextlib.ExitStack() as hooks:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        with torch.set_grad_enabled(model.training), listener:
            example(model)
    return list(listener.sites)
