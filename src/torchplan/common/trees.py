"""Tensors inside arguments and results, however these are nested."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

Items = list[tuple[Any, Any]]  # a container's contents, each with its position, key or field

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


def tensors_in(value: Any, within: tuple[int, ...] = ()) -> Iterator[Tensor]:
    """`within` has the ids of the containers around the value, which may contain itself."""
    if isinstance(value, Tensor):
        yield value
    elif type(value) not in SCALARS and id(value) not in within:
        for item in value if type(value) is tuple else (it for _, it in items_of(value)):
            yield from tensors_in(item, (*within, id(value)))


def map_leaves(function: Callable[[Any], Any], value: Any, within: tuple[int, ...] = ()) -> Any:
    """New containers of the same types, with `function` applied to all that is not a container."""
    if id(value) in within or not ((items := items_of(value)) or isinstance(value, MUTABLE)):
        return function(value)
    return like(value, [(key, map_leaves(function, it, (*within, id(value)))) for key, it in items])
