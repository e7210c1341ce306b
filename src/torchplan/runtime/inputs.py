"""Describes a segment's inputs in sizes that hold for any call, and states the conditions."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from torchplan.graph import strided
from torchplan.graph.facts import facts_of
from torchplan.graph.partition import is_symbol
from torchplan.graph.sizes import Dims, Sizes, fixed, now


def describe(argument: Any) -> Any:
    """An entry of `given`, as Sizes has it."""
    if isinstance(argument, Tensor):
        return type(argument), argument.shape, argument.stride()
    return argument


class Inputs:
    """Where a size cannot be followed, it becomes `exact`: for this call's sizes alone."""

    def __init__(self, placeholders: list[Node], arguments: Any, exact: bool) -> None:
        self.sizes, self.exact = Sizes(), exact or not any(map(is_symbol, placeholders))
        self._positions = {node: at for at, node in enumerate(placeholders)}
        symbols = {facts_of(it).sizes: at for it, at in self._positions.items() if is_symbol(it)}
        for name, at in {} if self.exact else symbols.items():
            self.sizes.symbol(name, f"given[{at}]", arguments[at])

    def sizes_of(self, node: Node, value: Any) -> Any:
        """The shape of a tensor, or a number, with a Size for whatever varies."""
        facts = facts_of(node)
        actual = tuple(value.shape) if isinstance(value, Tensor) else value
        if facts.shape is not None and not isinstance(value, Tensor):
            return ()
        if self.exact or (facts.weight and facts.sizes == actual):
            return actual
        try:
            sizes = self.sizes.of(facts.sizes)
        except NameError:
            sizes = None
        if now(sizes) != actual:
            self.exact = True
            return actual
        if (at := self._positions.get(node)) is not None:
            self.sizes.require(f"given[{at}]{'[1]' * isinstance(value, Tensor)} == {sizes}")
        return sizes

    def layout(self, node: Node, shape: Dims, strides: Any) -> strided.Strided:
        if self.exact:
            return strided.Strided(shape, strides)
        at = self._positions[node]

        def unknown(axis: int) -> Any:
            return self.sizes.symbol(f"t{at}_{axis}", f"given[{at}][2][{axis}]", strides[axis])

        meta = strided.like(shape, strides, unknown)
        for axis, (size, stride) in enumerate(meta.axes()):
            if size != 1:
                self.sizes.require(f"given[{at}][2][{axis}] == {stride}")
        return meta

    def result(self, shape: Dims, strides: Any) -> strided.Strided:
        """Stock's strides for other sizes, if it made the result dense."""

        def unknown(axis: int) -> Any:
            self.exact |= now(shape[axis]) > 1
            return strides[axis]

        fixed([it for it in shape if now(it) == 1])  # such an axis leaves no trace in the strides
        return strided.like(shape, strides, unknown)
