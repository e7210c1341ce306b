"""Turns fused groups into instructions, and decides where each value lies."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from torchplan.candidate import Kernel
from torchplan.graph import layout, ops
from torchplan.graph.builder import SLACK, Builder
from torchplan.graph.facts import facts_of
from torchplan.graph.fuse import Group
from torchplan.graph.layout import View
from torchplan.graph.ops import Value
from torchplan.graph.program import Constant, Program, Weights, Work
from torchplan.graph.sizes import Dim, Dims, Sizes, fixed, now
from torchplan.graph.strided import Strided
from torchplan.native import extension
from torchplan.native.conv import Geometry, NativeConv
from torchplan.native.pointwise import FILLS, IDENTITY
from torchplan.native.pool import NativePool, Pooling

_LONG_SIDE = 4096  # of the images that one table of repeated pixels serves


class Chosen(NamedTuple):
    """What runs a planned call."""

    kernel: Kernel
    packed: Constant


Tensors = list[tuple[Value, Strided]]


def lower(
    groups: list[Group],
    chosen: Mapping[ops.Op, Chosen],
    inputs: Tensors,
    outputs: Tensors,
    sizes: Sizes,
    in_bands: bool,
) -> Program:
    """If the first part of a concatenation is neither an input nor made here, it is in place."""
    lowering = _Lowering(groups, chosen, sizes)
    builder, views, nodes = lowering.builder, lowering.views, dict[Value, Node]()
    arguments = [(it, builder.argument(at, meta)) for at, (it, meta) in enumerate(inputs + outputs)]
    views.update(arguments[: len(inputs)])
    lowering.wanted.update(arguments[len(inputs) :])
    for group in reversed(groups):
        if type(group.op) is ops.Cat:
            lowering.place_parts(group.op)
    for group in groups:
        lowering.node = nodes[group.result] = group.members[0].result.node
        views[group.result] = _EMITTERS[type(group.op)](lowering, group)
    for value, view in arguments[len(inputs) :]:
        lowering.node = nodes.get(value, value.node)
        lowering.copy(lowering.view_of(value), view)
    return builder.finish(torch.get_num_threads(), in_bands)


class _Lowering:
    node: Node  # the call that instructions are being made for

    def __init__(self, groups: list[Group], chosen: Mapping[ops.Op, Chosen], sizes: Sizes) -> None:
        self.builder, self._chosen = Builder(sizes), chosen
        self.core = self.builder.op
        self.views: dict[Value, View] = {}
        self.wanted: dict[Value, View] = {}  # where a later copy would put them
        self._averaged = {group.input for group in groups if self._is_mean(group.op)}
        self._row_sums: dict[Value, View] = {}
        self._converted: dict[tuple[Value, int], View] = {}

    def _is_mean(self, op: Any) -> bool:
        pooling = op in self._chosen and self._chosen[op].kernel.pooling
        return pooling.is_mean if pooling else isinstance(op, ops.Mean)

    def place_parts(self, cat: ops.Cat) -> None:
        """Has each part made in its slice of the result.

        Later concatenations come first. An earlier one of the same parts is a slice of theirs.
        """
        whole = self._spanned(cat) or self._target(cat.result, 1)
        self.wanted[cat.result] = whole
        for part, view in _slices(cat.parts, whole):
            self.wanted.setdefault(part, view)

    def _spanned(self, cat: ops.Cat) -> View | None:
        """The view over the parts, if they are to lie side by side anyway."""
        if not all(part in self.wanted for part in cat.parts):
            return None
        first = self.wanted[cat.parts[0]]
        whole = first._replace(
            meta=Strided(cat.result.shape, first.meta.strides, first.meta.offset)
        )
        in_line = all(view.is_same(self.wanted[it]) for it, view in _slices(cat.parts, whole))
        return whole if in_line else None

    def view_of(self, value: Value) -> View:
        if value not in self.views:
            make = functools.partial(_contiguous, value)
            self.views[value] = self.builder.constant(make, value.shape)
        return self.views[value]

    def copy(self, source: View, target: View) -> View:
        if not source.is_same(target):
            work = Work(self.node, "copy", now(target.meta.shape))
            self.builder.elementwise(ops.COPY, target, work, source)
        return target

    def _fresh(self, shape: Dims, axis: int) -> View:
        return self.builder.temporary(layout.in_pixels(shape, axis))

    def _target(self, value: Value, axis: int) -> View:
        """Where a kernel is to write a value."""
        wanted = self.wanted.get(value)
        return wanted if wanted and wanted.pixel_stride(axis) else self._fresh(value.shape, axis)

    def _pixels(self, value: Value, axis: int) -> View:
        """A value as a kernel can read it."""
        view = self.view_of(value)
        if view.pixel_stride(axis):
            return view
        if (value, axis) not in self._converted:
            self._converted[value, axis] = self.copy(view, self._fresh(value.shape, axis))
        return self._converted[value, axis]

    def _vector(self, make: Constant) -> View:
        return self.builder.constant(lambda weights: F.pad(make(weights).float(), (0, SLACK)))

    def _step(self, group: Group, channels: Dim, bias: Value | None = None) -> Any:
        """The group's pointwise part. The arrays of a gate differ between images."""
        channels = fixed(channels)
        if group.gate:
            scale = self._gate(group.gate)
            zeros = torch.zeros(
                fixed(scale.meta.strides[0] * scale.meta.shape[0]) + channels, device="cpu"
            )
            shift = self._vector(lambda _: -zeros)  # which keep the sign of a zero
        else:
            scale, shift = self._affine(group, channels, None, bias)
        _, kind, low, high = group.activation or IDENTITY
        operands = map(self.builder.operand, (scale, shift))
        return self.core.Pointwise(*operands, kind, low, high, group.adds_last)

    def _affine(self, group: Group, channels: int, *first: Value | None) -> tuple[View, View]:
        both = self._vector(functools.partial(_folded, group.affines, *first, channels))
        return both, both._replace(meta=Strided.dense((2, channels + SLACK))[1])

    def _gate(self, gate: Value) -> View:
        view = self._pixels(gate, 1)
        if not self.builder.in_arena(view):
            view = self._converted[gate, 1] = self.copy(view, self._fresh(gate.shape, 1))
            self.views[gate] = view
        return view

    def _input(self, group: Group, image: View, axis: int) -> Any:
        """An image through a pointwise group. All that it needs has been copied."""
        shape, border, by_image = group.input.shape, None, (0, 0)
        if group.border:
            left, _, top, _ = group.border.amounts
            border = FILLS[group.border.mode], shape[2:], group.result.shape[2:], (top, left)
        if group.gate and shape[0] > 1:
            by_image = math.prod(shape[2:]), self._gate(group.gate).meta.strides[0]
        step = self._step(group, shape[axis])
        return self.core.Input(
            self.builder.operand(image, axis), shape[axis], step, border, by_image
        )

    def pointwise(self, group: Group) -> View:
        axis = self.view_of(group.input).innermost() if group.axis is None else group.axis
        image, residual = self._pixels(group.input, axis), self._residual(group, axis)
        if group.gate:
            self._gate(group.gate)
        output, operand = self._target(group.result, axis), self.builder.operand
        pixels = math.prod(size for at, size in enumerate(group.result.shape) if at != axis)
        operands = (self._input(group, image, axis), pixels, operand(residual, axis))
        self._emit(self.core.Gather(*operands, operand(output, axis)), group)
        return output

    def _residual(self, group: Group, axis: int) -> View | None:
        return self._pixels(group.residual, axis) if group.residual else None

    def _work(self, group: Group) -> Work:
        node = group.members[0].result.node
        name = getattr(node.target, "__name__", str(node.target))
        name = "channel_shuffle" if isinstance(group.op, ops.Shuffle) else name
        return Work(node, name, now(group.input.shape))

    def _emit(self, instruction: Any, group: Group, **links: Any) -> None:
        self.builder.emit(instruction, self._work(group), **links)

    def planned(self, group: Group) -> View:
        op = group.op
        assert isinstance(op, ops.Planned)
        if pooling := self._chosen[op].kernel.pooling:
            return self._pooling(group, pooling)
        conv, axis = self._chosen[op].kernel.fused, group.axis
        assert conv and axis is not None
        image, residual = self._conv_input(group, conv, op.axis), self._residual(group, axis)
        output, sums = self._conv_output(group, conv, axis), self._sums_for(group, conv)
        instruction = self._conv(group, image, residual, output, sums)
        if group.factor:
            stages = [self._conv(group.factor, image, None, output, None), instruction]
            work = map(self._work, (group.factor, group))
            self.builder.emit(self.core.Products(stages, True), *work)
            return output
        images = op.axis == axis == 1 and len(op.input.shape) == 4 and image.pixel_stride(1)
        joins_last = images and not group.before and self.builder.is_whole(image)
        joins_next = images and not sums and self.builder.is_whole(output)
        self._emit(
            instruction,
            group,
            reads=image.buffer if joins_last else None,
            writes=output.buffer if joins_next else None,
            shares=(op.input, conv.kernel) if conv.joins and not residual else None,
        )
        return output

    def _conv(self, group: Group, image: View, residual: Any, output: View, sums: Any) -> Any:
        op, axis, operand = group.op, group.axis, self.builder.operand
        assert isinstance(op, ops.Planned)
        kernel, packed = self._chosen[op]
        conv = kernel.fused
        assert conv and axis is not None
        if group.before:
            source = self._input(group.before, image, op.axis)
        else:
            source = self.core.Input(operand(image, op.axis), conv.in_channels, None, None, (0, 0))
        geometry = self.builder.sizes.encoded(_in_any_call(conv.geometry, op))
        return self.core.Conv(
            extension.core.Conv(conv.kernels, conv.kernel, geometry, *conv.schedule),
            source,
            bool(image.pixel_stride(op.axis)),
            bool(output.pixel_stride(axis)),
            operand(self.builder.constant(packed)),
            self._step(group, conv.out_channels, op.bias),
            operand(residual, axis),
            operand(output, axis),
            operand(sums),
        )

    def _conv_input(self, group: Group, conv: NativeConv, axis: int) -> View:
        """In pixels, or contiguous if it comes so and the kernel takes that."""
        if group.before and group.before.gate:
            self._gate(group.before.gate)
        elif (
            not group.before and conv.reads_nchw and self.view_of(group.input).meta.is_contiguous()
        ):
            return self.view_of(group.input)
        return self._pixels((group.before or group).input, axis)

    def _conv_output(self, group: Group, conv: NativeConv, axis: int) -> View:
        """In pixels, or contiguous if it is wanted so and the kernel was chosen for that."""
        wanted = self.wanted.get(group.result)
        able = not (conv.writes_nhwc or group.residual) and axis == 1
        return (
            wanted
            if able and wanted and wanted.meta.is_contiguous()
            else self._target(group.result, axis)
        )

    def _sums_for(self, group: Group, conv: NativeConv) -> View | None:
        """Where a kernel is to put the sum of each row of its result, for a mean that follows."""
        if group.result in self._averaged and conv.kernel == "depthwise" and group.axis == 1:
            batch, channels, height, _ = group.result.shape
            dense = Strided.dense((batch, height, 1, channels))
            self._row_sums[group.result] = self.builder.temporary(dense.movedim(3, 1))
        return self._row_sums.get(group.result)

    def _pooling(self, group: Group, pooling: NativePool) -> View:
        assert group.op
        if pooling.adapts != pooling.is_mean:  # its windows are right for these sides alone
            fixed(group.input.shape[2:])
        if pooling.is_mean:
            return self.mean(group)
        geometry = _in_any_call(pooling.geometry, group.op)
        return self._pool(group, self._pixels(group.input, 1), geometry, pooling.how)

    def _pool(self, group: Group, image: View, geometry: Geometry, how: Pooling) -> View:
        output = self._target(group.result, 1)
        pool = extension.core.Pool(*self.builder.sizes.encoded((geometry, *how)))
        operands = (self.builder.operand(it, 1) for it in (image, output))
        self._emit(self.core.Pool(pool, *operands), group)
        return output

    def mean(self, group: Group) -> View:
        image = self._row_sums.get(group.input) or self._pixels(group.input, 1)
        (batch, channels, *sides), one = image.meta.shape, (1, 1)
        geometry = Geometry(batch, channels, channels, 1, sides, one, sides, sides, (0, 0), one)
        how = Pooling(False, True, math.prod(group.input.shape[2:]))
        return self._pool(group, image, geometry, how)

    def _heads(self, value: Value, shape: Dims) -> View:
        """Broadcast to a shape, with dense features."""
        view = self.view_of(value)
        if value.shape[-1] < shape[-1] or (view.meta.strides[-1] != 1 and shape[-1] > 1):
            assert not facts_of(value.node).boolean
            dense = Strided.dense((*value.shape[:-1], shape[-1]))
            view = self.copy(view, self.builder.temporary(dense))
        return view._replace(meta=view.meta.expand(shape))

    def _by_tokens(self, value: Value) -> View:
        """Where heads are to be written: side by side, as the next layer reads them."""
        wanted, (batch, heads, positions, depth) = self.wanted.get(value), value.shape
        if wanted and wanted.meta.strides[3] == 1:
            return wanted
        return self.builder.temporary(
            Strided.dense((batch, positions, heads, depth)).transpose(1, 2)
        )

    def attend(self, group: Group) -> View:
        op = group.op
        assert isinstance(op, ops.Attend)
        (batch, heads, queries, depth), (_, key_heads, keys, width) = op.input.shape, op.value.shape
        inputs = [self._heads(it, it.shape) for it in (op.input, op.key, op.value)]
        mask = op.mask and self._heads(op.mask, (batch, heads, queries, keys))
        masks = (mask, None) if op.mask and facts_of(op.mask.node).boolean else (None, mask)
        output, sizes = self._by_tokens(group.result), (queries, keys, depth, width)
        shape = self.core.AttentionShape(batch, heads, key_heads, *sizes, op.scale, op.causal)
        operands = map(self.builder.heads, (*inputs, *masks, output))
        self._emit(self.core.Attention(shape, *operands), group)
        return output

    def rotate(self, group: Group) -> View:
        assert isinstance(group.op, ops.Rotate)
        shape, output = group.result.shape, self._by_tokens(group.result)
        views = [*(self._heads(it, shape) for it in group.op.operands()), output]
        operands = map(self.builder.heads, views)
        self._emit(self.core.Rotate(self.core.RotationShape(*shape), *operands), group)
        return output

    def join(self, group: Group) -> View:
        op, start = group.op, 0
        assert isinstance(op, ops.Join)
        whole = self.wanted.get(op.result) or self.builder.temporary(Strided.dense(op.result.shape))
        for part in op.parts:
            if part in self.views or part.constant:
                meta = whole.meta.narrow(op.axis, start, part.shape[op.axis])
                self.copy(self.view_of(part), whole._replace(meta=meta))
            start += part.shape[op.axis]
        return whole

    def arithmetic(self, group: Group) -> View:
        op, shape = group.op, group.result.shape
        assert isinstance(op, ops.Arithmetic)
        left, right = self.view_of(op.input), self.view_of(op.other)
        full = [it for it in (left, right) if it.meta.shape == shape and shape]
        if full and full[0].pixel_stride(axis := full[0].innermost()):
            output = self._target(group.result, axis)
            if len(full) == 2 and not right.pixel_stride(axis):
                right = self._pixels(op.other, axis)
        else:
            output = self.builder.temporary(Strided.dense(shape))
        work = Work(op.result.node, ("copy", "add", "sub", "mul", "div")[op.kind], now(shape))
        self.builder.elementwise(op.kind, output, work, left, right)
        return output

    def cat(self, group: Group) -> View:
        assert isinstance(group.op, ops.Cat)
        whole = self.wanted[group.result]
        for part, view in _slices(group.op.parts, whole):
            self.copy(self.view_of(part), view)
            if view.is_same(self.wanted[part]):
                self.views[part] = view
        return whole

    def shuffle(self, group: Group) -> View:
        op, (batch, channels, *sides) = group.op, group.result.shape
        assert isinstance(op, ops.Shuffle)
        parts, width = [self._pixels(part, 1) for part in op.parts], channels // op.groups
        if len(parts) < op.groups:
            parts = [parts[0].channels(at * width, width) for at in range(op.groups)]
        *sources, output = views = [*parts, self._target(group.result, 1)]
        *sources, target = (self.builder.operand(view, 1) for view in views)
        self._emit(self.core.Interleave(sources, width, batch * math.prod(sides), target), group)
        return output

    def select(self, group: Group) -> View:
        assert isinstance(group.op, ops.Select)
        view = self.view_of(group.input)
        return view._replace(meta=group.op.apply(view.meta))

    def reshape(self, group: Group) -> View:
        source, shape = self.view_of(group.input), group.result.shape
        if (meta := source.meta.viewed(shape)) is not None:
            return source._replace(meta=meta)
        result = self.wanted.get(group.result)
        if not result or result.meta.viewed(group.input.shape) is None:
            result = self.builder.temporary(Strided.dense(shape))
        self.copy(source, result._replace(meta=result.meta.viewed(group.input.shape)))
        return result

    def pad(self, group: Group) -> View:
        """With zeros."""
        assert isinstance(group.op, ops.Pad)
        (left, right, top, bottom), (*_, height, width) = group.op.amounts, group.result.shape
        output, rows = self._target(group.result, 1), slice(top, height - bottom)
        zero = self.builder.constant(lambda _: torch.zeros(1, device="cpu"))
        for source, down, across in (
            (zero, slice(top), slice(None)),
            (zero, slice(height - bottom, None), slice(None)),
            (zero, rows, slice(left)),
            (zero, rows, slice(width - right, None)),
            (self.view_of(group.input), rows, slice(left, width - right)),
        ):
            if all((part := output.meta[..., down, across]).shape):
                work = Work(group.result.node, "pad", now(group.input.shape))
                self.builder.elementwise(ops.COPY, output._replace(meta=part), work, source)
        return output

    def resize(self, group: Group) -> View:
        op, (batch, channels, *sides) = group.op, group.input.shape
        assert isinstance(op, ops.Resize)
        image, output = self._pixels(group.input, 1), self._target(group.result, 1)
        tables = [self.builder.constant(_coordinates(op, axis)) for axis in (0, 1)]
        operands = [*map(self.builder.operand, tables)]
        operands += (self.builder.operand(view, 1) for view in (image, output))
        self._emit(
            self.core.Resize(batch, channels, sides, group.result.shape[2:], *operands), group
        )
        return output

    def layer_norm(self, group: Group) -> View:
        op, (*outer, channels) = group.op, group.input.shape
        assert isinstance(op, ops.LayerNorm)
        image, output = (
            self._pixels(group.input, len(outer)),
            self._target(group.result, len(outer)),
        )
        vectors = self._affine(group, fixed(channels), op.weight, op.bias)
        operands = [*map(self.builder.operand, vectors)]
        operands += (self.builder.operand(view, len(outer)) for view in (image, output))
        sizes = (math.prod(outer), channels)
        self._emit(self.core.LayerNorm(*sizes, op.epsilon, op.centres, *operands), group)
        return output


_EMITTERS: dict[type, Callable[[_Lowering, Group], View]] = {
    type(None): _Lowering.pointwise,
    ops.Planned: _Lowering.planned,
    ops.Attend: _Lowering.attend,
    ops.Rotate: _Lowering.rotate,
    ops.Join: _Lowering.join,
    ops.Mean: _Lowering.mean,
    ops.Arithmetic: _Lowering.arithmetic,
    ops.Cat: _Lowering.cat,
    ops.Shuffle: _Lowering.shuffle,
    ops.Select: _Lowering.select,
    ops.Reshape: _Lowering.reshape,
    ops.Pad: _Lowering.pad,
    ops.Resize: _Lowering.resize,
    ops.LayerNorm: _Lowering.layer_norm,
}


def _slices(parts: list[Value], whole: View) -> list[tuple[Value, View]]:
    starts = itertools.accumulate((part.shape[1] for part in parts), initial=0)
    return [(it, whole.channels(at, it.shape[1])) for it, at in zip(parts, starts, strict=False)]


def _contiguous(value: Value, weights: Weights) -> Tensor:
    return weights.value(value.node).resolve_neg().clone(memory_format=torch.contiguous_format)


def _in_any_call(geometry: Geometry, op: ops.Op) -> Geometry:
    """With the operation's own sizes. A linear layer's rows are one line of pixels."""
    source, target = op.input.shape, op.result.shape
    if isinstance(op, ops.Planned) and op.weight and len(op.weight.shape) == 2:
        batch, line = 1, (1, math.prod(source[:-1]))
        sides = (line, line)
    else:
        batch, sides = source[0], ((1, *source[2:])[-2:], (1, *target[2:])[-2:])
    general = geometry._replace(batch=batch, input=sides[0], output=sides[1])
    if now(general) == now(geometry):
        return general
    fixed(source)
    return geometry


def _folded(
    affines: list[ops.Affine], weight: Any, bias: Any, channels: int, weights: Weights
) -> Tensor:
    """One scale, slack, and one shift, for a factor and a bias and all that follows them."""

    def flat(vector: Value | None) -> Tensor | None:
        return weights.value(vector.node).double().flatten() if vector else None

    both = torch.zeros(2, channels + SLACK, dtype=torch.float64, device="cpu")
    scale, shift = both[:, :channels]
    scale += flat(weight) if weight else 1
    if bias:
        shift += flat(bias)
    for affine in affines:
        factor, term = affine.fold(*map(flat, affine.vectors))
        both[:, :channels] *= factor
        shift += term
    return both.flatten()


def _coordinates(op: ops.Resize, axis: int) -> Constant:
    """Stock's own, found by resizing the numbers of the rows or of the columns."""
    size = op.input.shape[2 + axis]
    size = _LONG_SIDE if op.repeats and size <= _LONG_SIDE else fixed(size)
    line = torch.arange(size, dtype=torch.float32, device="cpu")
    resized = op.along(line.view(1, 1, *((size, 1) if axis == 0 else (1, size))), axis)
    return lambda _: resized.flatten().clamp(0, size - 1)
