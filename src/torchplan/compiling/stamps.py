"""Stamp: a module's plan as plain values, for Dynamo to guard, and its part in compiled graphs."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph

from torchplan.candidates import OPERATIONS
from torchplan.capture.tree import Reads, Tree
from torchplan.compiling.call_sites import LayerCallSite, handle_of, site_of
from torchplan.compiling.planned_uses import uses_of
from torchplan.compiling.segments import Signature
from torchplan.graph.facts import facts_of
from torchplan.runtime.channels_last import materialize
from torchplan.runtime.dispatcher import Dispatcher
from torchplan.runtime.executable import Layers, executable

_numbers = itertools.count(1)


class Part(NamedTuple):
    """A segment of a compiled graph."""

    graph: Graph
    signature: Signature
    weights: list[int | None]  # which of the module's, or None for one that the operator is given


class Compiled:
    """What a compiled graph knows of a module that runs as a graph. Like modules share it."""

    def __init__(self) -> None:
        self.number, self.parts = next(_numbers), dict[int, Part]()
        self.reads: Reads = {}
        self.description: list[Any] = []
        _compiled[self.number] = self

    def add(self, part: Part) -> int:
        number = next(_numbers)
        self.parts[number], _compiled[number] = part, self
        return number

    def describe(self, tree: Tree) -> list[Any]:
        stamps = {name: stamp(dispatcher) for name, dispatcher in tree.dispatchers.items()}
        plans = [(name, it.flags, it.planned_uses, it.pinned) for name, it in stamps.items()]
        return [tree.obstacle(), tree.describe(self.reads), plans]


# By their own numbers, and by those of their parts.
_compiled: weakref.WeakValueDictionary[int, Compiled] = weakref.WeakValueDictionary()


class _Validated(NamedTuple):
    """What a look at the modules found. It stands for as long as the guard holds."""

    guard: Any
    runners: dict[int, Callable[..., Any]]
    weights: dict[int, list[Any]] | None = None  # for each part, if the graph fits the modules
    all_flags: Sequence[Any] = ()  # that the runners were made for


class _Fits:
    """Its attribute g7 says whether compiled graph 7 fits the module. Dynamo guards on that."""

    def __init__(self, module: Callable[[], Any]) -> None:
        self._module, self.looks = module, dict[int, _Validated]()

    def __getattr__(self, name: str) -> bool:
        if not (name[0] == "g" and name[1:].isdigit()):
            raise AttributeError(name)
        return self.look(int(name[1:])).weights is not None

    def look(self, number: int) -> _Validated:
        last, module = self.looks.get(number), self._module()
        if last and last.guard.holds(module):
            return last
        compiled, tree = _compiled[number], Tree(module)
        guard, all_flags = (
            tree.guard(compiled.reads),
            [it.flags for it in tree.dispatchers.values()],
        )
        tree.dispatchers[""].layer.warn_of_other_weights()
        look = _Validated(guard, {})
        if compiled.describe(tree) == compiled.description:
            parts, own = compiled.parts.items(), dict[Any, Any](enumerate(tree.weights().values()))
            if last and [*map(id, all_flags)] == [*map(id, last.all_flags)]:
                runners = last.runners
            else:
                layers = Layers(tree.modules, tree.dispatchers)
                runners = {number: executable(it.graph, layers) for number, it in parts}
            weights = {number: [own.get(at) for at in it.weights] for number, it in parts}
            look = _Validated(guard, runners, weights, all_flags)
        self.looks = {n: it for n, it in self.looks.items() if n in _compiled} | {number: look}
        return look


class Stamp:
    """Every change to a plan gives its dispatcher new flags."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.site = LayerCallSite(dispatcher.layer)
        self.handle, self.fits = handle_of(self.site), _Fits(dispatcher.layer.module)
        self.site.fits = self.fits
        self.renew(dispatcher)

    def renew(self, dispatcher: Dispatcher) -> None:
        self.flags = dispatcher.flags
        self.site.runners.clear()
        self.fits.looks = {}
        dispatched = OPERATIONS.values() if dispatcher.flags.dispatches else ()
        self.planned_uses = {
            op.name: int(uses) for op in dispatched if (uses := uses_of(dispatcher, op))
        }
        self.pinned = dispatcher.layer.pinned_away()


def stamp(dispatcher: Dispatcher) -> Stamp:
    """The dispatcher's own, made or renewed."""
    own = vars(dispatcher).get("stamp") or vars(dispatcher).setdefault("stamp", Stamp(dispatcher))
    if own.flags is not dispatcher.flags:
        own.renew(dispatcher)
    return own


def run_part(handle: Tensor, numbers: Sequence[int], tensors: Sequence[Tensor]) -> Any:
    compiled, fits = _compiled[numbers[0]], site_of(handle).fits
    look = fits.looks.get(compiled.number) or fits.look(compiled.number)
    (_, signature, sources), given = compiled.parts[numbers[0]], iter(tensors)
    inputs = signature.arguments(given, numbers[1:])
    for at, node in enumerate(signature.inputs):
        if facts_of(node).written:  # which a call that stays with torch could do
            inputs[at] = inputs[at].clone()
    weights = look.weights[numbers[0]]
    if None in sources:
        weights = [next(given) if it is None else it for it in weights]
    results = look.runners[numbers[0]](*inputs, *weights)
    for each in results:
        materialize(each)
    return results
