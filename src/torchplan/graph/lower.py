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
from torchplan.graph.fuse import Group
from torchplan.graph.layout import View
from torchplan.graph.ops import Value
from torchplan.graph.program import Constant, Program, Weights, Work
from torchplan.native import extension
from torchplan.native.conv import Geometry, NativeConv
from torchplan.native.pointwise import FILLS, IDENTITY
from torchplan.problem import Shape

core: Any = extension.core and extension.core.op


class Chosen(NamedTuple):
    """What runs a planned call."""

    kernel: Kernel
    packed: Constant


Tensors = list[tuple[Value, Shape]]  # with their strides


def lower(
    groups: list[Group],
    chosen: Mapping[ops.Op, Chosen],
    inputs: Tensors,
    outputs: Tensors,
    in_bands: bool,
) -> Program:
    lowering = _Lowering(groups, chosen)
    builder, views, nodes = lowering.builder, lowering.views, dict[Value, Node]()
    arguments = [
        (value, builder.argument(at, value.shape, strides))
        for at, (value, strides) in enumerate(inputs + outputs)
    ]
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

    def __init__(self, groups: list[Group], chosen: Mapping[ops.Op, Chosen]) -> None:
        self.builder, self._chosen = Builder(), chosen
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
        whole = first._replace(meta=layout.widened(first.meta, cat.result.shape))
        in_line = all(view.is_same(self.wanted[it]) for it, view in _slices(cat.parts, whole))
        return whole if in_line else None

    def view_of(self, value: Value) -> View:
        if value not in self.views:
            make = functools.partial(_contiguous, value)
            self.views[value] = self.builder.constant(make, value.shape)
        return self.views[value]

    def copy(self, source: View, target: View) -> View:
        if not source.is_same(target):
            work = Work(self.node, "copy", tuple(target.meta.shape))
            self.builder.elementwise(ops.COPY, target, work, source)
        return target

    def _fresh(self, shape: Shape, axis: int) -> View:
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

    def _step(self, group: Group, channels: int, bias: Value | None = None) -> Any:
        """The group's pointwise part. The arrays of a gate differ between images."""
        if group.gate:
            scale = self._gate(group.gate)
            zeros = torch.zeros(scale.meta.stride(0) * len(scale.meta) + channels, device="cpu")
            shift = self._vector(lambda _: -zeros)  # which keep the sign of a zero
        else:
            both = self._vector(functools.partial(_folded, group.affines, bias, channels))
            scale, shift = both, both._replace(meta=layout.contiguous((2, channels + SLACK))[1])
        _, kind, low, high = group.activation or IDENTITY
        operands = map(self.builder.operand, (scale, shift))
        return core.Pointwise(*operands, kind, low, high, group.adds_last)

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
            by_image = math.prod(shape[2:]), self._gate(group.gate).meta.stride(0)
        step = self._step(group, shape[axis])
        return core.Input(self.builder.operand(image, axis), shape[axis], step, border, by_image)

    def pointwise(self, group: Group) -> View:
        axis = self.view_of(group.input).innermost() if group.axis is None else group.axis
        image, residual = self._pixels(group.input, axis), self._residual(group, axis)
        if group.gate:
            self._gate(group.gate)
        output, operand = self._target(group.result, axis), self.builder.operand
        pixels = math.prod(group.result.shape) // group.result.shape[axis]
        operands = (self._input(group, image, axis), pixels, operand(residual, axis))
        self._emit(core.Gather(*operands, operand(output, axis)), group)
        return output

    def _residual(self, group: Group, axis: int) -> View | None:
        return self._pixels(group.residual, axis) if group.residual else None

    def _emit(self, instruction: Any, group: Group, *between: int | None) -> None:
        node = self.node
        name = getattr(node.target, "__name__", str(node.target))
        name = "channel_shuffle" if isinstance(group.op, ops.Shuffle) else name
        work = Work(node, name, group.input.shape)
        self.builder.emit(instruction, work, *between)

    def planned(self, group: Group) -> View:
        op, operand = group.op, self.builder.operand
        assert isinstance(op, ops.Planned)
        kernel, packed = self._chosen[op]
        if kernel.pooling:
            return self.mean(group) if self._is_mean(op) else self._pool(group, kernel.pooling.core)
        conv, axis = kernel.fused, group.axis
        assert conv and axis is not None
        image, residual = self._conv_input(group, conv, op.axis), self._residual(group, axis)
        output, sums = self._conv_output(group, conv, axis), self._sums_for(group, conv)
        reads_nhwc, writes_nhwc = bool(image.pixel_stride(op.axis)), bool(output.pixel_stride(axis))
        if group.before:
            source = self._input(group.before, image, op.axis)
        else:
            source = core.Input(operand(image, op.axis), conv.in_channels, None, None, (0, 0))
        instruction = core.Conv(
            conv.core,
            source,
            reads_nhwc,
            writes_nhwc,
            operand(self.builder.constant(packed)),
            self._step(group, conv.out_channels, op.bias),
            operand(residual, axis),
            operand(output, axis),
            operand(sums),
        )
        images = op.axis == axis == 1 and len(op.input.shape) == 4
        joins_last = images and reads_nhwc and not group.before and self.builder.is_whole(image)
        joins_next = images and reads_nhwc and not sums and self.builder.is_whole(output)
        ends = (image.buffer if joins_last else None, output.buffer if joins_next else None)
        self._emit(instruction, group, *ends)
        return output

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
            dense = layout.contiguous((batch, height, 1, channels))
            self._row_sums[group.result] = self.builder.temporary(dense.movedim(3, 1))
        return self._row_sums.get(group.result)

    def _pool(self, group: Group, pool: Any, image: View | None = None) -> View:
        image, output = image or self._pixels(group.input, 1), self._target(group.result, 1)
        self._emit(core.Pool(pool, *(self.builder.operand(it, 1) for it in (image, output))), group)
        return output

    def mean(self, group: Group) -> View:
        image = self._row_sums.get(group.input) or self._pixels(group.input, 1)
        (batch, channels, *sides), one = image.meta.shape, (1, 1)
        window = (sides, one, sides, sides, (0, 0), one)
        geometry, pixels = Geometry(batch, channels, channels, 1, *window), group.input.shape[2:]
        return self._pool(
            group, extension.core.Pool(geometry, False, True, math.prod(pixels)), image
        )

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
            output = self.builder.temporary(layout.contiguous(shape))
        work = Work(op.result.node, ("copy", "add", "sub", "mul", "div")[op.kind], shape)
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
        self._emit(core.Interleave(sources, width, batch * math.prod(sides), target), group)
        return output

    def select(self, group: Group) -> View:
        assert isinstance(group.op, ops.Select)
        view = self.view_of(group.input)
        return view._replace(meta=group.op.apply(view.meta))

    def reshape(self, group: Group) -> View:
        source, shape = self.view_of(group.input), group.result.shape
        if (meta := layout.viewed(source.meta, shape)) is not None:
            return source._replace(meta=meta)
        result = self.wanted.get(group.result)
        if not result or layout.viewed(result.meta, group.input.shape) is None:
            result = self.builder.temporary(layout.contiguous(shape))
        self.copy(source, result._replace(meta=result.meta.view(group.input.shape)))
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
            if (part := output.meta[..., down, across]).numel():
                work = Work(group.result.node, "pad", group.input.shape)
                self.builder.elementwise(ops.COPY, output._replace(meta=part), work, source)
        return output

    def resize(self, group: Group) -> View:
        op, (batch, channels, *sides) = group.op, group.input.shape
        assert isinstance(op, ops.Resize)
        image, output = self._pixels(group.input, 1), self._target(group.result, 1)
        tables = [self.builder.constant(_coordinates(op, axis)) for axis in (0, 1)]
        operands = [*map(self.builder.operand, tables)]
        operands += (self.builder.operand(view, 1) for view in (image, output))
        self._emit(core.Resize(batch, channels, sides, group.result.shape[2:], *operands), group)
        return output

    def layer_norm(self, group: Group) -> View:
        op, (*outer, channels) = group.op, group.input.shape
        assert isinstance(op, ops.LayerNorm)
        image, output = self._pixels(group.input, len(outer)), self._target(op.result, len(outer))
        vectors = [_or_else(op.weight, 1, channels), _or_else(op.bias, 0, channels)]
        operands = [self.builder.operand(self._vector(make)) for make in vectors]
        operands += (self.builder.operand(view, len(outer)) for view in (image, output))
        self._emit(core.LayerNorm(math.prod(outer), channels, op.epsilon, *operands), group)
        return output


_EMITTERS: dict[type, Callable[[_Lowering, Group], View]] = {
    type(None): _Lowering.pointwise,
    ops.Planned: _Lowering.planned,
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


def _or_else(vector: Value | None, fill: float, channels: int) -> Constant:
    if vector is None:
        return lambda _: torch.full((channels,), fill, device="cpu")
    return lambda weights: weights.value(vector.node)


def _folded(
    affines: list[ops.Affine], bias: Value | None, channels: int, weights: Weights
) -> Tensor:
    """One scale, slack, and one shift, for a bias and all that follows it."""

    def flat(vector: Value | None) -> Tensor | None:
        return weights.value(vector.node).double().flatten() if vector else None

    both = torch.zeros(2, channels + SLACK, dtype=torch.float64, device="cpu")
    scale, shift = both[:, :channels]
    scale.fill_(1)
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
    line = torch.arange(size, dtype=torch.float32, device="cpu")
    resized = op.along(line.view(1, 1, *((size, 1) if axis == 0 else (1, size))), axis)
    return lambda _: resized.flatten().clamp(0, size - 1)
