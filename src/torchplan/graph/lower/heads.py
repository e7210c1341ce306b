"""Attention, and the rotation of its heads."""

from torchplan.graph import ops
from torchplan.graph.facts import facts_of
from torchplan.graph.fuse import Group
from torchplan.graph.layout import View
from torchplan.graph.lower.lowering import Lowering
from torchplan.graph.ops import Value
from torchplan.graph.sizes import Dims
from torchplan.graph.strided import Strided


def attend(lowering: Lowering, group: Group) -> View:
    op = group.op
    assert isinstance(op, ops.Attend)
    (batch, heads, queries, depth), (_, key_heads, keys, width) = op.input.shape, op.value.shape
    inputs = [_heads(lowering, it, it.shape) for it in (op.input, op.key, op.value)]
    mask = op.mask and _heads(lowering, op.mask, (batch, heads, queries, keys))
    masks = (mask, None) if op.mask and facts_of(op.mask.node).boolean else (None, mask)
    output, sizes = _by_tokens(lowering, group.result), (queries, keys, depth, width)
    shape = (batch, heads, key_heads, *sizes, op.scale, op.causal)
    operands = map(lowering.builder.heads, (*inputs, *masks, output))
    lowering.emit("attention", (shape, *operands), group)
    return output


def rotate(lowering: Lowering, group: Group) -> View:
    assert isinstance(group.op, ops.Rotate)
    shape, output = group.result.shape, _by_tokens(lowering, group.result)
    views = [*(_heads(lowering, it, shape) for it in group.op.operands()), output]
    operands = map(lowering.builder.heads, views)
    lowering.emit("rotate", (shape, *operands), group)
    return output


def _heads(lowering: Lowering, value: Value, shape: Dims) -> View:
    """Broadcast to a shape, with dense features."""
    view = lowering.view_of(value)
    if value.shape[-1] < shape[-1] or (view.meta.strides[-1] != 1 and shape[-1] > 1):
        assert not facts_of(value.node).boolean
        dense = Strided.dense((*value.shape[:-1], shape[-1]))
        view = lowering.copy(view, lowering.builder.temporary(dense))
    return view._replace(meta=view.meta.expand(shape))


def _by_tokens(lowering: Lowering, value: Value) -> View:
    """Where heads are to be written: side by side, as the next layer reads them."""
    wanted, (batch, heads, positions, depth) = lowering.wanted.get(value), value.shape
    if wanted and wanted.meta.strides[3] == 1:
        return wanted
    return lowering.builder.temporary(
        Strided.dense((batch, positions, heads, depth)).transpose(1, 2)
    )
