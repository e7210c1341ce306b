"""While torchplan.export traces a model, scopes hand it the calls that would go to stock."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any


class _Current(threading.local):
    dispatch: Callable[..., Any] | None = (
        None  # a Dispatch, with a dispatcher as its first argument
    )
    graphs: Any = None  # what takes the calls of modules that run as graphs


current = _Current()


@contextlib.contextmanager
def captured_by(dispatch: Callable[..., Any], graphs: Any) -> Iterator[None]:
    previous = current.dispatch, current.graphs
    current.dispatch, current.graphs = dispatch, graphs
    try:
        yield
    finally:
        current.dispatch, current.graphs = previous
