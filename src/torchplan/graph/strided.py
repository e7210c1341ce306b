"""Strided: a tensor's sizes, strides and offset, with torch's views. Any of them may be a Size."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchplan.graph.sizes import Dim, Dims, now


def _spread(arguments: tuple[Any, ...]) -> Sequence[Any]:
    """torch takes several numbers, or one list of them."""
    return arguments[0] if isinstance(arguments[0], list | tuple) else arguments


class Axis(NamedTuple):
    size: Dim
    stride: Dim


class Strided:
    """The arguments of its views are torch's, and torch has accepted them."""

    def __init__(self, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim = 0) -> None:
        self.shape, self.strides, self.offset = tuple(shape), tuple(strides), offset

    @classmethod
    def dense(cls, shape: Dims) -> "Strided":
        return cls(shape, [math.prod(shape[:at:-1]) for at in range(len(shape))])

    @classmethod
    def ordered(cls, shape: Dims, order: Sequence[int]) -> "Strided":
        """Dense, with these axes from the outermost to the innermost."""
        strides = cls.dense([shape[at] for at in order]).strides  # type: ignore[arg-type]
        return cls(shape, [strides[order.index(at)] for at in range(len(shape))])

    def axes(self) -> list[Axis]:
        return [*map(Axis, self.shape, self.strides)]

    def _on(self, axes: Sequence[Axis], moved: Dim = 0) -> "Strided":
        return Strided([it.size for it in axes], [it.stride for it in axes], self.offset + moved)

    def span(self) -> Dim:
        return 1 + sum((size - 1) * stride for size, stride in self.axes())

    def is_contiguous(self) -> bool:
        pairs = zip(self.axes(), Strided.dense(self.shape).strides, strict=True)
        return all(size == 1 or stride == dense for (size, stride), dense in pairs)

    def narrow(self, dim: int, start: Dim, length: Dim) -> "Strided":
        axes = self.axes()
        size, stride = axes[dim]
        axes[dim] = Axis(length, stride)
        return self._on(axes, (start + size if start < 0 else start) * stride)

    def select(self, dim: int, index: Dim) -> "Strided":
        axes = self.axes()
        size, stride = axes.pop(dim)
        return self._on(axes, (index + size if index < 0 else index) * stride)

    def unbind(self, dim: int = 0) -> tuple["Strided", ...]:
        return tuple(self.select(dim, at) for at in range(self.shape[dim]))

    def split(self, lengths: Any, dim: int = 0) -> tuple["Strided", ...]:
        if not isinstance(lengths, list | tuple):
            whole = int(-(-self.shape[dim] // lengths)) - 1
            lengths = [lengths] * whole + [self.shape[dim] - whole * lengths]
        starts = itertools.accumulate(lengths, initial=0)
        return tuple(self.narrow(dim, *part) for part in zip(starts, lengths, strict=False))

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Strided", ...]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def expand(self, *sizes: Any) -> "Strided":
        wanted = _spread(sizes)
        axes = [Axis(1, 0)] * (len(wanted) - len(self.shape)) + self.axes()
        pairs = zip(axes, wanted, strict=True)
        return self._on([Axis(to, 0) if _stretches(it.size, to) else it for it, to in pairs])

    def permute(self, *order: Any, dims: Any = None) -> "Strided":
        return self._on([*map(self.axes().__getitem__, dims or _spread(order))])

    def transpose(self, dim0: int, dim1: int) -> "Strided":
        axes = self.axes()
        axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
        return self._on(axes)

    def movedim(self, source: Any, destination: Any) -> "Strided":
        rank = len(self.shape)
        pairs = zip(_spread((destination,)), _spread((source,)), strict=True)
        moved = {to % rank: at % rank for to, at in pairs}
        others = (at for at in range(rank) if at not in moved.values())
        return self.permute([moved[to] if to in moved else next(others) for to in range(rank)])

    def __getitem__(self, index: Any) -> "Strided":
        items = [*index] if isinstance(index, tuple) else [index]
        skipped = len(self.shape) - sum(it is not None and it is not ... for it in items)
        view, axis = self, 0
        for item in items:
            if item is ...:
                axis += skipped
            elif item is None:
                axes = view.axes()
                view, axis = view._on([*axes[:axis], Axis(1, 1), *axes[axis:]]), axis + 1
            elif isinstance(item, slice):
                view, axis = view._sliced(axis, item), axis + 1
            else:
                view = view.select(axis, item)
        return view

    def _sliced(self, dim: int, part: slice) -> "Strided":
        axes, step = self.axes(), part.step or 1
        size, stride = axes[dim]

        def bound(given: Dim, usual: Dim) -> Dim:
            if given is None:
                return usual
            return max(given + size, 0) if given < 0 else min(size, given)

        start, stop = bound(part.start, 0), bound(part.stop, size)
        axes[dim] = Axis((stop - start + (step - 1)) // step, stride * step)
        return self._on(axes, start * stride)

    def viewed(self, shape: Dims) -> "Strided | None":
        """The same elements in the same order, if that takes no copy."""
        runs = [Axis(*it) for it in merged(self.axes())] or [Axis(1, 1)]
        strides, taken = list[Dim](), 1
        for size in reversed(shape):
            if runs[1:] and taken == runs[-1].size:
                runs, taken = runs[:-1], 1
            strides.insert(0, taken * runs[-1].stride)
            taken *= size
        return None if runs[1:] else Strided(shape, strides, self.offset)


def order_of(strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(strides)), key=lambda at: -strides[at]))


def _stretches(size: Dim, to: Dim) -> bool:
    return to != -1 and size != to and size < to


def merged(axes: Sequence[Dims]) -> list[Dims]:
    """An axis is a size and some strides. Two become one if every tensor steps evenly over both."""
    runs: list[Dims] = []
    for size, *strides in (axis for axis in axes if axis[0] != 1):
        if runs and runs[-1][1:] == tuple(size * stride for stride in strides):
            size *= runs.pop()[0]
        runs.append((size, *strides))
    return runs


def like(shape: Dims, strides: Sequence[int], unknown: Any) -> Strided:
    """Strides that follow the sizes, if they are products of those. `unknown(axis)` for others."""
    known: dict[int, Dim] = {0: 0, 1: 1}
    found: list[Dim] = [0] * len(shape)
    for at in sorted(range(len(shape)), key=lambda at: (strides[at], now(shape[at]) > 1)):
        found[at] = known[strides[at]] if strides[at] in known else unknown(at)
        known.setdefault(strides[at], found[at])
        known.setdefault(strides[at] * now(shape[at]), found[at] * shape[at])
    return Strided(shape, found)
