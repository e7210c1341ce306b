"""The few changes that would gain most for a model, each with the line to type."""

from collections.abc import Iterator

import torch
from torch import nn

from torchplan.candidates import OPERATIONS
from torchplan.capture.tree import Tree
from torchplan.common.text import counted, some
from torchplan.explaining.estimates import BATCHED, PRECISIONS, TIMES_THE_BATCH, TUNED, Estimates
from torchplan.nouns.candidate import STOCK
from torchplan.planning import frontier
from torchplan.report.rows import Advice, Findings
from torchplan.runtime.observer import Observer
from torchplan.tuning import threads
from torchplan.tuning.trial_runs import TrialRuns

_MOST, _LEAST_GAIN = 3, 1.05  # of those that keep the answers
_SHORT, _LONG = 0.005, 1.0  # seconds for a pass: fewer threads may gain; too long to try others
_MANY_THREADS = 4
_WORTH_COMPILING = 5e-4  # seconds, since torch.compile adds its own guards to each call


def advise(findings: Findings, estimates: Estimates, runs: TrialRuns) -> list[Advice]:
    """The best first, and then those that change the answers."""
    if not (findings.rows and findings.seconds > 0):
        return []
    tuned = any(layer.plan.choices for layer in runs.layers.values())
    exact = [
        *_tuning(findings, estimates, tuned),
        *_hooks(findings, runs.model, tuned),
        *_torch_calls(findings),
        *_batch(findings, estimates),
        *_threads(findings, runs),
    ]
    best = sorted((it for it in exact if it.gain >= _LEAST_GAIN), key=lambda it: -it.gain)
    return [*best[:_MOST], *_max_error(findings, estimates)]


def _gain(findings: Findings, saved: float) -> float:
    return round(frontier.gain(findings.seconds, saved), 2)


def _tuning(findings: Findings, estimates: Estimates, tuned: bool) -> Iterator[Advice]:
    gain = _gain(findings, estimates.saved(TUNED))
    what = "Tune the model. The estimate leaves out fusion, which often gains more."
    what = "Tune with these examples too: some of their calls are not in the plan." * tuned or what
    yield Advice(gain, "estimated", what, "torchplan.tune(model, *examples)", "torchplan tune")


def _hooks(findings: Findings, model: nn.Module, tuned: bool) -> Iterator[Advice]:
    """One native call would be left, and its share of the time between the kernels."""
    line = "handle.remove()  # what registering the hook gave"
    split = [it for it in findings.graphs if " hook" in it.uncaptured]
    if native := split and sum(graph.native_calls for graph in findings.graphs):
        outermost = min(split, key=lambda graph: len(graph.layer))
        what = (
            f"Remove hooks: {outermost.uncaptured} splits the graph of {some([outermost.layer])}."
        )
        saved = (findings.outside_kernels or 0.0) * native / (native + 1)
        yield Advice(_gain(findings, saved), "estimated", what, line)
    elif tuned and _is_on_cpu(findings) and " hook" in (obstacle := Tree(model).obstacle()):
        what = f"Remove hooks, and tune again: {obstacle} keeps the model from being a graph."
        saved = findings.seconds - sum(row.total for row in findings.rows)
        yield Advice(_gain(findings, saved), "at most", what, line)


def _is_on_cpu(findings: Findings) -> bool:
    return all(row.device in ("", "cpu") for row in findings.rows)


def _torch_calls(findings: Findings) -> Iterator[Advice]:
    outside = {call.op for graph in findings.graphs for call in graph.torch_calls} - {*OPERATIONS}
    rows = [row for row in findings.rows if row.ran == STOCK and row.op in outside]
    rows.sort(key=lambda row: -row.total)
    if (seconds := sum(row.total for row in rows)) > _WORTH_COMPILING:
        ops, layers = some(row.op for row in rows), some(row.layer for row in rows)
        what = f"Try compiling the calls that torchplan has no kernel for: {ops}, in {layers}."
        line = "compiled = torch.compile(model)  # time it: it may lose"
        yield Advice(_gain(findings, seconds), "at most", what, line)


def _batch(findings: Findings, estimates: Estimates) -> Iterator[Advice]:
    if saved := estimates.saved(BATCHED):
        saved += (findings.outside_kernels or 0.0) * (1 - 1 / TIMES_THE_BATCH)
        sizes = f"{TIMES_THE_BATCH * estimates.batch}, not {estimates.batch}"
        what = f"Use a batch of {sizes}. The gain is for each item."
        line = "model(torch.cat((x1, x2, x3, x4)))  # for each argument"
        yield Advice(_gain(findings, saved), "estimated", what, line)


def _threads(findings: Findings, runs: TrialRuns) -> Iterator[Advice]:
    now, *others = threads.counts()
    fewer = findings.seconds < _SHORT or now > _MANY_THREADS
    rivals = [it for it in others if it > now][:1] + [it for it in others if it < now][:fewer]
    affordable = findings.seconds < _LONG and findings.max_memory is None
    if rivals and affordable and _is_on_cpu(findings):
        runs.install(Observer())  # under which nothing is tuned, counted or warned of
        trials = threads.search(runs, "latency", [now, *rivals])
        best, present = trials[0], next(it for it in trials if it.threads == now)
        if best.seconds:
            yield Advice(
                round(present.seconds / best.seconds, 2),
                "measured",
                f"Use {counted(best.threads, 'thread')}, not {torch.get_num_threads()}.",
                f"torch.set_num_threads({best.threads})",
                f"--threads {best.threads}",
            )


def _max_error(findings: Findings, estimates: Estimates) -> Iterator[Advice]:
    """Each budget must gain on the one before it, and the first on tuning alone."""
    last = _gain(findings, estimates.saved(TUNED))
    for budget, precisions in PRECISIONS.items():
        gain = _gain(findings, estimates.saved(TUNED, *precisions))
        if gain >= last * _LEAST_GAIN**2:
            what = f"Allow an error of {budget:.0%} of the largest output. It needs real examples."
            line = f"torchplan.tune(model, *examples, max_error={budget:g})"
            yield Advice(gain, "at most", what, line, f"--max-error {budget:g}")
            last = gain
