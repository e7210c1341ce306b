"""The registry: every operation, each with its candidates."""

from typing import Any

from torch import nn

from torchplan.candidates import (
    attention,
    avx2,
    batch_norm,
    conv,
    downcast,
    interpolate,
    linear,
    pool,
    quantized,
    rnn,
)
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.operation import Operation
from torchplan.nouns.problem import Problem

_FOLDERS = (conv, linear, pool, interpolate, batch_norm, rnn, attention)
_NARROW = (*quantized.CANDIDATES, *downcast.CANDIDATES)

OPERATIONS: dict[str, Operation[Any]] = {op.name: op for each in _FOLDERS for op in each.OPERATIONS}
for _each in OPERATIONS.values():  # last, so that a twin must win by a margin
    _each.candidates += avx2.twins(_each.name, _each.candidates)
    _each.candidates += [it for it in _NARROW if _each.name in it.ops]
HANDLERS = {
    call: handler for each in OPERATIONS.values() for call, handler in each.handlers.items()
}
OPERATION_OF = {call: each for each in OPERATIONS.values() for call in each.handlers}
_BY_FORWARD = {kind.forward: each for each in OPERATIONS.values() for kind in each.module_types}

NARROW = {candidate.name: candidate.lowers_to for candidate in _NARROW}
# Users' kernels may share a family with the narrow ones, whose names release 0.1 left free.
BUILT_IN = {it.family for each in OPERATIONS.values() for it in each.candidates if not it.lowers_to}

_registered: dict[str, Candidate[Any]] = {}  # by users


def candidates_for(problem: Problem, name: str = "") -> list[Candidate[Any]]:
    """Those that implement the problem, stock first. With a `name`, those that answer to it."""
    return [
        member
        for candidate in OPERATIONS[problem.op].candidates
        if problem.direction in candidate.directions and (not name or candidate.answers_to(name))
        for member in candidate.members(problem, name)
    ]


def stock_for(problem: Problem) -> Candidate[Any]:
    return OPERATIONS[problem.op].candidates[0]


def is_known(name: str, op: str | None = None) -> bool:
    operations = OPERATIONS.values() if op is None else [OPERATIONS[op]]
    return any(candidate.answers_to(name) for each in operations for candidate in each.candidates)


def known_names(op: str | None = None) -> list[str]:
    """The names of candidates and of their families."""
    operations = OPERATIONS.values() if op is None else [OPERATIONS[op]]
    parts = {tuple(c.name.split(".")) for each in operations for c in each.candidates}
    return sorted({".".join(name[:end]) for name in parts for end in range(1, len(name) + 1)})


def operation_of(module_type: type[nn.Module]) -> Operation[Any] | None:
    """The one operation of a torch module, or of a subclass that keeps its forward method."""
    return _BY_FORWARD.get(module_type.forward)


def through_handler(function: Any, dispatch: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What `dispatch` makes of a torch call, or NotImplemented if its arguments are unusual."""
    try:
        return HANDLERS[function](dispatch, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        return NotImplemented  # they do not fit the handler's signature


def is_registered(candidate: Candidate[Any]) -> bool:
    return candidate.name in _registered


def add(candidate: Candidate[Any]) -> None:
    remove(candidate.name)
    _registered[candidate.name] = candidate
    for op in candidate.ops:
        OPERATIONS[op].candidates.append(candidate)


def remove(name: str) -> bool:
    candidate = _registered.pop(name, None)
    for each in OPERATIONS.values():
        each.candidates[:] = [other for other in each.candidates if other is not candidate]
    return candidate is not None
