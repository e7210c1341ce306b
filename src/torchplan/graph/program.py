"""Program: a segment that has been lowered, and its weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torchplan.common.shapes import Shape
from torchplan.graph import composites
from torchplan.graph.facts import facts_of, sources_of
from torchplan.graph.words import text_of
from torchplan.native import extension, memory, private

ARENA, ARGUMENT, CONSTANT = range(3)  # csrc/executor/program.h's Place


class Work(NamedTuple):
    """What an instruction does, for reports."""

    node: Node  # the call that it is for
    name: str
    shape: Shape


def call(node: Node, args: Any, kwargs: Any) -> Any:
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _computed(node: Node, values: dict[Node, Any]) -> Any:
    if node not in values:
        arguments = map_arg((node.args, node.kwargs), lambda it: _computed(it, values))
        values[node] = call(node, *arguments)
    return values[node]


def _viewed(node: Node) -> Node | None:
    shared = (it for it in node.all_input_nodes if facts_of(it).storage == facts_of(node).storage)
    return next(shared, None)


class Weights:
    """What constants are made from. It guards all that they read, from before they read it."""

    def __init__(self, tensors: dict[Node, Tensor]) -> None:
        self.guard = extension.core.Guard()
        self.kept: list[Any] = []  # for as long as the guard is
        self._given, self._read = tensors, dict[Node, Any]()
        for tensor in tensors.values():
            self.guard.tensor(tensor, not tensor.is_inference())

    def origins(self, node: Node) -> list[Tensor]:
        """The weights that a node is, or is computed from."""
        return [self._given[it] for it in sources_of(node)]

    def unwatched(self, node: Node) -> Any:
        """The same as `value`, for a caller who watches the origins.

        A view of a weight that was widened keeps its 16 bits, and so stays a view.
        """
        first = node
        while first.target is not composites.widened and (base := _viewed(first)):
            first = base
        if (
            first.target is composites.widened
            and (weight := first.all_input_nodes[0]) in self._given
        ):
            return _computed(node, self._given | {first: self._given[weight]})
        return _computed(node, dict(self._given))

    def value(self, node: Node) -> Any:
        """Of a weight, or of a node that is computed from weights."""
        if node in self._read:
            return self._read[node]
        if node in self._given:
            value = self._given[node]
            self.kept.append(watch := memory.Watch(value))
            self.guard.watch(watch.core)
        else:
            value = call(node, *map_arg((node.args, node.kwargs), self.value))
        return self._read.setdefault(node, value)


Constant = Callable[[Weights], Tensor]


class Binding(NamedTuple):
    """A program's constants, for as long as the guard holds on these weights."""

    weights: Sequence[Tensor]
    guard: Any
    addresses: Any
    kept: list[Any]


class Sized(NamedTuple):
    """A program's instructions for one call's sizes, and the floats that they need."""

    core: Any
    arena: int
    workspace: int


class Layout(NamedTuple):
    """The floats of the arena, and each buffer's place and where it is there, as words."""

    arena: str
    buffers: list[tuple[int, str]]


class Program:
    def __init__(
        self,
        layout: Layout,
        instructions: str,
        threads: int,
        constants: list[Constant],
        work: list[list[Work]],
    ) -> None:
        """`work` is for each instruction."""
        self._layout, self._instructions = layout, instructions
        self._threads, self._constants, self.work = threads, constants, work
        self._words = extension.core.Words(self.text(range(len(constants))))

    def text(self, numbers: Sequence[int]) -> str:
        """With these numbers for its constants."""
        arena, buffers = self._layout
        places = [(it, numbers[int(at)] if it == CONSTANT else at) for it, at in buffers]
        return text_of((arena, places, self._instructions))

    def at(self, sizes: list[int]) -> Sized:
        core = self._words.program(extension.kernels, sizes)
        return Sized(core, core.arena, core.workspace_size(self._threads))

    def constants(self, weights: Weights) -> list[Tensor]:
        with private.unobserved(), torch.no_grad():
            return [make(weights) for make in self._constants]

    def bind(self, tensors: dict[Node, Tensor]) -> Binding:
        with private.unobserved():
            weights = Weights(tensors)
        made = self.constants(weights)
        extents = [*map(memory.extent, made)]
        addresses = extension.core.Constants(*([it[at] for it in extents] for at in (0, 1)))
        return Binding([*tensors.values()], weights.guard, addresses, made + weights.kept)

    def run(
        self,
        sized: Sized,
        arguments: list[int],
        binding: Binding,
        only: int | None = None,
        timed: bool = False,
    ) -> list[float]:
        """Runs all instructions or `only` one, on the addresses of the inputs and the outputs."""
        arena = memory.scratch(sized.arena + sized.workspace)
        steps = (0, len(self.work)) if only is None else (only, only + 1)
        places = (arguments, binding.addresses, arena, arena + 4 * sized.arena)
        return sized.core.run(*places, sized.workspace, self._threads, *steps, timed)
