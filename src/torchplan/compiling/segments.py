"""Puts a segment into a graph of torch's as the operator `program`."""

import math
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchplan.compiling import schemas
from torchplan.graph import readers
from torchplan.graph.facts import facts_of
from torchplan.graph.partition import BETWEEN_SEGMENTS, ORDER, is_symbol
from torchplan.graph.strided import Strided

_CHANNELS_LAST = (0, 2, 3, 1)
# Python's own would fix a symbol.
_FUNCTIONS = {"float": torch.sym_float, "max": torch.sym_max, "min": torch.sym_min}
_FUNCTIONS |= {"math": SimpleNamespace(**vars(math) | {"trunc": torch.sym_int})}  # type: ignore[dict-item]


def evaluated(sizes: Any, symbols: dict[str, Any]) -> Any:
    """Facts.sizes, for these values of the symbols. They may be symbols of another tracer."""
    if isinstance(sizes, tuple):
        return tuple(evaluated(it, symbols) for it in sizes)
    return eval(sizes, dict(_FUNCTIONS), symbols) if isinstance(sizes, str) else sizes


class Signature:
    """What goes into a segment and what comes out.

    A compiler needs the results' strides beforehand, so making this settles them.
    """

    def __init__(self, segment: Graph) -> None:
        placeholders, output = segment.find_nodes(op="placeholder"), segment.output_node()
        self.weights: list[Node] = [it for it in placeholders if readers.is_constant(it, {})]
        self.inputs: list[Node] = placeholders[: len(placeholders) - len(self.weights)]
        self.symbols = {
            facts_of(it).sizes: at for at, it in enumerate(self.inputs) if is_symbol(it)
        }
        self.results: list[Node] = output.all_input_nodes
        for node, between in zip(self.results, output.meta[BETWEEN_SEGMENTS], strict=True):
            order = facts_of(node).order
            node.meta[ORDER] = _CHANNELS_LAST if between and order == (0, 1, 2, 3) else order

    def symbols_in(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return {name: arguments[at] for name, at in self.symbols.items()}

    def arguments(self, tensors: Iterable[Tensor], numbers: Sequence[int]) -> list[Any]:
        """The segment's inputs, from the operator's."""
        symbols, given = dict(zip(self.symbols, numbers, strict=True)), iter(tensors)
        sizes = ((facts_of(it).shape, facts_of(it).sizes) for it in self.inputs)
        return [evaluated(it, symbols) if shape is None else next(given) for shape, it in sizes]

    def emit(self, number: int, bundle: Tensor, *arguments: Any) -> list[Tensor]:
        """Any tensors beyond the segment's inputs are passed on too."""
        symbols, results = self.symbols_in(arguments), list[Any]()
        for node in self.results:
            meta = Strided.ordered(evaluated(facts_of(node).sizes, symbols), node.meta[ORDER])
            results += (len(meta.shape), *meta.shape, *meta.strides)
        tensors = [it for it in arguments if isinstance(it, Tensor)]
        return schemas.program(tensors, [number, *symbols.values()], results, bundle)
