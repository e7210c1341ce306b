"""The function that an entry is called through, which is all that torch.compile sees of it."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from torchplan.attaching import scope, transformers
from torchplan.capture import dynamo
from torchplan.compiling import tracing
from torchplan.native import private_compiler


def _template(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return _traced(self, args, kwargs)
    return self.enter(args, kwargs)


def _traced(entry: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():  # Dynamo has given up on this frame
        return entry.enter(args, kwargs)
    if dynamo.is_tracing():  # a capture has reached a planned module that is no part of it
        torch._dynamo.graph_break()
    if scope.any_scope():  # a parent's must not see our calls
        return scope.outside_scopes(_traced, entry, args, kwargs)
    if entry.router.role.captures and entry.name == "forward":
        return tracing.as_graph(entry.router, _by_layer, entry, args, kwargs)
    return _by_layer(entry, args, kwargs)


def _by_layer(entry: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():
        return entry.enter(args, kwargs)
    # Dynamo checks whatever is read here again in every call, for every module.
    if entry.router.role.passive and entry.is_direct and entry.router.post is None:
        module = entry.module()
        return type(module).forward(module, *args, **kwargs)
    if transformers.must_go_slowly(entry.router) and tracing.is_compiling():
        return private_compiler.without_fast_paths(_scoped, entry, args, kwargs)
    return _scoped(entry, args, kwargs)


def _scoped(entry: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():
        return entry.enter(args, kwargs)
    if not tracing.takes_calls(entry.router):
        return entry.call_original(args, kwargs)
    with scope.Scope(entry.router):
        return entry.call_original(args, kwargs)


@functools.lru_cache(maxsize=1024)
def doorway_for(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """torch.compile counts recompilations by code object, so each method gets one of its own."""
    doorway = FunctionType(_template.__code__.replace(co_name=name), _template.__globals__)
    functools.update_wrapper(doorway, method, updated=())
    doorway.__name__ = name
    return doorway
