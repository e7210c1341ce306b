"""Replayer: captures modules on an export's real run, and has the tracer follow those graphs.

So a package has the same segments as the eager model.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.fx import Graph

from torchplan.capture import dynamo
from torchplan.capture.graphs import Function, prepare
from torchplan.capture.guards import CaptureError
from torchplan.capture.tree import Tree
from torchplan.compiling import capturing
from torchplan.compiling.bundling import Bundler
from torchplan.errors import ExampleError
from torchplan.native import private, private_compiler
from torchplan.nouns.operation import Dispatch
from torchplan.planning.constraints import name_layer
from torchplan.runtime.dispatcher import Dispatcher
from torchplan.runtime.executable import Layers, executable


class _Layers(Layers):
    def __init__(self, tree: Tree, bundlers: list[Bundler]) -> None:
        super().__init__(tree.modules, tree.dispatchers)
        self._dispatchers = {
            name: tree.dispatchers[name] for name in self._dispatchers
        }  # and no proxies
        self._bundlers = bundlers

    def segment(self, graph: Graph, executable: Callable[..., Any]) -> Bundler:
        self._bundlers.append(Bundler(graph, self, executable))
        return self._bundlers[-1]

    def dispatch_for(self, dispatcher: Dispatcher) -> Dispatch:
        assert capturing.current.dispatch
        return functools.partial(capturing.current.dispatch, dispatcher)


class _Capture(NamedTuple):
    trace: dynamo.Trace
    run: Callable[..., Any]

    def call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        weights = map([*Tree(module).weights().values()].__getitem__, self.trace.weights)
        return self.trace.wrap(functools.partial(self.run, *weights))(module, args, kwargs)


class Replayer:
    """A call changes weights of the `stateful` modules, which are then no constants."""

    def __init__(self, varying: dynamo.Varying, stateful: set[nn.Module]) -> None:
        self._stateful = stateful
        self.bundlers: list[Bundler] = []
        self._varying, self._replays = varying, False
        self._calls: dict[Dispatcher, list[_Capture | None]] = collections.defaultdict(list)

    def finish(self, widened: bool) -> None:
        """Ends the real run."""
        self._replays = True
        for bundler in self.bundlers:
            bundler.finish(widened)

    def call(
        self, dispatcher: Dispatcher, module: nn.Module, args: Any, kwargs: Any, by_layer: Function
    ) -> Any:
        calls, arguments = (
            self._calls[dispatcher],
            {"module": module, "args": args, "kwargs": kwargs},
        )
        if not self._replays:
            with _without_function_modes():
                calls.append(capture := self._capture(dispatcher, arguments))
                if capture:
                    return capture.call(module, args, kwargs)
        elif calls and (capture := calls.pop(0)):
            # Asking has the tracer assume the same.
            if not all(private_compiler.holds(it, L=arguments) for it in capture.trace.size_guards):
                where = name_layer(dispatcher.layer.name)
                raise ExampleError(f"While it is exported, {where} gets other sizes than before.")
            return capture.call(module, args, kwargs)
        return by_layer(module, args, kwargs)

    def _capture(self, dispatcher: Dispatcher, arguments: dict[str, Any]) -> _Capture | None:
        tree, earlier = Tree(arguments["module"]), self._calls[dispatcher]
        if dispatcher.layer.plan.uncaptured or tree.obstacle() or private.any_autocast():
            return None
        if None in earlier or not self._stateful.isdisjoint(tree.modules.values()):
            return None
        for it in filter(None, earlier):
            if (
                it.trace.accepts(arguments)
                and tree.describe(it.trace.reads) == it.trace.description
            ):
                return it
        given = (arguments["args"], arguments["kwargs"], self._varying)
        try:
            trace = dynamo.trace(tree, dynamo.new_key(), *given)
        except CaptureError:
            return None
        prepare(trace.graph)
        return _Capture(trace, executable(trace.graph, _Layers(tree, self.bundlers)))


@contextlib.contextmanager
def _without_function_modes() -> Iterator[None]:
    modes = [*map(private.function_mode_at, range(private.function_modes()))]
    try:
        private.set_function_modes([])
        yield
    finally:
        private.set_function_modes(modes)
