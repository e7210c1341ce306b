"""What Dynamo traces in place of a planned call.

It reads only a stamp on the dispatcher, whose values it guards. The rest is in `planned_call`,
which it puts in the graph unopened, and which the next tracer runs down to our operators.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchplan.compiling import backend, emitting, stamps
from torchplan.compiling.emitting import planned_call, warn_of_stock
from torchplan.native import private_compiler
from torchplan.runtime import dispatcher as dispatchers
from torchplan.runtime import fallback

_NUMBERED = {call: (number, op) for number, (call, op) in enumerate(emitting.FUNCTIONS)}


@functools.cache
def _introduce() -> None:
    torch.compiler.allow_in_graph([planned_call, backend.begin, backend.end])


@private_compiler.run_while_tracing
def is_compiling() -> bool:
    """False while Dynamo is exporting, since plain export gives the stock graph.

    It stamps every dispatcher, so that the guards of this graph can pass on modules it has not met.
    """
    _introduce()
    for dispatcher in list(dispatchers._dispatchers):
        stamps.stamp(dispatcher)
    return not torch.compiler.is_exporting()


@private_compiler.run_while_tracing
def _makes_programs() -> bool:
    return is_compiling() and private_compiler.wrap_backend(backend.around)


def as_graph(dispatcher: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Traces the forward method of a module that runs as a graph."""
    if not torch.compiler.is_dynamo_compiling():  # Dynamo has given up on this frame
        return function(*arguments)
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not _makes_programs():
        return function(*arguments)
    stamp = dispatcher.stamp
    if stamp.flags is not dispatcher.flags:
        return function(*arguments)
    backend.begin(stamp.handle)
    result = function(*arguments)
    backend.end(stamp.handle)
    return result


def takes_calls(dispatcher: Any) -> bool:
    """Whether the plan has a share in any call that the dispatcher's module makes itself."""
    compiling = is_compiling()
    stamp = dispatcher.stamp
    if stamp.flags is not dispatcher.flags:  # never so now, but it makes Dynamo guard against it
        return False
    if not compiling and stamp.pinned:
        warn_of_stock("torch.export")
    return compiling and len(stamp.planned_uses) > 0


def call(dispatcher: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stands in for any torch function inside the dispatcher's scope."""
    if function is Tensor.unflatten:  # whose use of super() torch 2.11 cannot trace under a mode
        return args[0].unflatten(*args[1:], **kwargs)
    if function not in _NUMBERED or not takes_calls(dispatcher):
        return function(*args, **kwargs)
    number, op = _NUMBERED[function]
    stamp = dispatcher.stamp
    if op not in stamp.planned_uses:
        return function(*args, **kwargs)
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Tensor) and type(argument) not in fallback.PLAIN_TYPES:
            if stamp.pinned:
                warn_of_stock(fallback.SUBCLASS)
            return function(*args, **kwargs)
    training = dispatcher.layer.module().training
    return planned_call(stamp.handle, stamp.planned_uses[op], number, training, *args, **kwargs)
