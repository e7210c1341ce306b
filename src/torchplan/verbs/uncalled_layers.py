"""Finds layers that are never called, because their parent makes the call on their weights."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

from torchplan.attaching.installation import other_methods

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


@functools.lru_cache(maxsize=1024)
def borrowed_by(kind: Any) -> frozenset[str]:
    """The attributes whose weight a call of the module reads, and no method calls or passes on."""
    making_calls, borrowed, whole = {"forward", *other_methods(kind)}, set(), set()
    bases = (base for base in kind.__mro__ if base is not nn.Module)
    for name, method in (item for base in bases for item in vars(base).items()):
        if inspect.isfunction(method) and inspect.isfunction(method := inspect.unwrap(method)):
            for attribute, part in _uses(method.__code__):
                if part == "weight" and name in making_calls:
                    borrowed.add(attribute)
                elif part in (None, "forward", "__call__"):
                    whole.add(attribute)
    return frozenset(borrowed - whole)


def _uses(code: CodeType) -> Iterator[tuple[str, str | None]]:
    """Each attribute that is loaded, with the attribute that is then taken of it, if any."""
    steps = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for step, following in itertools.pairwise(steps):
        if step.opname in _LOADS:
            if following.opname in _LOADS:
                yield step.argval, following.argval
            elif "NONE" not in following.opname:  # a test for None is no use of it
                yield step.argval, None
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _uses(inner)
