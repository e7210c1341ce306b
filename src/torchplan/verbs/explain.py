"""explain: what runs in every layer, how long it takes, and why not something else."""

import statistics
import sys
from collections import Counter
from typing import Any

from torch import nn

from torchplan.attaching import installation, placing
from torchplan.errors import UsageError
from torchplan.explaining.advice import advise
from torchplan.explaining.estimates import Estimates
from torchplan.explaining.graphs import GraphRecorder
from torchplan.explaining.recorder import Recorder
from torchplan.native import extension, private
from torchplan.nouns.machine import Machine
from torchplan.nouns.problem import GRADIENTS
from torchplan.report.report import Report
from torchplan.report.rows import Fallback, Findings
from torchplan.tuning import shortfalls
from torchplan.tuning.memory_tracker import MemoryTracker
from torchplan.tuning.trial_runs import TrialRuns, trial_runs
from torchplan.verbs import arguments

_MOST_PASSES = 5
_SECONDS = 0.5  # after which no further pass is timed


def explain(
    model: nn.Module,
    *examples: Any,
    backward: bool | None = None,
    kernels: bool = False,
    advice: bool = True,
) -> Report:
    """Runs a stock or tuned model on the examples and reports on each layer. It changes nothing.

    Examples and `backward` are as in `tune`. With `kernels`, each row also lists the operators,
    oneDNN primitives and GPU kernels that ran. `advice` takes a few seconds at most.
    """
    if not examples:
        raise UsageError("explain needs an example to run the model on, such as an input tensor.")
    backward, recorder = arguments.flag(backward, "backward"), GraphRecorder(bool(kernels))
    with (
        installation.editing(model, keep=False) as layers,
        trial_runs(model, layers, examples, backward, keep=False) as runs,
    ):
        recorder.tuned = any(layer.plan.choices for layer in layers.values())
        layers = runs.layers
        layers[""].warn_of_other_weights()
        if arguments.flag(advice, "advice"):
            recorder.estimates = Estimates(infers=not runs.backward)
        runs.install(recorder)
        findings = _findings(model, runs, recorder)
        if recorder.estimates:
            findings.advice = advise(findings, recorder.estimates, runs)
    return Report(findings)


def _findings(model: nn.Module, runs: TrialRuns, recorder: GraphRecorder) -> Findings:
    layers, seconds = runs.layers, _time_passes(runs, recorder)
    resident = runs.resident_bytes() + sum(it.packed.nbytes() for it in layers.values())
    rows = recorder.finish(seconds)
    went_backward = any(it.went_backward for it in runs.examples)
    for row in rows:
        row.memory = row.memory and row.memory + resident
    fallbacks = recorder.fallbacks + Counter(
        {(name, reason): n for name, it in layers.items() for reason, n in it.fallbacks.items()}
    )
    rules = [r for it in layers.values() for r in (it.settings.rules, *it.plan.rules.values())]
    placement = placing.placement_of(model)
    return Findings(
        model=type(model).__name__,
        machine=str(Machine.here()),
        seconds=seconds,
        backward=went_backward or any(row.direction in GRADIENTS for row in rows),
        rows=rows,
        fallbacks=[Fallback(*key, count) for key, count in fallbacks.items()],
        nondeterministic=sorted(recorder.uncovered),
        determinism_asked=any(each.deterministic for each in rules),
        notes=_notes(model, layers[""].settings.capture) + shortfalls.copies_missed(runs),
        placement=placement,
        max_memory=layers[""].settings.max_memory,
        graphs=[*recorder.graphs.values()],
        outside_kernels=recorder.outside_kernels,
        draws=sorted(recorder.draws) if placement else [],
        bound=layers[""].own_bound(),
    )


def _time_passes(runs: TrialRuns, recorder: Recorder) -> float:
    """The first pass finds the cached calls and counts memory. Gives the median of the others."""
    recorder.tracker = MemoryTracker(sys.maxsize, 0)
    with recorder.tracker.keeping():
        for example in runs.examples:
            runs.time(example)
    recorder.tracker = None
    passes: list[float] = []
    while not passes or (len(passes) < _MOST_PASSES and sum(passes) < _SECONDS):
        recorder.start_pass(discard_times=not passes)
        passes.append(sum(runs.time(example) for example in runs.examples))
    return statistics.median(passes)


def _notes(model: nn.Module, capture: bool) -> list[str]:
    notes = [f"Our own kernels are off: {extension.missing}."] if extension.missing else []
    if not capture:
        notes.append(
            "No graph is captured: in tuning, none gained or the limits left no room. "
            "Tuning again looks anew."
        )
    if hidden := [name for name, module in model.named_modules() if private.is_compiled(module)]:
        notes.append(f"TorchScript or torch.compile hides what runs in {', '.join(hidden[:3])}.")
    return notes
