"""Constraints: the pin and the rules that bind one problem, and which candidates they let in."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchplan.candidates import NARROW, OPERATIONS, candidates_for
from torchplan.common import accuracy
from torchplan.common.units import format_size
from torchplan.errors import RuleError, summarize
from torchplan.nouns.candidate import FUSED, STOCK, TRANSFORMS, Candidate, belongs
from torchplan.nouns.choice import AUTO, EVERY_OP, LayerPlan, Pin, Settings
from torchplan.nouns.problem import Direction, Problem
from torchplan.nouns.rules import DEFAULT_TOLERANCE, Rules, overlay
from torchplan.nouns.timing import UNASKED, Trial

FUSING = ("conv2d", "conv_transpose2d", "linear")
_MOST_NAMED = 24


def pin_applies(pin: Pin, op: str, direction: Direction) -> bool:
    """One choice covers both passes of a "backward" problem, so a pin on either binds it."""
    if pin.op not in (None, op):
        return False
    if pin.direction not in (None, direction) and direction != "backward":
        return False
    if pin.candidate == AUTO:
        return True
    if pin.candidate == FUSED and (direction != "forward" or op not in FUSING):
        return False
    family = [c for c in OPERATIONS[op].candidates if c.answers_to(pin.candidate)]
    if pin.direction or direction == "backward":
        return bool(family)
    return any(direction in candidate.directions for candidate in family)


class Constraints(NamedTuple):
    rules: Rules = Rules()
    pin: str | None = None
    room: int | None = None  # what max_memory leaves for workspace and packed weights
    exact: str = ""  # why only plain sums of products will do
    narrow: frozenset[str] = frozenset()  # the candidates that max_error lets in

    @classmethod
    def about(
        cls, plan: LayerPlan, settings: Settings, op: str, direction: Direction
    ) -> "Constraints":
        rules = settings.rules
        for key in (EVERY_OP, op):
            if key in plan.rules:
                rules = overlay(rules, plan.rules[key])
        pins = [pin for pin in plan.pins if pin_applies(pin, op, direction)]
        pin = pins[-1].candidate if pins and pins[-1].candidate != AUTO else None
        return cls(rules, pin, exact=plan.exact if direction == "forward" else "")

    def excludes_fusion(self) -> bool:
        return FUSED in (self.rules.exclude or ())

    def allows_fusion(self) -> bool:
        return not self.excludes_fusion() and self.pin != STOCK

    def lowers(self) -> str:
        """The narrower arithmetic that the pin asks for, if any."""
        return next((it for name, it in NARROW.items() if self.pin and belongs(name, self.pin)), "")

    def tolerance(self, problem: Problem, candidate: Candidate[Any] | None = None) -> float:
        arithmetic = problem.dtype
        if arithmetic == "float32":
            arithmetic = accuracy.float32_precision(OPERATIONS[problem.op].kind, problem.device)
        narrow = (candidate.lowers_to if candidate else self.lowers()) or arithmetic
        return max(map(self.rules.tolerance_for, (arithmetic, narrow)))

    def screen(self, candidate: Candidate[Any], problem: Problem) -> Trial:
        """Whether a candidate may take part, found without running it."""
        trial = Trial(candidate.name)
        try:
            trial.notes = candidate.notes(problem)
            if refusals := list(candidate.refusals(problem)):
                trial.reject("unsupported", *refusals)
                return trial
            trial.workspace = int(candidate.workspace(problem))
            trial.scratch = min(candidate.scratch(problem), trial.workspace)
            if problem.packs_in_each_call:
                trial.workspace += candidate.packed_bytes(problem)
            else:
                trial.packed = candidate.packed_bytes(problem)
            trial.deterministic = candidate.is_deterministic(problem)
        except Exception as error:
            trial.reject("failed", f"raised {summarize(error)}")
            return trial
        if objections := list(self._objections(candidate, problem, trial)):
            trial.reject("barred", *objections)
        return trial

    def candidates(self, problem: Problem) -> list[Candidate[Any]]:
        """Those that are listed, then any other member of a family that the pin names."""
        listed = candidates_for(problem)
        if not self.pin or any(each.answers_to(self.pin) for each in listed):
            return listed
        return listed + candidates_for(problem, self.pin)

    def screen_all(self, problem: Problem) -> list[Trial]:
        return [self.screen(candidate, problem) for candidate in self.candidates(problem)]

    def _objections(
        self, candidate: Candidate[Any], problem: Problem, trial: Trial
    ) -> Iterator[str]:
        rules = self.rules
        if self.pin and not candidate.answers_to(self.pin):
            yield pinned_elsewhere(self.pin)
        if candidate.lowers_to and not self.lowers():
            yield from self._objections_to_narrowing(candidate)
        for family in (name for name in rules.exclude or () if name != FUSED):
            if candidate.answers_to(family):
                yield f"{family} is excluded"
            elif any(belongs(name, family) for name in candidate.uses(problem)):
                yield f"would use {family}, which is excluded"
        if self.exact and self.pin in (None, FUSED) and candidate.name != STOCK:
            names = (candidate.name, *candidate.uses(problem))
            if any(belongs(name, family) for name in names for family in TRANSFORMS):
                yield f"would leave noise in exact zeros, and {self.exact}"
        if not trial.deterministic:
            if rules.deterministic:
                yield "is not deterministic"
            elif candidate.name != STOCK and (flag := _determinism_flag(candidate)):
                yield f"is not deterministic, and {flag} is set"
        limit, needed = rules.max_workspace, trial.workspace or 0
        if limit is not None and needed > limit:
            yield over_limit(needed, limit, "the limit")
        if self.room is not None and trial.footprint > self.room:
            sizes = map(format_size, (trial.footprint, max(self.room, 0)))
            yield "needs {}, and max_memory leaves {}".format(*sizes)

    def narrow_rivals(self, problem: Problem) -> list[Candidate[Any]]:
        """The narrow candidates that would be worth timing, if max_error let them in."""
        narrow = [it for it in candidates_for(problem) if it.lowers_to]
        constraints = self._replace(narrow=frozenset(it.name for it in narrow))
        able = (it for it in narrow if constraints.screen(it, problem).status == "ok")
        return [it for it in able if not it.hopeless(problem, "channels_last")]

    def _objections_to_narrowing(self, candidate: Candidate[Any]) -> Iterator[str]:
        usual, tolerance = DEFAULT_TOLERANCE[candidate.lowers_to], self.rules.tolerance
        if candidate.name not in self.narrow:
            if self.pin in (None, FUSED):
                yield UNASKED
        elif tolerance is not None and tolerance < usual:
            yield f"can be off by {usual:.0e}, over the tolerance of {tolerance:.0e}"
        elif self.exact:
            yield f"would round its sums, and {self.exact}"

    def impasse(self, where: str, problem: Problem, trials: list[Trial]) -> RuleError:
        """The error for when none of `trials` is left."""
        answering = {each.name for each in candidates_for(problem, self.pin or "")}
        pinned = [trial for trial in trials if trial.name in answering]
        pinned = [trial for trial in pinned if trial.name not in NARROW or self.lowers()]
        lines = [f"  {names}: {reasons}" for reasons, names in _by_reasons(pinned).items()]
        if self.pin is None:
            heading = f"The rules leave no candidate for {where}:"
            return RuleError("\n".join([heading, *lines, _loosening(trials, self.rules)]))
        lines = lines or [f"  it has no {problem.direction} for {problem.op}"]
        others = [t.name for t in trials if t.reasons == [pinned_elsewhere(self.pin)]]
        others = [name for name in others if name not in NARROW]
        if len(others) > _MOST_NAMED:  # cuDNN alone can have a hundred
            others = list(dict.fromkeys(name.partition(".")[0] for name in others))
        way_out = f"These would work: {', '.join(others)}. " if others else ""
        heading = f"The pin {self.pin!r} cannot run {where}:"
        return RuleError("\n".join([heading, *lines, f"{way_out}Pin 'auto' to unpin."]))


def over_limit(needed: int, limit: int, which: str) -> str:
    return f"needs {format_size(needed)} of workspace, over {which} of {format_size(limit)}"


def pinned_elsewhere(pin: str) -> str:
    return f"the layer is pinned to {pin}"


def name_layer(name: str) -> str:
    return f"layer {name!r}" if name else "the root module"


def _determinism_flag(candidate: Candidate[Any]) -> str:
    """Stock PyTorch sees to these flags itself."""
    if torch.are_deterministic_algorithms_enabled():
        return "torch.use_deterministic_algorithms"
    if candidate.family == "cudnn" and torch.backends.cudnn.deterministic:
        return "torch.backends.cudnn.deterministic"
    return ""


def _by_reasons(trials: list[Trial]) -> dict[str, str]:
    """The names that share each set of reasons, shortened to their family where all of it does."""
    groups: dict[str, list[str]] = {}
    for trial in trials:
        family = trial.name.partition(".")[0]
        kin = [other for other in trials if belongs(other.name, family)]
        whole = len(kin) > 1 and all(other.reasons == trial.reasons for other in kin)
        groups.setdefault("; ".join(trial.reasons), []).append(family if whole else trial.name)
    return {reasons: ", ".join(dict.fromkeys(names)) for reasons, names in groups.items()}


def _loosening(trials: list[Trial], rules: Rules) -> str:
    limit = rules.max_workspace
    trials = [trial for trial in trials if UNASKED not in trial.reasons]
    needs = [t.workspace or 0 for t in trials if t.status == "barred" and len(t.reasons) == 1]
    if limit is not None and (over := [need for need in needs if need > limit]):
        return (
            f"The smallest max_workspace that would work is {min(over)} ({format_size(min(over))})."
        )
    if any("max_memory" in reason for trial in trials for reason in trial.reasons):
        return "Tune again with an example like this call, or with a larger max_memory."
    return "Loosen them with torchplan.require."
