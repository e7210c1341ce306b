"""One line of a table for layers that differ by a number, and for one layer at many sizes."""

import fnmatch
import glob
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from torchplan.common.text import layer_label

_T = TypeVar("_T")
_NUMBER = re.compile(r"([0-9]+)")
_MOST_GLOBS = 3


class Traits(NamedTuple):
    layer: str
    kind: Hashable  # all that must be equal within a line
    sizes: str = ""  # text whose numbers may differ


def _without_numbers(text: str) -> tuple[str, ...]:
    return tuple(_NUMBER.split(text)[::2])


def _by(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    groups: dict[Hashable, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def grouped(items: Iterable[_T], traits: Callable[[_T], Traits]) -> list[list[_T]]:
    """In order of first appearance. Every layer of a group has every size of the group."""
    pairs = [(traits(item), item) for item in items]
    layers = _by(pairs, lambda it: (it[0].layer, it[0].kind, _without_numbers(it[0].sizes)))

    def likeness(own: list[tuple[Traits, _T]]) -> Hashable:
        first = own[0][0]
        return _without_numbers(first.layer), first.kind, frozenset(it.sizes for it, _ in own)

    return [[item for own in alike for _, item in own] for alike in _by(layers, likeness)]


def spanned(texts: Iterable[str]) -> str:
    """Texts that differ only in their numbers, as one: "1x(7-20)x64"."""

    def span(column: tuple[str, ...]) -> str:
        return f"({min(column, key=int)}-{max(column, key=int)})" if _vary(column) else column[0]

    return "".join(map(span, _columns(set(texts))))


def counted(layers: Iterable[str], sizes: Iterable[str]) -> str:
    """As in "30 layers, 2 sizes". One of a kind is not mentioned."""
    counts = {"layers": len(set(layers)), "sizes": len(set(sizes))}
    return ", ".join(f"{count} {noun}" for noun, count in counts.items() if count > 1)


def _columns(texts: Iterable[str]) -> list[tuple[str, ...]]:
    return list(zip(*map(_NUMBER.split, texts), strict=True))


def _vary(column: Sequence[str]) -> bool:
    return len(set(column)) > 1


def _lineage(name: str) -> Iterator[str]:
    """The module and those that it is in."""
    yield name
    while name:
        name = name.rpartition(".")[0]
        yield name


def _last_digits(numbers: list[str]) -> str:
    """A glob for numbers that differ only in their last digit."""
    digits = "".join(sorted(number[-1] for number in numbers))
    unbroken = len(digits) > 2 and digits in "0123456789"
    return numbers[0][:-1] + (f"[{digits[0]}-{digits[-1]}]" if unbroken else f"[{digits}]")


class Names:
    """Names groups of a model's layers, so that `pin` takes the name for the group and no more."""

    def __init__(self, layers: Iterable[str]) -> None:
        self._modules = {name for layer in set(layers) for name in _lineage(layer)}

    def label(self, layers: Iterable[str]) -> str:
        """For layers that `grouped` put together."""
        names = list(dict.fromkeys(layers))
        globs = self._globs(names)
        if len(globs) > _MOST_GLOBS:
            return f"{layer_label(names[0])} and {len(names) - 1} more"
        return ", ".join(map(layer_label, globs))

    def _globs(self, names: list[str]) -> list[str]:
        if len(names) == 1:
            return names
        columns = _columns(names)

        def pattern(wildcard: str) -> str:
            return "".join(wildcard if _vary(it) else glob.escape(it[0]) for it in columns)

        # A star matches dots too. What lies inside a layer is taken with it in any case.
        members, matches = set(names), fnmatch.filter(self._modules, pattern("*"))
        if not any(members.isdisjoint(_lineage(match)) for match in matches):
            return [pattern("*")]
        first, *others = filter(_vary, columns)
        numbers = dict(zip(names, first, strict=True))
        parts = _by(names, lambda name: numbers[name] if others else numbers[name][:-1])
        if len(parts) == 1:
            return [pattern(_last_digits([*first]))]
        return [each for part in parts for each in self._globs(part)]
