"""Bundler: stands for a segment while a model is exported, and makes its bundle.

A package cannot lower a segment again. So where sizes vary, it gets programs for several, and a
call takes the nearest whose conditions hold.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchplan.common import accuracy
from torchplan.compiling.programs import ELEMENTS
from torchplan.compiling.segments import Signature, evaluated
from torchplan.errors import Error
from torchplan.graph.facts import facts_of
from torchplan.graph.partition import ORDER
from torchplan.graph.program import Weights
from torchplan.graph.strided import Strided, order_of
from torchplan.graph.words import Formulas, section, text_of
from torchplan.native import extension
from torchplan.native.layout import with_strides
from torchplan.runtime.choosing import Choosing, Lowered
from torchplan.runtime.inputs import describe
from torchplan.runtime.ranges import Range
from torchplan.runtime.segment import far_off

_FORMAT, _ALIGNMENT = 1, 64  # csrc/executor/bundle.cpp's
_MOST_PROGRAMS = 12
_FACTORS = (1 / 2, 2, 1 / 4, 4)
_MOST_GROWTH = 8  # of the example's size, in a call that is only imagined


class _Variant(NamedTuple):
    """A program, the call that it was made for, and what that must give."""

    lowered: Lowered
    range: Range
    formulas: str
    arguments: list[Any]
    expected: list[Tensor]


class Bundler:
    """It is called on real tensors, then finished, and then called by the tracer."""

    def __init__(self, graph: Graph, layers: Any, executable: Callable[..., Any]) -> None:
        self._graph, self._layers, self._executable = graph, layers, executable
        self._signature = Signature(graph)
        self._cut: Callable[..., Any] | None = None  # what runs in its place
        self._variants: list[_Variant] = []
        self._weights: tuple[Tensor, ...] = ()
        self._orders: dict[int, tuple[int, ...]] = {}  # of the inputs that are tensors
        self._bundle: Tensor | None = None

    def __call__(self, *arguments: Any) -> Any:
        inputs = [*arguments[: len(self._signature.inputs)]]
        if self._bundle is not None:
            return self._emit(self._bundle, inputs)
        if self._cut:
            return self._cut(*arguments)
        if not self._variants:
            self._weights = arguments[len(inputs) :]
            self._orders = {
                at: _order_for(it) for at, it in enumerate(inputs) if torch.is_tensor(it)
            }
        for at, order in self._orders.items():
            inputs[at] = with_strides(inputs[at], Strided.ordered(inputs[at].shape, order).strides)
        choosing = self._choosing(inputs)
        if (
            not self._covers(inputs)
            and (outside := self._add(choosing, inputs))
            and not self._variants
        ):
            self._cut = self._executable(self._graph, outside=outside)
            return self._cut(*arguments)
        pairs = zip(choosing.expected, self._signature.results, strict=True)
        return [
            with_strides(it.clone(), Strided.ordered(it.shape, node.meta[ORDER]).strides)
            for it, node in pairs
        ]

    def _emit(self, bundle: Tensor, inputs: list[Any]) -> list[Tensor]:
        unread = self._orders.keys() - self._variants[0].lowered.inputs
        return self._signature.emit(
            0, bundle, *(None if at in unread else it for at, it in enumerate(inputs))
        )

    def steps(self) -> Iterator[tuple[Any, Any]]:
        """The layer and the step of each planned call, on the example."""
        for variant in self._variants[:1]:
            yield from ((self._layers(node), it) for node, it in variant.lowered.steps.items())

    def _choosing(self, inputs: list[Any]) -> Choosing:
        return Choosing(self._graph, self._layers, (*inputs, *self._weights), exact=False)

    def _covers(self, inputs: list[Any]) -> bool:
        given = [*map(describe, inputs)]
        return any(
            it.range.sizes_for(given) is not None or [*map(describe, it.arguments)] == given
            for it in self._variants
        )

    def _add(self, choosing: Choosing, inputs: list[Any]) -> dict[Node, str]:
        """Or else gives the nodes that stand in the way."""
        if choosing.outside:
            return choosing.outside
        lowered, sizes, symbols = (
            choosing.lower(packs=False),
            choosing.sizes,
            self._signature.symbols,
        )
        if fixed := sizes.fixed_by & {*self._graph.nodes}:
            return dict.fromkeys(fixed, "it needs its sizes to be fixed")
        made = choosing.range()
        everything = dict.fromkeys(self._graph.nodes, "no program could take other sizes")
        if symbols and made.is_one_call:
            return everything
        formulas = Formulas([f"given[{at}]" for at in symbols.values()])
        now = self._signature.symbols_in(inputs).items()
        distance = " * ".join(["1", *(f"max({it} / {n}, {n} / {it})" for it, n in now)])
        try:
            for name, expression in sizes.definitions.items():
                formulas.define(name, expression)
            for condition in (it for it in sizes.conditions if not it.startswith("given[")):
                formulas.require(condition)  # the others are on the inputs, which are made to fit
            shapes = [str(it) for shape in self._shapes(lowered) for it in shape]
            text = formulas.text([*sizes.names(), *shapes, distance])
        except ValueError:
            return everything
        self._variants.append(_Variant(lowered, made, text, inputs, choosing.expected))
        return {}

    def _shapes(self, lowered: Lowered) -> list[Any]:
        read = (self._signature.inputs[at] for at in lowered.inputs)
        return [facts_of(it).sizes for it in (*read, *self._signature.results)]

    def finish(self, widened: bool) -> None:
        """`widened` says that the user's example has 1 for some sizes that were 2 here."""
        if not self._variants:
            return
        first = self._signature.symbols_in(self._variants[0].arguments)
        for at, symbols in enumerate(filter(self._is_possible, _other_sizes(first))):
            wanted = widened and not at
            with contextlib.suppress(Error, RuntimeError, IndexError):  # the model rejects them
                if len(self._variants) < _MOST_PROGRAMS and (
                    wanted or not self._covers(self._made_up(symbols, "meta"))
                ):
                    inputs = self._made_up(symbols, "cpu")
                    self._add(self._choosing(inputs), inputs)
        bundle = self._packed()
        for variant in self._variants:
            results = self._emit(bundle, variant.arguments)
            error = accuracy.joint_error(results, variant.expected)
            if error > far_off(self._graph, variant.lowered):
                raise Error(
                    f"A program for the package was off by {error:.0e} of its largest result."
                )
        del vars(bundle)["loaded"]
        self._bundle = bundle

    def _is_possible(self, symbols: dict[str, int]) -> bool:
        shapes = {facts_of(it).sizes for it in self._graph.nodes if facts_of(it).shape}
        return all(size > 0 for shape in shapes for size in evaluated(shape, symbols))

    def _made_up(self, symbols: dict[str, int], device: str) -> list[Any]:
        """The example's values, repeated or cut to other sizes."""
        inputs = [evaluated(facts_of(it).sizes, symbols) for it in self._signature.inputs]
        for at, order in self._orders.items():
            source, meta = self._variants[0].arguments[at], Strided.ordered(inputs[at], order)
            tensor = source.new_empty_strided(meta.shape, meta.strides, device=device)
            for axis, size in enumerate(meta.shape) if device == "cpu" else ():
                source = source.index_select(axis, torch.arange(size) % source.shape[axis])
            inputs[at] = tensor.copy_(source) if device == "cpu" else tensor
        return inputs

    def _packed(self) -> Tensor:
        constants, programs = _Constants(), list[str]()
        for variant in self._variants:
            weights = Weights(dict(zip(variant.lowered.weights, self._weights, strict=True)))
            numbers = [*map(constants.add, variant.lowered.program.constants(weights))]
            programs.append(section(f"{variant.formulas} {self._text(variant, numbers)}"))
        return constants.after(text_of(("torchplan-programs", _FORMAT, constants.spans, programs)))

    def _text(self, variant: _Variant, numbers: list[int]) -> str:
        lowered, arguments = variant.lowered, variant.arguments
        shapes = self._shapes(lowered)
        places = itertools.count(len(variant.range.values))
        sizes = [[f"${next(places)}" for _ in shape] for shape in shapes]
        kinds = [(ELEMENTS.index(arguments[at].dtype), self._orders[at]) for at in lowered.inputs]
        kinds += [(0, it.meta[ORDER]) for it in self._signature.results]
        layouts = [(kind, it, [*order]) for it, (kind, order) in zip(sizes, kinds, strict=True)]
        count = len(lowered.inputs)
        head = (lowered.flushes, layouts[:count], layouts[count:])
        return f"{text_of(head)} {lowered.program.text(numbers)}"


def _order_for(tensor: Tensor) -> tuple[int, ...]:
    plain = tensor.dtype is not torch.float32 or 0 in tensor.stride()
    return tuple(range(tensor.dim())) if plain else order_of(tensor.stride())


def _other_sizes(first: dict[str, int]) -> Iterator[dict[str, int]]:
    """Sizes of 1 come first, since most of a program's conditions are about them."""
    if not first:
        return
    yield {name: 1 if size == 2 else size for name, size in first.items()}
    yield from (first | {name: 1} for name in first)
    yield dict.fromkeys(first, 1)
    groups = [[name] for name in first] + [[name for name in first if first[name] > 2]]
    for factor, names, batch in itertools.product(_FACTORS, groups, (2, 1)):
        sizes = {name: batch if size == 2 else size for name, size in first.items()}
        sizes |= {name: max(int(first[name] * factor), 1) for name in names}
        if math.prod(sizes.values()) <= _MOST_GROWTH * math.prod(first.values()):
            yield sizes


class _Constants:
    """Those of all programs, with each set of values once."""

    def __init__(self) -> None:
        self.spans: list[tuple[int, int]] = []
        self._tensors: list[Tensor] = []
        self._known: dict[tuple[int, int], int] = {}
        self._end = 0

    def add(self, tensor: Tensor) -> int:
        bits = tensor.contiguous().view(-1).view(torch.int32)
        key = (len(bits), extension.kernels.checksum(bits.data_ptr(), bits.nbytes))
        if key not in self._known or not torch.equal(self._tensors[self._known[key]], bits):
            self._known[key] = len(self._tensors)
            self._tensors.append(bits)
            self.spans.append((self._end, len(bits)))
            self._end += -(-bits.nbytes // _ALIGNMENT) * _ALIGNMENT // 4
        return self._known[key]

    def after(self, text: str) -> Tensor:
        start = (len(text) // _ALIGNMENT + 1) * _ALIGNMENT
        whole = torch.zeros(start + 4 * self._end, dtype=torch.uint8, device="cpu")
        whole[: len(text)] = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
        for (first, count), bits in zip(self.spans, self._tensors, strict=True):
            whole[start:].view(torch.int32)[first : first + count] = bits
        return whole
