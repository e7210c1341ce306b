"""tune: find the fastest right candidate for every layer."""

import functools
import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import msgspec
from torch import nn

from torchplan.attaching import installation
from torchplan.common.units import parse_size
from torchplan.errors import PlanWarning, UsageError
from torchplan.native import extension
from torchplan.nouns.choice import ErrorBound, OnMiss, WeightCheck
from torchplan.plan import Plan
from torchplan.tuning import tuner
from torchplan.tuning.threads import Goal, tune_for, using
from torchplan.tuning.trial_runs import trial_runs
from torchplan.verbs import arguments
from torchplan.verbs.plans import snapshot


def tune(
    model: nn.Module,
    *examples: Any,
    backward: bool | None = None,
    deterministic: bool | None = None,
    max_workspace: int | str | None = None,
    max_memory: int | str | None = None,
    tolerance: float | None = None,
    budget: float | None = None,
    on_miss: OnMiss | None = None,
    flush_denormals: bool | None = None,
    weight_check: WeightCheck | None = None,
    progress: tuner.Progress | None = None,
    max_error: float | None = None,
    metric: Callable[[Any, Any], Any] | None = None,
    threads: int | Goal | None = None,
) -> Plan:
    """Times every candidate of every layer on the examples, and makes the model use the best.

    An example is a tensor, a tuple of arguments, a mapping of keyword arguments, or a function
    that takes the model. With none, each problem is tuned when the model first meets it. Weights,
    buffers, gradients, inputs and random state are left as they were. None for an option keeps
    what is in force.

    Args:
        backward: Tune the wanted gradients too. By default, if the model is training or an
            example requires grad.
        deterministic: Bar candidates whose results can differ from run to run.
        max_workspace: The most scratch memory for any one call: bytes, or text such as "256MiB".
        max_memory: The most for weights, activations, packed weights and scratch together.
        budget: Seconds for tuning, which go to the costliest layers first.
        tolerance: The largest error in a layer, as a share of its largest output.
        on_miss: For a problem that the plan lacks: "nearest", "tune", "stock" or "error".
        flush_denormals: Treat numbers below the normal range as zero, within each layer.
        weight_check: "full" reads every weight in every call to see whether it has changed.
        progress: Called with the steps done, the steps in all, and what comes next.
        max_error: Lets layers run in narrower arithmetic without gradients, while the model's
            outputs stay this close to the untuned model's, as a share of the largest. It needs
            real examples, eight or more.
        metric: Takes the tuned and the stock outputs, and gives the error that max_error bounds.
        threads: The number of torch's threads to tune for, or "latency" or "throughput" to search
            for the best. torch's own setting stays: call `torch.set_num_threads(plan.threads)`.
    """
    rules = arguments.rules_from(deterministic, max_workspace, tolerance, flush_denormals)
    backward = arguments.flag(backward, "backward")
    limit = None if max_memory is None else parse_size(max_memory, "max_memory")
    deadline = time.perf_counter() + arguments.seconds(budget, "budget")
    if not examples and (limit is not None or budget is not None):
        raise UsageError("max_memory and budget are for a whole pass, and so need an example.")
    if not (progress is None or callable(progress)):
        raise UsageError(f"progress must be a function of three arguments, got {progress!r}.")
    if on_miss is None and not examples:
        on_miss = "tune"
    count, goal = arguments.threads(threads, bool(examples))
    outcome = None
    with using(count), installation.editing(model) as layers:
        root = layers[""]
        extension.warn_if_missing()
        bound, metric = arguments.error_bound(max_error, metric, root, bool(examples))
        if examples:
            _replace_bound(layers, bound)
        for layer in layers.values():
            layer.settings = arguments.updated_settings(
                layer.settings, rules, on_miss, weight_check
            )
            if limit is not None:
                layer.settings = msgspec.structs.replace(layer.settings, max_memory=limit)
            layer.packed.clear()
        if examples:
            with trial_runs(model, layers, examples, backward) as runs:
                tuning = functools.partial(tuner.tune, runs, progress or (lambda *_: None), metric)
                outcome = tune_for(goal, runs, tuning, deadline) if goal else tuning(deadline)
        root.metric = metric
    if outcome:
        logging.getLogger("torchplan").info("Tuned %s: %s", type(model).__name__, outcome)
    with using(outcome.threads[0].threads if outcome and goal else count):
        return snapshot(model, outcome)


def _replace_bound(layers: installation.Layers, bound: ErrorBound | None) -> None:
    """A max_error is for one module's outputs, and says nothing of its parts' or its owner's."""
    root, message = layers[""], ""
    if bound and root.settings.bound and not root.own_bound():
        message = "This is part of a model with a max_error of its own, which no longer holds."
    elif not bound and any(it.plan.narrows() for it in layers.values()):
        message = "Layers that another module's max_error had narrowed go back to full precision."
    if message:
        warnings.warn(f"{message} Tune the whole model with max_error.", PlanWarning, stacklevel=3)
    for layer in layers.values():
        layer.settings = msgspec.structs.replace(layer.settings, bound=bound)
