"""Reads a module's code to see whether it can run without a default-device mode.

A default-device mode costs a microsecond or two in every torch call, which a small model on a GPU
would feel. Code goes without one only if every name in it is known to be harmless.
"""

import dis
import functools
import inspect
import math
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchplan.placement.default_device import FACTORIES

_NAMESPACES = (torch, F, nn, math, Tensor)
_BUILTINS = "all any bool enumerate float int isinstance len list max min range sum tuple zip"
_CONTAINER_METHODS = "append extend items keys pop values"
# What makes a tensor from nothing, or takes one to another device.
_LEAVING = "cpu cuda device from_dlpack from_file from_numpy frombuffer load numpy to type"
_TELLING = {*_LEAVING.split(), *(factory.__name__.removeprefix("fft_") for factory in FACTORIES)}
_INERT = (int, float, str, type(None), torch.dtype)


def public_methods(kind: type[nn.Module]) -> frozenset[str]:
    """The user's own, which may be called directly. Saving and loading are no computation."""
    bases = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    names = {name for base in bases for name in vars(base) if not hasattr(nn.Module, name)}
    return frozenset(
        name
        for name in names
        if inspect.isfunction(method := inspect.getattr_static(kind, name))
        and not name.startswith(("_", "save", "load"))
        and not inspect.isgeneratorfunction(inspect.unwrap(method))
    )


def is_torchs(function: object) -> bool:
    return getattr(function, "__module__", "").startswith("torch.nn.modules.")


def is_plain(module: nn.Module, method: str) -> bool:
    """Whether a method only passes its inputs and its weights to torch and to other modules."""
    if isinstance(module, nn.RNNBase):
        return False
    return _is_plain(module, getattr(type(module), method), set())


def _is_plain(module: nn.Module, function: Any, seen: set[Any]) -> bool:
    if function in seen or is_torchs(function):
        return True
    if not inspect.isfunction(function) or function.__closure__ or _has_odd_defaults(function):
        return False
    seen.add(function)
    variables, attributes = _names(function.__code__)
    for name in variables:
        if name in function.__globals__:
            value = function.__globals__[name]
            if not (isinstance(value, _INERT) or any(value is each for each in _NAMESPACES)):
                return False
        elif name not in _BUILTINS.split():
            return False
    return all(_is_harmless(module, name, seen) for name in attributes)


def _has_odd_defaults(function: Any) -> bool:
    return not _is_inert(
        [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    )


def _is_inert(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_inert, value))
    return isinstance(value, _INERT)


def _is_harmless(module: nn.Module, name: str, seen: set[Any]) -> bool:
    """The code does not say whose attribute it is, so it must be harmless as anybody's."""
    if name in _TELLING or name.endswith("Tensor"):
        return False
    if name in vars(module):
        return _is_inert(vars(module)[name])
    if name in module._modules or name in module._parameters or name in module._buffers:
        return True
    if hasattr(type(module), name):
        value = inspect.getattr_static(type(module), name)
        return _is_inert(value) or _is_plain(module, value, seen)
    return name == "functional" or name in _CONTAINER_METHODS.split() or _is_operator(name)


@functools.cache
def _is_operator(name: str) -> bool:
    value: Any = vars(torch).get(name)
    in_torch = inspect.isbuiltin(value) or isinstance(value, torch.dtype)
    return in_torch or any(hasattr(space, name) for space in (Tensor, F, math))


def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The global variables that some code reads, and all the other names in it."""
    steps = [step for step in dis.get_instructions(code) if step.opcode in dis.hasname]
    variables = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    variables |= {"import" for step in steps if step.opname == "IMPORT_NAME"}
    others = {step.argval for step in steps if step.opname != "LOAD_GLOBAL"}
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    return (
        frozenset(variables.union(*(names[0] for names in inner))),
        frozenset(others.union(*(names[1] for names in inner))),
    )


_names: Callable[[CodeType], tuple[frozenset[str], frozenset[str]]] = functools.lru_cache(4096)(
    _names_in
)
