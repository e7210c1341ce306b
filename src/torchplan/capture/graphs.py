"""Graphs: the captures of one module, and which of them a call may run."""

import functools
import operator
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph

from torchplan.capture import dynamo
from torchplan.capture.guards import CaptureError
from torchplan.capture.tree import Tree
from torchplan.common.trees import tensors_in
from torchplan.graph.partition import functionalize, hoist
from torchplan.graph.rewrite import mark_caches, rewrite
from torchplan.graph.training import for_training
from torchplan.graph.widen import widen
from torchplan.native import private
from torchplan.runtime import caches, fallback, turns
from torchplan.runtime.channels_last import (
    ORIGINS,
    ChannelsLast,
    as_stock_sees,
    current_region,
    in_new_region,
    materialize,
)
from torchplan.runtime.dispatcher import Dispatcher
from torchplan.runtime.executable import Layers, executable

MOST_CAPTURES = 8  # of one module, with those that fail

_GLOBAL_HOOKS = private.hook_tables(nn.Module()) + private.hook_tables(nn.Module(), "backward")
_lock = threading.RLock()
_requires_grad = operator.attrgetter("requires_grad")

Function = Callable[[nn.Module, Any, Any], Any]


class _Validated(NamedTuple):
    """What was found of the modules. It stands for as long as the guard holds."""

    guard: Any
    all_flags: list[Any]  # a new plan gives each dispatcher a new one
    run: Callable[..., Any] | None = None  # the graph, on its weights and its other inputs
    function: Function | None = None  # `forward` as Dynamo has rewritten it, to call `run`
    weights: tuple[Tensor, ...] = ()  # in training, with whether each has a gradient
    tracked: tuple[bool, ...] = ()


class _Found(NamedTuple):
    """What runs a call, or else why no graph does."""

    function: Function | None = None
    reason: str = ""
    just_failed: bool = False  # a capture was tried for this call


class _Refusal(NamedTuple):
    """Why the module is not captured, for as long as the guard holds."""

    guard: Any
    reason: str


def prepare(graph: Graph, grows_caches: bool = False) -> None:
    """The passes that come before a graph is cut into segments."""
    widen(graph)
    rewrite(graph)
    if grows_caches:
        mark_caches(graph)
    hoist(graph)
    functionalize(graph)


class _Capture:
    def __init__(self, tree: Tree, key: str, args: Any, kwargs: Any) -> None:
        started = time.perf_counter()
        self.trace = dynamo.trace(tree, key, args, kwargs)
        self._trains = torch.is_grad_enabled()
        if self._trains:
            rewrite(self.trace.graph)
            functionalize(self.trace.graph)
        else:
            prepare(self.trace.graph, grows_caches=True)
        self.validated: _Validated | None = None
        self.seconds = time.perf_counter() - started

    def function_for(self, module: nn.Module, arguments: dict[str, Any]) -> Function | None:
        if not self.trace.accepts(arguments):
            return None
        validated = self.validated
        if not (
            validated
            and validated.guard.holds(module)
            and (*map(_requires_grad, validated.weights),) == validated.tracked
        ):
            validated = self.validated = self._revalidate(Tree(module), validated)
        return validated.function

    def _revalidate(self, tree: Tree, last: _Validated | None) -> _Validated:
        guard, all_flags = (
            tree.guard(self.trace.reads),
            [it.flags for it in tree.dispatchers.values()],
        )
        tree.dispatchers[""].layer.warn_of_other_weights()
        every = (*tree.weights().values(),) if self._trains else ()
        validated = _Validated(
            guard, all_flags, weights=every, tracked=(*map(_requires_grad, every),)
        )
        if tree.obstacle() or tree.describe(self.trace.reads) != self.trace.description:
            return validated
        run = last.run if last and [*map(id, all_flags)] == [*map(id, last.all_flags)] else None
        if run is None:
            graph, layers = self.trace.graph, Layers(tree.modules, tree.dispatchers)
            run = executable(
                for_training(graph, layers.may_fuse) if self._trains else graph, layers
            )
        weights = map([*tree.weights().values()].__getitem__, self.trace.weights)
        return validated._replace(
            run=run, function=self.trace.wrap(functools.partial(run, *weights))
        )


class Graphs:
    """It refers to no module that owns it, and is never copied or pickled."""

    def __init__(self, trains: bool = False) -> None:
        self._trains = trains
        self.captures: list[_Capture] = []
        self.failure = ""  # why no further capture is tried
        self._key, self._failures = dynamo.new_key(), 0
        self._refusal: _Refusal | None = None
        self._training: Graphs | None = None

    def in_training(self) -> "Graphs":
        """Those for calls with gradients on, which are counted and given up by themselves."""
        self._training = self._training or Graphs(trains=True)
        return self._training

    def all_captures(self) -> list[_Capture]:
        return self.captures + (self._training.captures if self._training else [])

    def forget_programs(self) -> None:
        for capture in self.all_captures():
            capture.validated = None

    def call(
        self, dispatcher: Dispatcher, module: nn.Module, args: Any, kwargs: Any, by_layer: Function
    ) -> Any:
        """Runs a graph, or else `by_layer`."""
        try:
            turns.take()
            return self._call(dispatcher, module, args, kwargs, by_layer)
        finally:
            turns.end()

    def _call(
        self, dispatcher: Dispatcher, module: nn.Module, args: Any, kwargs: Any, by_layer: Function
    ) -> Any:
        layer = dispatcher.layer
        found = _Found(
            reason=(_unfit_to_train() if self._trains else layer.plan.uncaptured) or _unfit_call()
        )
        if not found.reason and private.dispatch_modes():  # our own, which cause no fallback
            with private.without_dispatch_stack():
                found = self._find(module, args, kwargs)
        elif not found.reason:
            found = self._find(module, args, kwargs)
        if layer.observer:
            layer.observer.entered(layer, found.reason)
        if found.function:
            return _run_graph(functools.partial(found.function, module), args, kwargs, self._trains)
        turns.end()
        if not found.just_failed:
            return by_layer(module, args, kwargs)
        # If the call raises, it was at fault and not the module. If it changes the module, as a
        # first call that fills a cache does, the next may take a path that can be captured.
        before = Tree(module).guard(None)
        result = by_layer(module, args, kwargs)
        self._refusal, self._failures = _Refusal(before, found.reason), self._failures + 1
        if before.holds(module):
            self.failure, self._refusal = found.reason, None
        return result

    def _find(self, module: nn.Module, args: Any, kwargs: Any) -> _Found:
        arguments = {"module": module, "args": _plain(args), "kwargs": kwargs}
        for each in tensors_in(kwargs) if kwargs else ():
            materialize(each)
        captures = self.captures
        for capture in captures:
            if function := capture.function_for(module, arguments):
                return _Found(function)
        if len(captures) + self._failures >= MOST_CAPTURES and not self.failure:
            self.failure = f"its calls differ from the {MOST_CAPTURES} that were traced"
        if reason := self.failure or self._obstacle_in(module):
            return _Found(reason=reason)
        with _lock:
            if captures is not self.captures:  # another thread was first
                return self._find(module, args, kwargs)
            try:
                capture = _Capture(Tree(module), self._key, arguments["args"], kwargs)
            except CaptureError as error:
                return _Found(reason=str(error), just_failed=True)
            if not (function := capture.function_for(module, arguments)):
                return _Found(
                    reason="it reads something that no guard can follow", just_failed=True
                )
            self.captures = [*captures, capture]
            return _Found(function)

    def _obstacle_in(self, module: nn.Module) -> str:
        refusal = self._refusal
        if not (refusal and refusal.guard.holds(module)):
            tree = Tree(module)
            refusal = _Refusal(tree.guard({}), tree.obstacle())
            self._refusal = refusal if refusal.reason else None
        return refusal.reason


def _run_graph(graph: Callable[[Any, Any], Any], args: Any, kwargs: Any, trains: bool) -> Any:
    """Calls `graph`. At the end of the outermost region, held results get stock's layout."""
    try:
        return graph(args, kwargs) if current_region() else in_new_region(graph, args, kwargs)
    except BaseException:
        torch.set_grad_enabled(trains)  # as the end of a `no_grad` block would have
        raise
    finally:
        caches.separate()


def _unfit_to_train() -> str:
    if private.saves_through_hooks():  # which must get the same tensors when it runs again
        return "a checkpoint"
    return "gradients are on in inference mode" * torch.is_inference_mode_enabled()


def _unfit_call() -> str:
    if private.any_autocast():
        return "autocast"
    if any(_GLOBAL_HOOKS):
        return "a global hook"
    return fallback.reason() or "a default device" * bool(private.function_modes())


def _plain(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """For guards and the tracer, which read no values. The graph gets a held tensor as it is,
    unless that is in a container or has attributes of the user's."""
    if all(type(it) is Tensor for it in args):
        return args
    for it in args:
        if type(it) is not ChannelsLast or vars(it).keys() - {"sizes", ORIGINS}:
            for each in tensors_in(it):
                materialize(each)
    held = (it for it in args if type(it) is ChannelsLast)
    seen = {id(it): as_stock_sees(it).requires_grad_(it.requires_grad) for it in held}
    return tuple(seen.get(id(it), it) for it in args)
