"""What a plan says about a problem, without running anything."""

import math
from collections.abc import Iterator
from typing import Any

from torchplan.candidates import OPERATIONS, candidates_for
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.choice import Choice, LayerPlan
from torchplan.nouns.problem import Problem
from torchplan.planning.constraints import Constraints
from torchplan.planning.screening import screen

_FAR = math.log(4)
_LEEWAY = 32  # a new size or a later pin may take this part of max_memory more than the planned one


def is_planned(plan: LayerPlan, problem: Problem) -> bool:
    """Whether the plan has a choice for this very call, which `nearest_problem` then finds."""
    return problem in plan.choices or any(known.general() == problem for known in plan.choices)


def nearest_problem(plan: LayerPlan, problem: Problem) -> Problem | None:
    """The same call in the layer's plan, at the closest size."""
    if problem in plan.choices:
        return problem
    sizeless = problem.sizeless()
    alike = [known for known in plan.choices if known.sizeless() == sizeless]
    alike = [known for known in alike if known.general() == problem] or alike
    least = min(map(problem.distance, alike), default=0.0)
    # The sizes break ties, so that the order of the plan's entries plays no part.
    return min((it for it in alike if problem.distance(it) == least), key=repr, default=None)


def nearest_choice(plan: LayerPlan, problem: Problem, constraints: Constraints) -> Choice | None:
    """At a far other size, the winner may hand over to a successor that the constraints let in."""
    known = nearest_problem(plan, problem)
    if known is None:
        return None
    choice = plan.choices[known]
    if problem.distance(known) > _FAR:
        names = OPERATIONS[problem.op].successors(choice.candidate, known, problem)
        for successor in (each for name in names for each in candidates_for(problem, name)):
            if constraints.screen(successor, problem).status == "ok":
                return choice.with_candidate(successor.name)
    return choice


def room_for(plan: LayerPlan, problem: Problem, constraints: Constraints, max_memory: int) -> int:
    """What the plan set aside for the call at the closest size, or else the least that will do."""
    known = nearest_problem(plan, problem)
    chosen = candidates_for(known, plan.choices[known].candidate) if known else []
    planned = Constraints().screen(chosen[0], known).footprint if known and chosen else 0
    planned += 0 if known == problem and not constraints.pin else max_memory // _LEEWAY
    constraints = constraints._replace(pin=None)
    if known == problem and chosen and constraints.screen(chosen[0], problem).status == "ok":
        return planned  # without listing its rivals, which for cuDNN is a search
    able = [it for it in screen(constraints, problem) if it.status == "ok"]
    return max(min((trial.footprint for trial in able), default=0), planned)


def preferences(
    problem: Problem, constraints: Constraints, wanted: str
) -> Iterator[Candidate[Any]]:
    """Every candidate: those that answer to `wanted`, then stock, then the rest."""
    yield from candidates_for(problem, wanted)
    yield from (each for each in constraints.candidates(problem) if not each.answers_to(wanted))
