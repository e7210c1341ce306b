"""Views, copies and arithmetic on values as they lie."""

import itertools
import math

import torch

from torchplan.graph import ops
from torchplan.graph.fuse import Group
from torchplan.graph.layout import View
from torchplan.graph.lower.lowering import Lowering
from torchplan.graph.ops import Value
from torchplan.graph.program import Constant, Work
from torchplan.graph.sizes import fixed, now
from torchplan.graph.strided import Strided

_LONG_SIDE = 4096  # of the images that one table of repeated pixels serves


def arithmetic(lowering: Lowering, group: Group) -> View:
    op, shape = group.op, group.result.shape
    assert isinstance(op, ops.Arithmetic)
    left, right = lowering.view_of(op.input), lowering.view_of(op.other)
    full = [it for it in (left, right) if it.meta.shape == shape and shape]
    if full and full[0].pixel_stride(axis := full[0].innermost()):
        output = lowering.target(group.result, axis)
        if len(full) == 2 and not right.pixel_stride(axis):
            right = lowering.pixels(op.other, axis)
    else:
        output = lowering.builder.temporary(Strided.dense(shape))
    work = Work(op.result.node, ("copy", "add", "sub", "mul", "div")[op.kind], now(shape))
    lowering.builder.elementwise(op.kind, output, work, left, right)
    return output


def place_parts(lowering: Lowering, cat: ops.Cat) -> None:
    """Has each part made in its slice of the result.

    Later concatenations come first. An earlier one of the same parts is a slice of theirs.
    """
    whole = _spanned(lowering, cat) or lowering.target(cat.result, 1)
    lowering.wanted[cat.result] = whole
    for part, view in _slices(cat.parts, whole):
        lowering.wanted.setdefault(part, view)


def _spanned(lowering: Lowering, cat: ops.Cat) -> View | None:
    """The view over the parts, if they are to lie side by side anyway."""
    if not all(part in lowering.wanted for part in cat.parts):
        return None
    first = lowering.wanted[cat.parts[0]]
    whole = first._replace(meta=Strided(cat.result.shape, first.meta.strides, first.meta.offset))
    in_line = all(view.is_same(lowering.wanted[it]) for it, view in _slices(cat.parts, whole))
    return whole if in_line else None


def cat(lowering: Lowering, group: Group) -> View:
    assert isinstance(group.op, ops.Cat)
    whole = lowering.wanted[group.result]
    for part, view in _slices(group.op.parts, whole):
        lowering.copy(lowering.view_of(part), view)
        if view.is_same(lowering.wanted[part]):
            lowering.views[part] = view
    return whole


def join(lowering: Lowering, group: Group) -> View:
    op, start = group.op, 0
    assert isinstance(op, ops.Join)
    whole = lowering.wanted.get(op.result) or lowering.builder.temporary(
        Strided.dense(op.result.shape)
    )
    for part in op.parts:
        if part in lowering.views or part.constant:
            meta = whole.meta.narrow(op.axis, start, part.shape[op.axis])
            lowering.copy(lowering.view_of(part), whole._replace(meta=meta))
        start += part.shape[op.axis]
    return whole


def shuffle(lowering: Lowering, group: Group) -> View:
    op, (batch, channels, *sides) = group.op, group.result.shape
    assert isinstance(op, ops.Shuffle)
    parts, width = [lowering.pixels(part, 1) for part in op.parts], channels // op.groups
    if len(parts) < op.groups:
        parts = [parts[0].channels(at * width, width) for at in range(op.groups)]
    *sources, output = views = [*parts, lowering.target(group.result, 1)]
    *sources, target = (lowering.builder.operand(view, 1) for view in views)
    lowering.emit("interleave", (sources, width, batch * math.prod(sides), target), group)
    return output


def select(lowering: Lowering, group: Group) -> View:
    assert isinstance(group.op, ops.Select)
    view = lowering.view_of(group.input)
    return view._replace(meta=group.op.apply(view.meta))


def reshape(lowering: Lowering, group: Group) -> View:
    source, shape = lowering.view_of(group.input), group.result.shape
    if (meta := source.meta.viewed(shape)) is not None:
        return source._replace(meta=meta)
    result = lowering.wanted.get(group.result)
    if not result or result.meta.viewed(group.input.shape) is None:
        result = lowering.builder.temporary(Strided.dense(shape))
    lowering.copy(source, result._replace(meta=result.meta.viewed(group.input.shape)))
    return result


def pad(lowering: Lowering, group: Group) -> View:
    """With zeros."""
    assert isinstance(group.op, ops.Pad)
    (left, right, top, bottom), (*_, height, width) = group.op.amounts, group.result.shape
    output, rows = lowering.target(group.result, 1), slice(top, height - bottom)
    zero = lowering.builder.constant(lambda _: torch.zeros(1, device="cpu"))
    for source, down, across in (
        (zero, slice(top), slice(None)),
        (zero, slice(height - bottom, None), slice(None)),
        (zero, rows, slice(left)),
        (zero, rows, slice(width - right, None)),
        (lowering.view_of(group.input), rows, slice(left, width - right)),
    ):
        if all((part := output.meta[..., down, across]).shape):
            work = Work(group.result.node, "pad", now(group.input.shape))
            lowering.builder.elementwise(ops.COPY, output._replace(meta=part), work, source)
    return output


def resize(lowering: Lowering, group: Group) -> View:
    op, (batch, channels, *sides) = group.op, group.input.shape
    assert isinstance(op, ops.Resize)
    image, output = lowering.pixels(group.input, 1), lowering.target(group.result, 1)
    tables = [lowering.builder.constant(_coordinates(op, axis)) for axis in (0, 1)]
    operands = [*map(lowering.builder.operand, tables)]
    operands += (lowering.builder.operand(view, 1) for view in (image, output))
    lowering.emit("resize", (batch, channels, *sides, group.result.shape[2:], *operands), group)
    return output


def _slices(parts: list[Value], whole: View) -> list[tuple[Value, View]]:
    starts = itertools.accumulate((part.shape[1] for part in parts), initial=0)
    return [(it, whole.channels(at, it.shape[1])) for it, at in zip(parts, starts, strict=False)]


def _coordinates(op: ops.Resize, axis: int) -> Constant:
    """Stock's own, found by resizing the numbers of the rows or of the columns."""
    size = op.input.shape[2 + axis]
    size = _LONG_SIDE if op.repeats and size <= _LONG_SIDE else fixed(size)
    line = torch.arange(size, dtype=torch.float32, device="cpu")
    resized = op.along(line.view(1, 1, *((size, 1) if axis == 0 else (1, size))), axis)
    return lambda _: resized.flatten().clamp(0, size - 1)
