"""Tensors inside arguments and results, however these are nested."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

Items = list[tuple[Any, Any]]  # a container's contents, each with its position, key or field
Ids = tuple[int, ...]

SCALARS = (int, float, bool, str, type(None))
_SEQUENCES = (list, collections.deque)
MUTABLE = (*_SEQUENCES, MutableMapping)


def items_of(value: Any) -> Items:
    """Empty for what is no container."""
    if isinstance(value, tuple):
        return list(zip(getattr(value, "_fields", None) or range(len(value)), value, strict=True))
    if isinstance(value, _SEQUENCES):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, SimpleNamespace):
        return list(vars(value).items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(it.name, getattr(value, it.name, None)) for it in dataclasses.fields(value)]
    return []


def fill(container: Any, items: Items) -> None:
    if isinstance(container, _SEQUENCES):
        container.clear()
        container.extend(item for _, item in items)
    elif isinstance(container, MutableMapping):
        for key in container.keys() - dict(items).keys():
            del container[key]
        for key, item in items:
            container[key] = item
    else:
        for name, item in items:
            object.__setattr__(container, name, item)


def like(container: Any, items: Items) -> Any:
    """A new container of the same type."""
    if isinstance(container, tuple):
        kind: Any = type(container)
        values = [item for _, item in items]
        return kind._make(values) if hasattr(kind, "_make") else kind(values)
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return dict(items)
    twin = copy.copy(container)
    fill(twin, items)
    return twin


def _inside(value: Any, around: Ids) -> Ids | None:
    """The namespaces around its items. None for one that has led back to itself."""
    if not isinstance(value, SimpleNamespace):
        return around
    return None if id(value) in around else (*around, id(value))


def tensors_in(value: Any, around: Ids = ()) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif type(value) in (tuple, list):
        for item in value:
            yield from tensors_in(item, around)
    elif type(value) not in SCALARS and (inside := _inside(value, around)) is not None:
        for _, item in items_of(value):
            yield from tensors_in(item, inside)


def map_leaves(function: Callable[[Any], Any], value: Any, around: Ids = ()) -> Any:
    """New containers of the same types, with `function` applied to all that is not a container."""
    items, inside = items_of(value), _inside(value, around)
    if inside is None or not (items or isinstance(value, (tuple, *MUTABLE))):
        return function(value)
    return like(value, [(key, map_leaves(function, item, inside)) for key, item in items])
