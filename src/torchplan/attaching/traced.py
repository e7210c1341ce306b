"""What torch.compile traces in the place of a wrapper."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from torchplan.attaching import scope, transformers
from torchplan.capture import dynamo
from torchplan.compiling import tracing
from torchplan.native import private_compiler


def traced(wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():  # Dynamo has given up on this frame
        return wrapper.enter(args, kwargs)
    if dynamo.is_tracing():  # a capture has reached a planned module that is no part of it
        torch._dynamo.graph_break()
    if scope.any_scope():  # a parent's must not see our calls
        return scope.outside_scopes(traced, wrapper, args, kwargs)
    if wrapper.dispatcher.flags.captures and wrapper.name == "forward":
        return tracing.as_graph(wrapper.dispatcher, _by_layer, wrapper, args, kwargs)
    return _by_layer(wrapper, args, kwargs)


def _by_layer(wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():
        return wrapper.enter(args, kwargs)
    # Dynamo checks whatever is read here again in every call, for every module.
    if (
        wrapper.dispatcher.flags.passive
        and wrapper.is_direct
        and wrapper.dispatcher.device_rule is None
    ):
        module = wrapper.module()
        return type(module).forward(module, *args, **kwargs)
    if transformers.must_go_slowly(wrapper.dispatcher) and tracing.is_compiling():
        return private_compiler.without_fast_paths(_scoped, wrapper, args, kwargs)
    return _scoped(wrapper, args, kwargs)


def _scoped(wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():
        return wrapper.enter(args, kwargs)
    if not tracing.takes_calls(wrapper.dispatcher):
        return wrapper.call_original(args, kwargs)
    with scope.Scope(wrapper.dispatcher):
        return wrapper.call_original(args, kwargs)
