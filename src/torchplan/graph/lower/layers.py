"""Kernels with a pointwise part or a window: convolutions, linear layers, norms and pooling."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchplan.graph import ops
from torchplan.graph.builder import SLACK
from torchplan.graph.fuse import Group
from torchplan.graph.layout import View
from torchplan.graph.lower.lowering import Lowering
from torchplan.graph.ops import Value
from torchplan.graph.program import Constant, Weights
from torchplan.graph.sizes import Dim, Dims, fixed, now
from torchplan.graph.strided import Strided
from torchplan.native import extension
from torchplan.native.conv import Geometry, NativeConv
from torchplan.native.pointwise import FILLS, IDENTITY
from torchplan.native.pool import NativePool, Pooling
from torchplan.nouns.candidate import TWIN


def pointwise(lowering: Lowering, group: Group) -> View:
    axis = lowering.view_of(group.input).innermost() if group.axis is None else group.axis
    image, residual = lowering.pixels(group.input, axis), _residual(lowering, group, axis)
    if group.gate:
        _gate(lowering, group.gate)
    output, operand = lowering.target(group.result, axis), lowering.builder.operand
    pixels = math.prod(size for at, size in enumerate(group.result.shape) if at != axis)
    operands = (_input(lowering, group, image, axis), pixels, operand(residual, axis))
    lowering.emit("gather", (*operands, operand(output, axis)), group)
    return output


def planned(lowering: Lowering, group: Group) -> View:
    op = group.op
    assert isinstance(op, ops.Planned)
    if pooling := lowering.chosen[op].kernel.pooling:
        return _pooling(lowering, group, pooling)
    conv, axis = lowering.chosen[op].kernel.fused, group.axis
    assert conv and axis is not None
    image, residual = _conv_input(lowering, group, conv, op.axis), _residual(lowering, group, axis)
    output, sums = _conv_output(lowering, group, conv, axis), _sums_for(lowering, group, conv)
    instruction = _conv(lowering, group, image, residual, output, sums)
    if group.factor:
        stages = [_conv(lowering, group.factor, image, None, output, None), instruction]
        work = map(lowering.work, (group.factor, group))
        lowering.builder.emit("products", (stages, True), *work)
        return output
    images = op.axis == axis == 1 and len(op.input.shape) == 4 and image.pixel_stride(1)
    joins_last = images and not group.before and lowering.builder.is_whole(image)
    joins_next = images and not sums and lowering.builder.is_whole(output)
    lowering.emit(
        "conv",
        instruction,
        group,
        reads=image.buffer if joins_last else None,
        writes=output.buffer if joins_next else None,
        shares=(op.input, conv.kernel) if conv.joins and not residual else None,
    )
    return output


def mean(lowering: Lowering, group: Group) -> View:
    image = lowering.row_sums.get(group.input) or lowering.pixels(group.input, 1)
    (batch, channels), sides, one = image.meta.shape[:2], image.meta.shape[2:], (1, 1)
    geometry = Geometry(batch, channels, channels, 1, sides, one, sides, sides, (0, 0), one)
    how = Pooling(False, True, math.prod(group.input.shape[2:]))
    return _pool(lowering, group, image, geometry, how)


def layer_norm(lowering: Lowering, group: Group) -> View:
    op, (*outer, channels) = group.op, group.input.shape
    assert isinstance(op, ops.LayerNorm)
    image, output = (
        lowering.pixels(group.input, len(outer)),
        lowering.target(group.result, len(outer)),
    )
    vectors = _affine(lowering, group, fixed(channels), op.weight, op.bias)
    operands = [*map(lowering.builder.operand, vectors)]
    operands += (lowering.builder.operand(view, len(outer)) for view in (image, output))
    sizes = (math.prod(outer), channels)
    lowering.emit("layer_norm", (*sizes, op.epsilon, op.centres, *operands), group)
    return output


def function(lowering: Lowering, group: Group) -> View:
    op, shape = group.op, group.input.shape
    assert isinstance(op, ops.Function)
    along, *numbers = op.arguments
    axis = lowering.view_of(op.input).innermost() if along is None else along
    views = (lowering.pixels(op.input, axis), lowering.target(op.result, axis))
    sizes = (math.prod((*shape[:axis], *shape[axis + 1 :])), shape[axis], along is None)
    operands = [lowering.builder.operand(view, axis) for view in views]
    lowering.emit("function", (op.kernel, *sizes, *map(float, numbers), *operands), group)
    return views[1]


def look_up(lowering: Lowering, group: Group) -> View:
    op, axis, operand = group.op, group.axis, lowering.builder.operand
    assert isinstance(op, ops.Lookup) and axis is not None
    entries, channels = fixed(op.table.shape)
    table = lowering.builder.constant(functools.partial(_table, op.table))
    residual, output = _residual(lowering, group, axis), lowering.target(group.result, axis)
    sizes = (math.prod(op.input.shape), channels, entries)
    operands = [operand(lowering.view_of(op.input)), operand(table)]
    operands += (operand(it, axis) for it in (residual, output))
    lowering.emit("lookup", (*sizes, _step(lowering, group, channels), *operands), group)
    return output


def _table(value: Value, weights: Weights) -> Tensor:
    """A weight that can be read where it lies needs no watch."""
    if value.node.op == "placeholder" and (own := weights.unwatched(value.node)).is_contiguous():
        return own.detach()
    return weights.value(value.node).contiguous()


def _vector(lowering: Lowering, make: Constant) -> View:
    return lowering.builder.constant(lambda weights: F.pad(make(weights).float(), (0, SLACK)))


def _step(lowering: Lowering, group: Group, channels: Dim, bias: Value | None = None) -> Any:
    """The group's pointwise part. The scales of a gate differ between images."""
    channels = fixed(channels)
    if group.gate:
        scale = _gate(lowering, group.gate)
        zeros = torch.zeros(channels, device="cpu")
        shift = _vector(lowering, lambda _: -zeros)  # which keep the sign of a zero
    else:
        scale, shift = _affine(lowering, group, channels, None, bias)
    _, kind, low, high = group.activation or IDENTITY
    operands = map(lowering.builder.operand, (scale, shift))
    return (*operands, kind, low, high, group.adds_last)


def _affine(
    lowering: Lowering, group: Group, channels: int, weight: Value | None, bias: Value | None
) -> tuple[View, View]:
    both = _vector(lowering, functools.partial(_folded, group.affines, weight, bias, channels))
    return both, both._replace(meta=Strided.dense((2, channels + SLACK))[1])


def _gate(lowering: Lowering, gate: Value) -> View:
    view = lowering.pixels(gate, 1)
    if not lowering.builder.in_arena(view):
        view = lowering.converted[gate, 1] = lowering.copy(view, lowering.fresh(gate.shape, 1))
        lowering.views[gate] = view
    return view


def _input(lowering: Lowering, group: Group, image: View, axis: int) -> Any:
    """An image through a pointwise group. All that it needs has been copied."""
    shape, border, by_image = group.input.shape, [], (0, 0)
    if group.border:
        left, _, top, _ = group.border.amounts
        border.append((FILLS[group.border.mode], shape[2:], group.result.shape[2:], top, left))
    if group.gate and shape[0] != 1:
        by_image = math.prod(shape[2:]), _gate(lowering, group.gate).meta.strides[0]
    step = _step(lowering, group, shape[axis])
    return lowering.builder.operand(image, axis), shape[axis], [step], border, by_image


def _residual(lowering: Lowering, group: Group, axis: int) -> View | None:
    return lowering.pixels(group.residual, axis) if group.residual else None


def _conv(
    lowering: Lowering, group: Group, image: View, residual: Any, output: View, sums: Any
) -> Any:
    op, axis, operand = group.op, group.axis, lowering.builder.operand
    assert isinstance(op, ops.Planned)
    kernel, packed = lowering.chosen[op]
    conv = kernel.fused
    assert conv and axis is not None
    if group.before:
        source = _input(lowering, group.before, image, op.axis)
    else:
        source = operand(image, op.axis), conv.in_channels, [], [], (0, 0)
    return (
        TWIN * (conv.kernels is not extension.kernels) + conv.kernel,
        _in_any_call(conv.geometry, op),
        conv.schedule,
        source,
        bool(image.pixel_stride(op.axis)),
        bool(output.pixel_stride(axis)),
        operand(lowering.builder.constant(packed)),
        _step(lowering, group, conv.out_channels, op.bias),
        operand(residual, axis),
        operand(output, axis),
        operand(sums),
    )


def _conv_input(lowering: Lowering, group: Group, conv: NativeConv, axis: int) -> View:
    """In pixels, or contiguous if it comes so and the kernel takes that."""
    if group.before and group.before.gate:
        _gate(lowering, group.before.gate)
    elif (
        not group.before and conv.reads_nchw and lowering.view_of(group.input).meta.is_contiguous()
    ):
        return lowering.view_of(group.input)
    return lowering.pixels((group.before or group).input, axis)


def _conv_output(lowering: Lowering, group: Group, conv: NativeConv, axis: int) -> View:
    """In pixels, or contiguous if it is wanted so and the kernel was chosen for that."""
    wanted = lowering.wanted.get(group.result)
    able = not (conv.writes_nhwc or group.residual) and axis == 1
    return (
        wanted
        if able and wanted and wanted.meta.is_contiguous()
        else lowering.target(group.result, axis)
    )


def _sums_for(lowering: Lowering, group: Group, conv: NativeConv) -> View | None:
    """Where a kernel is to put the sum of each row of its result, for a mean that follows."""
    if group.result in lowering.averaged and conv.kernel == "depthwise" and group.axis == 1:
        batch, channels, height, _ = group.result.shape
        dense = Strided.dense((batch, height, 1, channels))
        lowering.row_sums[group.result] = lowering.builder.temporary(dense.movedim(3, 1))
    return lowering.row_sums.get(group.result)


def _pooling(lowering: Lowering, group: Group, pooling: NativePool) -> View:
    assert group.op
    if pooling.adapts != pooling.is_mean:  # its windows are right for these sides alone
        fixed(group.input.shape[2:])
    if pooling.is_mean:
        return mean(lowering, group)
    geometry = _in_any_call(pooling.geometry, group.op)
    return _pool(lowering, group, lowering.pixels(group.input, 1), geometry, pooling.how)


def _pool(lowering: Lowering, group: Group, image: View, geometry: Geometry, how: Pooling) -> View:
    output = lowering.target(group.result, 1)
    operands = (lowering.builder.operand(it, 1) for it in (image, output))
    lowering.emit("pool", (geometry, how, *operands), group)
    return output


def _in_any_call(geometry: Geometry, op: ops.Op) -> Geometry:
    """With the operation's own sizes. A linear layer's rows are one line of pixels."""
    source, target = op.input.shape, op.result.shape
    sides: tuple[Dims, Dims]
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
    if not bias and all(it.name == "scale" for it in affines):
        shift.fill_(-0.0)  # which keeps the sign of a zero
    return both.flatten()
