"""register: a user's own kernel joins the race."""

import re
from typing import Any

from torchplan import candidates
from torchplan.candidates import OPERATIONS
from torchplan.errors import UsageError, suggest
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.choice import AUTO
from torchplan.runtime.dispatcher import forget_all_calls

_NAME = re.compile(r"[a-z][a-z0-9_]*(\.[a-z0-9_]+)*")


def register(candidate: Candidate[Any] | type[Candidate[Any]]) -> Any:
    """Adds a candidate, or replaces the registered one of the same name.

    It takes a subclass of `Candidate` or an instance, and returns it, so it works as a decorator.
    """
    is_class = isinstance(candidate, type) and issubclass(candidate, Candidate)
    instance = candidate() if isinstance(candidate, type) and is_class else candidate
    if not isinstance(instance, Candidate):
        raise UsageError(f"register takes a torchplan.Candidate, got {candidate!r}.")
    _check(instance)
    candidates.add(instance)
    forget_all_calls()
    return candidate


def unregister(name: str) -> None:
    """Removes a registered candidate."""
    if not candidates.remove(name):
        raise UsageError(f"No candidate {name!r} has been registered.")
    forget_all_calls()


def _check(candidate: Candidate[Any]) -> None:
    name, ops, kind = (
        getattr(candidate, "name", None),
        getattr(candidate, "ops", None),
        type(candidate),
    )
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UsageError(f"A candidate needs a lower-case name such as 'mine.fast', got {name!r}.")
    if candidate.family in (AUTO, "fused", *candidates.BUILT_IN):
        raise UsageError(f"The family {candidate.family!r} is torchplan's own. Pick another name.")
    if name in candidates.NARROW:
        raise UsageError(f"The name {name!r} is torchplan's own. Pick another.")
    for field, values, example in (
        ("ops", ops, "conv2d"),
        ("directions", candidate.directions, "forward"),
    ):
        if not (isinstance(values, tuple | list) and values):
            raise UsageError(
                f"{name} needs {field}, as a tuple such as ({example!r},). Got {values!r}."
            )
    for op in candidate.ops:
        if op not in OPERATIONS:
            raise UsageError(
                f"{name} names the unknown operation {op!r}.{suggest(str(op), OPERATIONS)}"
            )
        if wrong := set(candidate.directions) - set(OPERATIONS[op].directions):
            known = ", ".join(OPERATIONS[op].directions)
            raise UsageError(f"{op} has no direction {wrong.pop()!r}. It has {known}.")
    if kind.run is Candidate.run and kind.prepare is Candidate.prepare:
        raise UsageError(f"{name} needs a method run(self, problem, *operands).")
