"""Tunes a model: discover, race on the live tensors, and check the whole model."""

import contextlib
import math
import time
import warnings
from collections.abc import Iterator

from torchplan.attaching.attach import graphs_in
from torchplan.errors import FallbackWarning, PlanWarning
from torchplan.native import memory, system
from torchplan.nouns.choice import Choice
from torchplan.nouns.outcome import Outcome
from torchplan.nouns.timing import Trial
from torchplan.tuning import model_check, shortfalls
from torchplan.tuning.answers import Gap
from torchplan.tuning.discovery import Discovery
from torchplan.tuning.first_pass import CallSite
from torchplan.tuning.precision.measure import Metric
from torchplan.tuning.precision.narrowing import Narrowing
from torchplan.tuning.racer import Progress, Racer, chosen_trial, settle_on
from torchplan.tuning.repair import mend_expected
from torchplan.tuning.sharing import sharing
from torchplan.tuning.trial_runs import TrialRuns

_CLOSING_PASSES = 2  # kept back from a budget, which itself allows for one more
_UNLIKE_STOCK = (
    "The outputs or gradients differ from stock PyTorch's by {:.1e} of the largest (inf if the "
    "strides do), although every layer is back on stock, apart from pins and rules. Either those "
    "cause it, or the model gives another result in every call."
)


def tune(runs: TrialRuns, progress: Progress, metric: Metric | None, deadline: float) -> Outcome:
    started, layers = time.perf_counter(), runs.layers.values()
    max_memory = runs.layers[""].settings.max_memory
    weights = sum(parameter.nbytes for parameter in runs.model.parameters())
    for layer in layers:
        layer.cold_weights = 2 * weights > system.cache_bytes()
        layer.plan.uncaptured, layer.plan.error_share, layer.plan.weights = "", 0.0, ""
        for problem, choice in layer.plan.choices.items():
            settle_on((layer, problem), choice.narrowed(""))
    model_check.set_capture(runs, True)
    narrowing = Narrowing(runs, metric, deadline)
    deadline = narrowing.start

    progress(0, 1, "finding the layers")
    with _planning_memory(runs, max_memory), sharing(runs, deadline) as ranks:
        discovery = Discovery(runs, max_memory, deadline)
        if not discovery.may_capture:
            model_check.set_capture(runs, False)
        racer = Racer(runs, discovery, progress)
        ranks.time_together(discovery, racer.timings, progress, deadline)
        racer.race_all(deadline - _CLOSING_PASSES * discovery.pass_seconds)
        racer.fill_in()
        mend_expected(runs, discovery)
        progress(len(racer.raced), len(racer.raced) + 1, "comparing with stock")
        comparisons, gap = _check_model(runs, discovery, racer, narrowing)
        ranks.agree(discovery)
    if discovery.allowance() and not gap.is_within(2 * discovery.allowance()):
        warnings.warn(_UNLIKE_STOCK.format(gap.worst), FallbackWarning, stacklevel=3)
    for complaint in shortfalls.unseen(runs, discovery):
        warnings.warn(complaint, PlanWarning, stacklevel=3)
    comparisons, gap = narrowing.run(discovery, racer.timings, progress, comparisons, gap)
    deadline = narrowing.deadline
    kept_stock = all(layer.plan.choices[problem] == Choice() for layer, problem in discovery.usages)

    # One last run leaves only what the plan uses, ready for the first call.
    runs.install()
    graphs = graphs_in(runs.model)
    for layer, tried in graphs.items():
        layer.plan.uncaptured = "" if tried.captures else tried.failure
    capturing = sum(it.seconds for tried in graphs.values() for it in tried.all_captures())
    seconds, first_call = discovery.seconds, None
    if time.perf_counter() + discovery.pass_seconds < deadline:
        _drop_buffers(runs, checks=bool(capturing) and deadline == math.inf)
        seconds = [runs.time(example) for example in runs.examples]
        first_call = capturing + sum(seconds) if capturing else None
    allocation = discovery.allocation
    return Outcome(
        before=sum(it.stock for it in comparisons) if comparisons else None,
        after=sum(it.planned for it in comparisons) if comparisons else sum(seconds),
        tuning=time.perf_counter() - started,
        packed=sum(layer.packed.nbytes() for layer in layers),
        scratch=memory.scratch_bytes(),
        difference=gap.worst,
        kept_stock=kept_stock,
        reason=shortfalls.why_stock(discovery, racer) if kept_stock else None,
        best_loser=shortfalls.best_loser(discovery) if kept_stock else None,
        first_call=first_call,
        peak=allocation.peak(_picks(discovery), tuning=False) if allocation else None,
        timed=dict(racer.timings.misses),
        bound=runs.layers[""].settings.bound,
        narrowed=narrowing.counts(),
        remembered=any(it.remembered for it in comparisons),
    )


def _drop_buffers(runs: TrialRuns, checks: bool) -> None:
    """Without its `checks`, the next call takes as long as it would in a new process."""
    memory.release_scratch()
    for layer in runs.layers.values():
        layer.packed.clear()
        if checks:
            layer.forget_checks()


@contextlib.contextmanager
def _planning_memory(runs: TrialRuns, max_memory: int | None) -> Iterator[None]:
    """The layers leave max_memory to the tuner, which sees the whole model."""
    try:
        for layer in runs.layers.values() if max_memory is not None else ():
            layer.rooms = {}
        yield
    finally:
        for layer in runs.layers.values():
            layer.rooms = None


def _picks(discovery: Discovery) -> dict[CallSite, Trial]:
    assert discovery.allocation
    return {site: chosen_trial(site) or it for site, it in discovery.allocation.leanest.items()}


def _check_model(
    runs: TrialRuns, discovery: Discovery, racer: Racer, narrowing: Narrowing
) -> tuple[list[model_check.Comparison], Gap]:
    """Gives back to stock what gains no example. The times, and how far the outputs differ."""
    expected, allocation, deadline = discovery.expected, discovery.allocation, narrowing.start
    if expected is None or not (racer.raced or time.perf_counter() < deadline):
        return [], Gap(None, None)
    gap = model_check.keep_answers(runs, discovery, racer, expected, deadline)
    if allocation and not allocation.fits_beside(_picks(discovery), discovery.stock_trials()):
        return [], gap
    narrowing.note_winners()
    comparisons, losers, winners = [], set[CallSite](), set[CallSite]()
    pairs = [*zip(runs.examples, discovery.by_example, strict=True)]
    timed = model_check.for_each_example(
        discovery, lambda at: model_check.compare(runs, *pairs[at], racer.timings, deadline)
    )
    if not any(it is None or it.is_worth_graphs(runs.backward) for it in timed):
        model_check.set_capture(runs, False)
        timed = [it and it._replace(planned=it.planned * (it.by_layer or 1)) for it in timed]
    for comparison, usages in zip(timed, discovery.by_example, strict=True):
        # Against a pin or a rule, stock is no rival.
        if comparison is None or comparison.gains() or any(map(model_check.is_forced, usages)):
            winners.update(usages)
        else:
            losers.update(usages)
            comparison = comparison._replace(planned=comparison.stock)
        comparisons += [comparison] if comparison else []
    if losers - winners:
        model_check.revert(losers - winners, discovery, stock_fits=True)
        gap = model_check.keep_answers(runs, discovery, racer, expected, deadline)
    return comparisons if len(comparisons) == len(runs.examples) else [], gap
