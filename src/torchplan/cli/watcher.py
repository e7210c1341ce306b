"""Watcher: tells a script's models from its other modules, and sees to each at its first call."""

import contextlib
import inspect
import io
import itertools
import os
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

import click
import torch
from torch import nn

import torchplan
from torchplan.attaching import installation
from torchplan.cli.soft_placement import soften
from torchplan.common.text import printable
from torchplan.common.trees import map_leaves
from torchplan.native import private
from torchplan.placement import devices
from torchplan.placement.default_device import outside_default_devices
from torchplan.plan import Plan
from torchplan.runtime import fallback

_RULES = ("deterministic", "max_workspace", "tolerance", "flush_denormals")
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
_DRY_RUNS = 8  # of one module. A constructor that makes more calls is where the script works.


def _say(text: str) -> None:
    click.echo("\n".join(map(printable, f"torchplan: {text}".split("\n"))), err=True)


def _numbered(path: Path, number: int) -> Path:
    return path.with_name(f"{path.stem}.{number}{path.suffix}") if number > 1 else path


class Watcher:
    """A model is a module with weights that is called from outside any other that has some."""

    def __init__(
        self,
        tune: bool,
        explain: bool,
        plan: Path | None,
        output: Path | None,
        device: str | None,
        tuning: dict[str, Any],
    ) -> None:
        self._tune, self._explain, self._output, self._tuning = tune, explain, output, tuning
        self._device = device
        numbered = (_numbered(plan, number) for number in itertools.count(1)) if plan else iter(())
        self._plans = [Plan.load(path) for path in itertools.takewhile(Path.is_file, numbered)]
        self._misfit: str | None = "The script called no model." if plan else None
        self._lock = threading.RLock()
        self._modes: weakref.WeakKeyDictionary[nn.Module, set[Any]] = weakref.WeakKeyDictionary()
        self._dry_runs: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._found = self._skipped = False
        self._models: list[nn.Module] = []  # to be saved

    def meet(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        model = module.module if isinstance(module, _WRAPPERS) else module
        mode = (model.training, torch.is_grad_enabled())
        if type(model).__hash__ is None or mode in self._modes.get(model, ()):
            return
        if private.in_backward() or fallback.reason():
            return
        if self._is_dry_run(model):
            return
        with self._lock:
            modes = self._modes.setdefault(model, set())
            is_new, known = not modes, mode in modes
            modes.add(mode)
            if is_new and self._device and model is module:
                self._move(model)
            if known or not _is_model(model):
                return
            try:
                outside_default_devices(self._see_to, model, is_new, args, kwargs)
            except torchplan.Error as error:  # if it is the script's fault, its own call will say
                _say(f"{type(model).__name__} is left as it was. {error}")

    def _move(self, model: nn.Module) -> None:
        """What is on a device already stays there."""
        if {it.device.type for it in model.parameters()} != {"cpu"} or private.is_compiled(model):
            return
        assert self._device
        try:
            device = (
                devices.best_device() if self._device == "auto" else devices.resolve(self._device)
            )
        except torchplan.UsageError as error:
            _say(str(error))
            sys.exit(2)
        name, self._found = type(model).__name__, True
        if device.type == "cpu":
            _say(f"{name} stays on the CPU.")
            return
        try:
            outside_default_devices(torchplan.place, model, device)
        except torchplan.Error as error:
            _say(f"{name} stays on the CPU. {error}")
        else:
            soften()
            _say(f"{name} runs on {device}.")

    def _is_dry_run(self, model: nn.Module) -> bool:
        """Constructors call a model, or its parts, to find out sizes or to warm it up."""
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name not in _CONSTRUCTORS:
            frame = frame.f_back
        if frame is None:
            return False
        self._skipped |= _is_model(model)
        self._dry_runs[model] = self._dry_runs.get(model, 0) + 1
        return self._dry_runs[model] <= _DRY_RUNS

    def _see_to(self, model: nn.Module, is_new: bool, args: Any, kwargs: dict[str, Any]) -> None:
        name, backward = type(model).__name__, None if torch.is_grad_enabled() else False
        limited = any(
            self._tuning[key] is not None for key in ("max_memory", "budget", "max_error")
        )
        example: Any = args or dict(kwargs)
        if args and kwargs:
            args, kwargs = map_leaves(_detached, (args, kwargs))

            def example(it: nn.Module) -> Any:
                return it(*args, **kwargs)

        if is_new:
            self._found = True
            self._apply(model)
            inside = set(model.modules())
            self._models = [*(it for it in self._models if it not in inside), model]
        with contextlib.redirect_stdout(io.StringIO()):  # these calls are not the script's
            if self._tune and any(private.hook_tables(nn.ModuleList([model]))) and not limited:
                torchplan.tune(model, **self._tuning)
                _say(f"{name} has hooks, so each layer is tuned as the script reaches it.")
            elif self._tune:
                plan = torchplan.tune(model, example, backward=backward, **self._tuning)
                _say(f"{name}: {plan.outcome}")
            else:
                rules = {key: self._tuning[key] for key in _RULES}
                if any(value is not None for value in rules.values()):
                    torchplan.require(model, "*", **rules)
            if self._explain:
                _say(str(torchplan.explain(model, example, backward=backward)))
        self._save()

    def _apply(self, model: nn.Module) -> None:
        for plan in self._plans:
            try:
                torchplan.apply(model, plan, self._tuning["on_miss"])
            except torchplan.PlanError as error:
                self._misfit = self._misfit and str(error)
            else:
                self._misfit = None
                self._plans.append(self._plans.pop(self._plans.index(plan)))  # for a twin, the next
                return

    def _save(self) -> None:
        """Under torchrun, the first rank writes."""
        if self._output and os.environ.get("RANK", "0") == "0":
            for number, model in enumerate(self._models, 1):
                torchplan.plan_of(model).save(_numbered(self._output, number))
        elif not self._output:
            self._models.clear()

    def finish(self) -> None:
        if self._misfit:
            _say(f"The plan was not applied. {self._misfit}")
        elif not self._found:
            _say(f"The script called no model{' outside a constructor' * self._skipped}.")
        try:
            self._save()
        except torchplan.Error as error:
            _say(str(error))


def _is_model(module: nn.Module) -> bool:
    if private.is_compiled(module) or next(module.parameters(), None) is None:
        return False
    return any(installation.operations_in(each) for each in module.modules())


def _detached(value: Any) -> Any:
    is_tensor = isinstance(value, torch.Tensor)
    return value.detach().requires_grad_(value.requires_grad) if is_tensor else value
