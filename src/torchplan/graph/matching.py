"""Patterns of calls in a graph, whether they are spelt as functions, methods or operators."""

import math
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from torchplan.graph.facts import facts_of
from torchplan.graph.readers import spellings

Found = dict[str, Any]

_COMMUTES = ("add", "mul")


def shape_of(value: Any) -> Any:
    """None for what is no tensor."""
    return facts_of(value).shape if isinstance(value, Node) else None


def is_call(value: Any, names: str) -> bool:
    return (
        isinstance(value, Node) and value.op.startswith("call") and value.target in spellings(names)
    )


def is_idle(dropout: Node) -> bool:
    flags = (*dropout.args[2:3], *map(dropout.kwargs.get, ("training", "train")))
    return any(it is False for it in flags)


def bare(value: Any) -> Any:
    """Without the calls that give their argument back."""
    while is_call(value, "to float type_as dropout") and value.args:
        facts, source = facts_of(value), facts_of(value.args[0])
        idle = not is_call(value, "dropout") or is_idle(value)
        if not (idle and facts.ordinary and source.ordinary) or facts.written:
            break
        value = value.args[0]
    return value


class Pattern:
    def fit(self, value: Any, found: Found) -> Found | None:
        raise NotImplementedError

    def __or__(self, other: "Pattern") -> "Pattern":
        return _Either(self, other)


@dataclass
class _Either(Pattern):
    first: Pattern
    second: Pattern

    def fit(self, value: Any, found: Found) -> Found | None:
        result = self.first.fit(value, found)
        return self.second.fit(value, found) if result is None else result


@dataclass
class Name(Pattern):
    """Anything, and the same each time."""

    name: str

    def fit(self, value: Any, found: Found) -> Found | None:
        if self.name in found:
            return found if bare(found[self.name]) is bare(value) else None
        return found | {self.name: value}


@dataclass
class Number(Pattern):
    """To float32's precision."""

    value: float

    def fit(self, value: Any, found: Found) -> Found | None:
        close = type(value) in (int, float) and math.isclose(value, self.value, rel_tol=1e-7)
        return found if close else None


class Call(Pattern):
    """`names` are the keywords of the last arguments. Nothing may write to what it reads."""

    def __init__(self, calls: str, *arguments: Any, names: str = "", ignores: str = "") -> None:
        self._calls, self._arguments = calls, arguments
        self._names, self._ignored = names.split(), ignores.split()

    def fit(self, value: Any, found: Found) -> Found | None:
        node = bare(value)
        if not (is_call(node, self._calls) and facts_of(node).ordinary):
            return None
        inputs = [facts_of(it) for it in node.all_input_nodes]
        if any(it.written or not (it.ordinary or it.shape is None) for it in inputs):
            return None
        if any(it.tracked for it in inputs) and not facts_of(node).records:
            return None
        missing = len(self._arguments) - len(node.args)
        keywords = self._names[len(self._names) - missing :] if missing > 0 else []
        if node.kwargs.keys() - self._ignored != set(keywords):
            return None
        given = (*node.args, *map(node.kwargs.get, keywords))
        result = _fit(self._arguments, given, found)
        if result is None and self._calls in _COMMUTES:
            result = _fit(self._arguments, given[::-1], found)
        return result


def _fit(pattern: Any, value: Any, found: Found) -> Found | None:
    if isinstance(pattern, Pattern):
        return pattern.fit(value, found)
    if not isinstance(pattern, tuple):
        return found if value == pattern else None
    if not isinstance(value, tuple | list) or len(value) != len(pattern):
        return None
    for part, item in zip(pattern, value, strict=True):
        if (result := _fit(part, item, found)) is None:
            return None
        found = result
    return found


def match(pattern: Pattern, node: Node) -> Found | None:
    """What each of the pattern's names stands for."""
    return pattern.fit(node, {}) if bare(node) is node else None
