"""Checks on what users pass to the verbs."""

import fnmatch
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, cast, get_args

import msgspec
import torch
from torch import nn

from torchplan.candidates import OPERATIONS, is_known, known_names
from torchplan.common.text import layer_label
from torchplan.common.units import parse_size
from torchplan.errors import UsageError, suggest
from torchplan.nouns.choice import ErrorBound, OnMiss, Settings, WeightCheck
from torchplan.nouns.rules import Rules, overlay
from torchplan.runtime.layer import Layer
from torchplan.store.plan_file import normal_name
from torchplan.tuning.threads import Goal

LayerSelector = str | type[nn.Module] | nn.Module
Selection = LayerSelector | Sequence[LayerSelector]

# Names that `exclude` takes even where nothing answers to them, so that one script runs anywhere.
_RESERVED = ("cudnn", "depthwise", "fft", "fused", "gemm", "upcast")
_MOST_THREADS = 1024


def flag(value: object, what: str) -> bool | None:
    if value is None or isinstance(value, bool):
        return value
    raise UsageError(f"{what} must be True, False or None, got {value!r}.")


def seconds(value: Any, what: str) -> float:
    if value is None:
        return math.inf
    if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
        return float(value)
    raise UsageError(f"{what} must be a number of seconds from 0 up, got {value!r}.")


def threads(value: Any, has_examples: bool) -> tuple[int, Goal | None]:
    """The number to start with, and what to search for."""
    if value is None:
        return torch.get_num_threads(), None
    if not has_examples:
        raise UsageError("threads is for timing a whole pass, and so needs an example.")
    if isinstance(value, str) and value in get_args(Goal):
        return torch.get_num_threads(), cast(Goal, value)
    if type(value) is not int or not 1 <= value <= _MOST_THREADS:
        raise UsageError(
            f"threads must be from 1 to {_MOST_THREADS}, 'latency' or 'throughput', got {value!r}."
            + suggest(str(value), get_args(Goal))
        )
    return value, None


def _one_of(value: object, what: str, allowed: tuple[str, ...]) -> Any:
    if value not in allowed:
        names = ", ".join(map(repr, allowed))
        raise UsageError(
            f"{what} must be one of {names}, got {value!r}.{suggest(str(value), allowed)}"
        )
    return value


def candidate_name(given: object, extra: Iterable[str] = ()) -> str:
    if not isinstance(given, str):
        raise UsageError(f"A candidate is named by a string such as 'winograd', got {given!r}.")
    name, known = normal_name(given).removesuffix(".*"), [*known_names(), *extra]
    if name not in known and not is_known(name):
        variants = [each for each in known if each.endswith(f".{name}")]
        families = ", ".join(sorted({each.partition(".")[0] for each in known}))
        hint = suggest(name, known) or f" The families are {families}."
        raise UsageError(
            f"There is no candidate {given!r}."
            + (f" Did you mean {variants[0]!r}?" if variants else hint)
        )
    return name


def operation_names(op: object) -> list[str] | None:
    """For one operation such as "conv2d", or a kind of them such as "conv"."""
    if op is None:
        return None
    name = normal_name(str(op))
    names = [each.name for each in OPERATIONS.values() if name in (each.name, each.kind)]
    if not names:
        known = sorted({*OPERATIONS, *(each.kind for each in OPERATIONS.values())})
        hint = suggest(name, known) or f" The operations are {', '.join(known)}."
        raise UsageError(f"There is no operation {op!r}.{hint}")
    return names


def rules_from(
    deterministic: object,
    max_workspace: object,
    tolerance: Any,
    flush_denormals: object,
    exclude: Any = None,
) -> Rules:
    is_number = isinstance(tolerance, int | float) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
        raise UsageError(f"tolerance must be a number from 0 up, such as 1e-5, got {tolerance!r}.")
    if exclude is not None:
        names = exclude if isinstance(exclude, list | tuple | set | frozenset) else [exclude]
        exclude = tuple(sorted({candidate_name(name, _RESERVED) for name in names}))
    return Rules(
        deterministic=flag(deterministic, "deterministic"),
        max_workspace=None if max_workspace is None else parse_size(max_workspace, "max_workspace"),
        tolerance=None if tolerance is None else float(tolerance),
        exclude=exclude,
        flush_denormals=flag(flush_denormals, "flush_denormals"),
    )


def error_bound(
    max_error: Any, metric: Any, root: Layer, has_examples: bool
) -> tuple[ErrorBound | None, Any]:
    """With its metric. What is not given stays as it is in force."""
    old, module = root.own_bound(), root.module()
    assert module is not None
    is_number = isinstance(max_error, numbers.Real) and not isinstance(max_error, bool)
    if max_error is not None and not (is_number and 0 <= max_error < math.inf):
        raise UsageError(f"max_error must be a number from 0 up, such as 0.01, got {max_error!r}.")
    if not (metric is None or callable(metric)):
        raise UsageError(f"metric must be a function of two outputs, got {metric!r}.")
    if max_error is None and metric is None and not (old and has_examples):
        return old, root.metric
    if not has_examples:
        raise UsageError("max_error is measured on the model's outputs, and so needs examples.")
    if max_error is None and old is None:
        raise UsageError("metric measures the error that max_error bounds. Give max_error too.")
    if max_error is None and old:
        max_error, metric = old.max_error, metric or (root.metric if old.metric else None)
        if old.metric and metric is None:
            raise UsageError(
                f"The max_error in force is by the metric {old.metric!r}, which no file or copy "
                "holds. Pass metric again, or another max_error."
            )
    name = "" if metric is None else getattr(metric, "__name__", type(metric).__name__)
    return ErrorBound(
        max_error=float(max_error), modules=len([*module.modules()]), metric=name
    ), metric


def updated_settings(
    base: Settings, rules: Rules, on_miss: object, weight_check: object
) -> Settings:
    changes: dict[str, Any] = {"rules": overlay(base.rules, rules)}
    if on_miss is not None:
        changes["on_miss"] = _one_of(on_miss, "on_miss", get_args(OnMiss))
    if weight_check is not None:
        changes["weight_check"] = _one_of(weight_check, "weight_check", get_args(WeightCheck))
    return msgspec.structs.replace(base, **changes)


def select_layers(model: nn.Module, selection: Selection) -> dict[str, nn.Module]:
    """The chosen modules and their descendants, by their names in `named_modules()`."""
    selectors = selection if isinstance(selection, list | tuple) else [selection]
    if not selectors:
        raise UsageError("The list of layers is empty. Use '*' for all of them.")
    every_name = dict(model.named_modules(remove_duplicate=False))
    chosen: set[nn.Module] = set()
    for selector in selectors:
        for module in _matches(selector, every_name):
            if module not in chosen:
                chosen.update(module.modules())
    return {name: module for name, module in model.named_modules() if module in chosen}


def _matches(selector: object, modules: dict[str, nn.Module]) -> list[nn.Module]:
    if isinstance(selector, str):
        if selector in modules:
            return [modules[selector]]
        found = [m for name, m in modules.items() if fnmatch.fnmatchcase(name, selector.strip())]
        if not found and "," in selector:  # several, as tables print them
            return [m for part in selector.split(",") for m in _matches(part.strip(), modules)]
        if not found and selector.strip() == layer_label(""):
            return [modules[""]]
        examples = ", ".join(map(repr, list(modules)[1:6]))
        hint = "" if found else suggest(selector, modules) or f" Its names start with {examples}."
        complaint = f"No layer of the model matches {selector!r}.{hint}"
    elif isinstance(selector, type) and issubclass(selector, nn.Module):
        found = [module for module in modules.values() if isinstance(module, selector)]
        complaint = f"No layer of the model is a {selector.__name__}."
    elif isinstance(selector, nn.Module):
        found = [module for module in modules.values() if module is selector]
        complaint = f"This {type(selector).__name__} is not part of the model."
    else:
        found = []
        complaint = (
            f"Layers are given by name, glob, class or module, or in a list. Got {selector!r}."
        )
    if not found:
        raise UsageError(complaint)
    return found
