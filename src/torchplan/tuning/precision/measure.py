"""Measure: how far a run's outputs are from the untuned model's, as max_error means it."""

import copy
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchplan.common import accuracy
from torchplan.errors import UsageError, summarize
from torchplan.planning import frontier
from torchplan.tuning.answers import Answers, gap_between
from torchplan.tuning.examples import Example
from torchplan.tuning.trial_runs import TrialRuns

Metric = Callable[[Any, Any], Any]

_ROUNDING = 1e-3  # of the metric itself


class Measure:
    """It is made while the model runs as stock, and `expected` is what that gave before."""

    def __init__(
        self, runs: TrialRuns, expected: list[Answers] | None, metric: Metric | None
    ) -> None:
        self._runs, self._metric, examples = runs, metric, runs.examples
        self.answers = dict(zip(examples, expected or runs.run_all(), strict=True))
        self._results = {it: self._result_of(it) for it in examples if metric}
        self.last_results: dict[Example, Tensor] = {}  # for those whose outputs have no floats

    def check_metric(self, max_error: float) -> None:
        """While the model still runs as stock."""
        if self._metric is None:
            return
        own = self.error_on(self._runs.examples[0])
        if not own <= max(max_error, _ROUNDING):
            raise UsageError(
                f"metric gives {own:g} for outputs that are equal, which is over max_error. It "
                "must grow with the error: for a similarity, take 1 minus that."
            )

    def _result_of(self, example: Example) -> Any:
        try:
            return self._runs.result_of(example, copy.deepcopy)
        except (TypeError, RuntimeError, copy.Error) as error:
            raise UsageError(
                f"metric needs a copy of what {example} returns, and making one raised "
                f"{summarize(error)}. Have the example return only what the metric reads."
            ) from error

    def error_on(self, example: Example, last_result: Callable[[], Any] = lambda: None) -> float:
        """Without a metric, tokens and labels must be equal. What they were picked from, the last
        layer's result, then counts as the output, where the caller can see it."""
        if self._metric:
            return self._by_metric(self._metric, example)
        answers = self._runs.run(example)[1]
        error = gap_between([answers], [self.answers[example]], ties=0).outputs or 0.0
        if example in self.last_results and (last := last_result()) is not None:
            return max(error, accuracy.relative_error(last, self.last_results[example]))
        return error

    def rare(self, errors: dict[Example, float]) -> float:
        """The error that a rare input may reach, going by these."""
        ranges = {it: self._ranges_of(it) for it in self.answers}
        factors = dict.fromkeys(ranges, 1.0)
        for at in range(max(map(len, ranges.values()))):
            having = {it: found[at] for it, found in ranges.items() if found[at:]}
            for it, factor in zip(having, frontier.shrinkage([*having.values()]), strict=True):
                factors[it] = max(factors[it], factor)
        return frontier.rare([error * factors[it] for it, error in errors.items()])

    def _ranges_of(self, example: Example) -> list[tuple[float, float]]:
        last = self.last_results.get(example)
        outputs = self.answers[example].floats() if last is None else [last]
        measured = () if self._metric else filter(Tensor.numel, outputs)
        return [(float(it.min()), float(it.max())) for it in measured]

    def _by_metric(self, metric: Metric, example: Example) -> float:
        results = self._result_of(example), copy.deepcopy(self._results[example])
        try:
            error = float(metric(*results))
        except Exception as failure:
            raise UsageError(
                f"metric(tuned_outputs, stock_outputs) must give one number, and on {example} it "
                f"raised {summarize(failure)}."
            ) from failure
        return math.inf if math.isnan(error) else error
