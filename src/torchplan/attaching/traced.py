"""What torch.compile traces in the place of an entry."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from torchplan.attaching import scope, transformers
from torchplan.capture import dynamo
from torchplan.compiling import tracing
from torchplan.native import private_compiler


def traced(entry: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():  # Dynamo has given up on this frame
        return entry.enter(args, kwargs)
    if dynamo.is_tracing():  # a capture has reached a planned module that is no part of it
        torch._dynamo.graph_break()
    if scope.any_scope():  # a parent's must not see our calls
        return scope.outside_scopes(traced, entry, args, kwargs)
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
