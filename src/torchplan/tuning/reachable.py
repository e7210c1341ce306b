"""The objects that a run of a model can change, as far as they can safely be put back.

What stands for something outside the model is not entered: the standard library's threads, queues,
files and loggers, iterators, data sets, classes, and the functions of other files.
"""

import collections
import dataclasses
import dis
import functools
import inspect
import logging
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.data import DataLoader, Dataset

from torchplan.attaching.attach import is_ours

COLLECTIONS = (list, set, collections.deque)
UNSET: Any = object()

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, *weakref.ProxyTypes})
_RECORDS = frozenset({"SimpleNamespace", "Namespace", "UserDict", "UserList", "ChainMap"})
_CLOSED = (
    Tensor,
    type,
    Iterator,
    Dataset,
    DataLoader,
    threading.Thread,
    queue.Queue,
    logging.Filterer,
)


class Variable(NamedTuple):
    """A slot of an object, or a nonlocal or global name of a function. It may be UNSET."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def _attribute(owner: Any, name: str) -> Variable:
    def get() -> Any:
        try:
            return object.__getattribute__(owner, name)
        except (AttributeError, ValueError):  # the second is an empty cell's
            return UNSET

    def set_(value: Any) -> None:
        if value is UNSET:
            object.__delattr__(owner, name)
        else:
            object.__setattr__(owner, name, value)

    return Variable(get, set_)


def _global(names: dict[str, Any], name: str) -> Variable:
    return Variable(lambda: names.get(name, UNSET), functools.partial(names.__setitem__, name))


def is_unborn(value: Any) -> bool:
    """Whether it is a lazy module that its first call will change for good."""
    lazy = isinstance(value, LazyModuleMixin)
    return lazy and (value.cls_to_become is not None or value.has_uninitialized_params())


@functools.lru_cache(maxsize=1024)
def _is_open(kind: Any) -> bool:
    package = str(kind.__module__).partition(".")[0]
    if package in sys.stdlib_module_names and not dataclasses.is_dataclass(kind):
        return kind.__name__ in _RECORDS
    return issubclass(kind, nn.Module) or not (package == "torchplan" or issubclass(kind, _CLOSED))


def has_open_attributes(value: Any) -> bool:
    kind: Any = type(value)
    return kind.__dictoffset__ != 0 and _is_open(kind) and not inspect.ismodule(value)


def everything_from(modules: Iterable[nn.Module], others: Iterable[Any]) -> Iterator[Any]:
    """Each object once. Functions are entered if they are from the file of one of `others`."""
    others = list(others)
    files = {id(each.__globals__) for each in map(_function_of, others) if each}
    pending, seen = [*modules, *others], {}
    while pending:
        value = pending.pop()
        if type(value) not in _ATOMS and id(value) not in seen and not is_unborn(value):
            seen[id(value)] = value  # alive, so that its id is not used again
            yield value
            pending += _referents(value, files)


def _function_of(value: Any) -> FunctionType | None:
    while isinstance(value, functools.partial | MethodType):
        value = value.__func__ if isinstance(value, MethodType) else value.func
    return value if isinstance(value, FunctionType) else None


def _referents(value: Any, files: set[int]) -> Iterator[Any]:
    kind: Any = type(value)
    if kind is Variable:
        yield value.get()
        return
    if isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, (*COLLECTIONS, tuple, frozenset)):
        yield from value
    elif kind is functools.partial:
        yield from (value.func, value.args, value.keywords)
    elif kind is MethodType:
        yield from (value.__func__, value.__self__)
    elif kind is FunctionType and id(value.__globals__) in files:
        yield from (value.__defaults__, value.__kwdefaults__)
        yield from (_attribute(cell, "cell_contents") for cell in value.__closure__ or ())
        names = value.__globals__
        yield from (_global(names, name) for name in _globals_in(value.__code__) if name in names)
    if has_open_attributes(value):
        yield from (each for name, each in vars(value).items() if not is_ours(name, each))
    if _is_open(kind):
        yield from (_attribute(value, name) for name in _slots_of(kind))


def attributes_of(value: Any) -> list[Any]:
    """The values in an object's `__dict__` and slots, unless it stands for something outside."""
    kind: Any = type(value)
    slots = _slots_of(kind) if _is_open(kind) else []
    named = vars(value).values() if has_open_attributes(value) else ()
    return [*named, *(_attribute(value, name).get() for name in slots)]


def atoms_in(value: Any) -> list[str]:
    """The numbers, texts and truth values that an object refers to itself."""
    plain = (bool, int, float, str)
    atoms = [repr(each) for each in _referents(value, set()) if type(each) in plain]
    return sorted(atoms) if isinstance(value, set | frozenset) else atoms


def _globals_in(code: CodeType) -> set[str]:
    inner = (_globals_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return {it.argval for it in dis.get_instructions(code) if "GLOBAL" in it.opname}.union(*inner)


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: Any) -> list[str]:
    bases = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for base in bases for name in base if type(base[name]) is MemberDescriptorType]
