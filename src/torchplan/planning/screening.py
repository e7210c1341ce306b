"""Keeps candidates that would exhaust the machine, or the user's patience, from ever running."""

import math
from typing import Any

from torchplan.nouns import machine
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.problem import Problem
from torchplan.nouns.timing import Trial
from torchplan.planning.constraints import Constraints, over_limit

_SMALL_WORKSPACE = 64 << 20
_LARGE_WORKSPACE = 1 << 30
_MUCH_WORK = {"cpu": 1e11, "cuda": 1e14}  # operations: seconds, even at the processor's peak
_FAR_MORE = 30


def screen(constraints: Constraints, problem: Problem) -> list[Trial]:
    """A trial for each candidate, under the constraints and the default limits."""
    trials = constraints.screen_all(problem)
    if constraints.rules.max_workspace is None:
        _bar_large_workspaces(problem, trials)
    _bar_excess_work(constraints, problem, trials)
    return trials


def screen_one(constraints: Constraints, candidate: Candidate[Any], problem: Problem) -> Trial:
    """The others are looked at only if this one needs much."""
    trial = constraints.screen(candidate, problem)
    if trial.status != "ok" or (
        (trial.workspace or 0) <= _SMALL_WORKSPACE
        and candidate.work(problem) <= _MUCH_WORK.get(problem.device, math.inf)
    ):
        return trial
    return next((each for each in screen(constraints, problem) if each.name == trial.name), trial)


def _bar_large_workspaces(problem: Problem, trials: list[Trial]) -> None:
    eligible = [trial for trial in trials if trial.status == "ok"]
    needs = [trial.workspace or 0 for trial in eligible]
    if max(needs, default=0) <= _SMALL_WORKSPACE:
        return
    ample = max(_LARGE_WORKSPACE, 8 * problem.itemsize * math.prod(problem.input))
    limit = max(min(ample, machine.free_bytes(problem.device) // 2), min(needs))
    for trial, need in zip(eligible, needs, strict=True):
        if need > limit:
            trial.reject("barred", over_limit(need, limit, "the default limit"))


def _bar_excess_work(constraints: Constraints, problem: Problem, trials: list[Trial]) -> None:
    pairs = zip(constraints.candidates(problem), trials, strict=True)
    work = [(trial, it.work(problem)) for it, trial in pairs if trial.status == "ok"]
    least = max(min((amount for _, amount in work), default=0), 1)
    for trial, amount in work:
        if amount > max(_MUCH_WORK.get(problem.device, math.inf), _FAR_MORE * least):
            times = f"{amount / least:.0f} times the arithmetic of another candidate"
            trial.reject("barred", f"is not worth timing: it needs {times}")
