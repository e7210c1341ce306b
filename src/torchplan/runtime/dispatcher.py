"""Dispatcher: finds a call's cached call from its signature. This is the hot path."""

import operator
import weakref
from typing import Any

import msgspec
import torch
from torch import Tensor, is_grad_enabled

from torchplan.common.accuracy import float32_precision
from torchplan.native import private
from torchplan.native.private import any_autocast, switches
from torchplan.nouns.operation import Operands, Operation, Options
from torchplan.placement.device_rule import DeviceRule
from torchplan.runtime import fallback, uses
from torchplan.runtime.cached_call import CachedCall, make_cached_call
from torchplan.runtime.channels_last import ChannelsLast, current_region, materialize, state
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import CallContext
from torchplan.runtime.repeat import Repeat

DISPATCHER = "_torchplan"  # its key in a module's __dict__
_MOST_CALLS = 128  # in one layer, however many shapes pass through

traits = operator.attrgetter("shape", "dtype", "device", "layout", "requires_grad", "__class__")

uses.install()


class Flags(msgspec.Struct, frozen=True, kw_only=True):
    """What a module does for its model. Pickles hold it, so fields can only be added."""

    dispatches: bool = False  # its own calls come to the dispatcher
    opens_region: bool = False
    fusing: bool = False  # the model's plan fuses calls
    captures: bool = False  # without gradients, it runs as a graph if it can
    trains: bool = False  # the same with gradients on
    pinned_inside: bool = False  # a fast path of torch's would pass a pin by
    scope_above: bool = False  # the model around it has scopes
    detached: bool = False  # only other code that wrapped a wrapper still calls it
    tracks: bool = False  # it opens regions with gradients on too
    passive: bool = False  # compiling.planned_uses would find no share in any of its calls


def flags_from_old_pickle(*fields: bool) -> Flags:
    """Release 0.1 had other fields."""
    names = (
        "dispatches opens_region fusing _ _ _ pinned_inside scope_above detached tracks _ passive"
    )
    old = dict(zip(names.split(), fields, strict=True))
    del old["_"]
    return Flags(**old, captures=old["opens_region"] and old["fusing"])


class Dispatcher:
    """What a planned module carries. Cached calls refer to the layer and never back to this."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.flags = layer, Flags()
        self.device_rule: DeviceRule | None = None
        self.graphs: Any = None  # capture.graphs.Graphs, from the first call that could use one
        self.repeat: Repeat | None = None
        self._cached_calls: dict[Any, CachedCall] = {}
        self._hook_tables: list[Any] | None = None
        # Live tables of the modules inside, and copies from when their hook tables were listed.
        self._states: list[dict[str, Any]] = []
        self._children: list[Any] = []
        self._children_then: list[Any] = []
        _dispatchers.add(self)

    def stock_twin(self) -> Any:
        """A shallow copy of the module that has nothing of ours."""
        raise NotImplementedError

    def forget_calls(self) -> None:
        self._cached_calls.clear()
        self._hook_tables = self.repeat = None
        if self.graphs:
            self.graphs.forget_programs()

    def may_open_region(self, module: torch.nn.Module) -> bool:
        """Hooks and compiled code inside the module must get plain tensors."""
        region, tracks = state.region, is_grad_enabled()
        if region is not None and region.tracks is tracks:
            return False
        if tracks and (not self.flags.tracks or private.saves_through_hooks()):
            return False
        if self._hook_tables is None or self._children != self._children_then:
            self._states = [vars(each) for each in module.modules() if each is not module]
            compiled = any(map(private.is_compiled, module.modules()))
            tables = (each._modules for each in module.modules())
            self._children = [table for table in tables if isinstance(table, dict) and table]
            self._children_then = [dict(table) for table in self._children]
            self._hook_tables = [True] if compiled else private.hook_tables(module)
            self._hook_tables += private.hook_tables(module, "backward") * self.flags.tracks
        watched = any(self._hook_tables) or any(map(private.compiled_in_place, self._states))
        return not watched and not fallback.reason()

    def dispatch(self, operation: Operation[Any], operands: Operands, options: Options) -> Any:
        """The caller has found no reason to fall back."""
        first = operands[0]
        if type(first) is not ChannelsLast:
            return self._cached_call(operation, operands, options, False)(*operands)
        for other in operands if current_region() is None else operands[1:]:
            materialize(other)
        if type(first) is not ChannelsLast:
            return self.dispatch(operation, operands, options)
        plain: Any = first
        plain.__class__ = Tensor
        try:
            return self._cached_call(operation, operands, options, True)(*operands)
        finally:
            plain.__class__ = ChannelsLast

    def note_for_repeats(self, module: torch.nn.Module, shortcut: Any, first: Tensor) -> None:
        """After a module's `shortcut` has taken a plain tensor with no fallback."""
        repeat = self.repeat
        if not (repeat and repeat.guard.holds(module)) or len(repeat.cached_calls) >= _MOST_CALLS:
            repeat = self.repeat = Repeat(module)

        def note(operation: Operation[Any], operands: Operands, options: Options) -> Tensor:
            if repeat.is_for(operands, first):
                cached = self._cached_call(operation, operands, options, False)
                repeat.cached_calls[first.stride(), traits(first)] = cached
            return operands[0]

        shortcut(note, module, first)

    def _cached_call(
        self, operation: Operation[Any], operands: Operands, options: Options, held_input: bool
    ) -> CachedCall:
        grad, may_hold = private.records_gradients(), bool(state.region and current_region())
        infers = not grad and private.infers()
        key: Any
        try:
            key = (
                operation,
                options,
                held_input,
                may_hold,
                infers,
                grad and self.layer.module().training + 1,  # type: ignore[union-attr]
                any_autocast() and _autocast_state(operands[0].device.type),
                switches(),
                operands[0].is_cuda and _precisions(operation.kind),
                *_signature(operands),
            )
            cached = self._cached_calls.get(key)
        except (RuntimeError, TypeError):  # a tensor with no strides, or options with no hash
            key = cached = None
        if cached is None:
            cached = make_cached_call(
                self.layer,
                operation,
                operands,
                options,
                CallContext(held_input, may_hold, infers=infers),
            )
            if len(self._cached_calls) >= _MOST_CALLS:
                self._cached_calls.clear()
            if key is not None:
                self._cached_calls[key] = cached
        return cached


def _signature(operands: Operands) -> list[Any]:
    # Asking for the strides materializes a held tensor, so that comes first.
    return [(it.stride(), traits(it)) if isinstance(it, Tensor) else type(it) for it in operands]


def _precisions(kind: str) -> tuple[str, str]:
    return float32_precision(kind, "cuda"), float32_precision("linear", "cuda")


def _autocast_state(device: str) -> Any:
    enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return enabled and torch.get_autocast_dtype(device)


_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


def forget_all_calls() -> None:
    """For when a name has come to stand for another kernel."""
    for dispatcher in list(_dispatchers):
        dispatcher.forget_calls()
        dispatcher.layer.forget_checks()
        dispatcher.layer.packed.clear()
