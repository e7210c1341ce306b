"""The few changes that would gain most for a model, each with the line to type."""

from collections.abc import Iterator

import torch

from torchplan.candidates import OPERATIONS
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


def advise(findings: Findings, estimates: Estimates, runs: TrialRuns) -> list[Advice]:
    """The best first, and then those that change the answers."""
    if not (findings.rows and findings.seconds > 0):
        return []
    tuned = any(layer.plan.choices for layer in runs.layers.values())
    exact = [
        *_tuning(findings, estimates, tuned),
        *_hooks(findings),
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


def _between_calls(findings: Findings, calls: int) -> float:
    """The part of the time outside kernels that so many of the native calls take."""
    native = sum(graph.native_calls for graph in findings.graphs)
    return (findings.outside_kernels or 0.0) * min(calls, native) / (native + 1)


def _hooks(findings: Findings) -> Iterator[Advice]:
    split = [it for it in findings.graphs if " hook" in it.uncaptured]
    if split:
        native = sum(graph.native_calls for graph in findings.graphs)
        outermost = min(split, key=lambda graph: len(graph.layer))
        what = f"Remove hooks: {outermost.uncaptured} keeps {some([outermost.layer])} from being"
        gain = _gain(findings, _between_calls(findings, native))
        line = "handle.remove()  # the handle that registering the hook gave"
        yield Advice(gain, "estimated", f"{what} one graph.", line)


def _torch_calls(findings: Findings) -> Iterator[Advice]:
    outside = {call.op for graph in findings.graphs for call in graph.torch_calls} - {*OPERATIONS}
    rows = [row for row in findings.rows if row.ran == STOCK and row.op in outside]
    if rows:
        rows.sort(key=lambda row: -row.total)
        calls = sum(row.calls for row in rows)
        ops, layers = some(row.op for row in rows), some(row.layer for row in rows)
        what = f"Compile the {counted(calls, 'call')} that torchplan has no kernel for: {ops}"
        saved = sum(row.total for row in rows) + _between_calls(findings, calls)
        yield Advice(_gain(findings, saved), "at most", f"{what}, in {layers}.", "model.compile()")


def _batch(findings: Findings, estimates: Estimates) -> Iterator[Advice]:
    if saved := estimates.saved(BATCHED):
        saved += (findings.outside_kernels or 0.0) * (1 - 1 / TIMES_THE_BATCH)
        what = f"Give {TIMES_THE_BATCH * estimates.batch} inputs to a call. The gain is for each."
        line = f"model(torch.cat(inputs))  # {TIMES_THE_BATCH} like this one"
        yield Advice(_gain(findings, saved), "estimated", what, line)


def _threads(findings: Findings, runs: TrialRuns) -> Iterator[Advice]:
    now, *others = threads.counts()
    fewer = findings.seconds < _SHORT or now > _MANY_THREADS
    rivals = [it for it in others if it > now][:1] + [it for it in others if it < now][:fewer]
    on_cpu = all(row.device in ("", "cpu") for row in findings.rows)
    if rivals and on_cpu and findings.seconds < _LONG and findings.max_memory is None:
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
