"""Turns fused groups into instructions."""

from collections.abc import Callable, Mapping

import torch
from torch.fx import Node

from torchplan.graph import ops
from torchplan.graph.fuse import Group
from torchplan.graph.layout import View
from torchplan.graph.lower import heads, layers, moves
from torchplan.graph.lower.lowering import Chosen, Lowering
from torchplan.graph.ops import Value
from torchplan.graph.program import Program
from torchplan.graph.sizes import Sizes
from torchplan.graph.strided import Strided

Tensors = list[tuple[Value, Strided]]

_EMITTERS: dict[type, Callable[[Lowering, Group], View]] = {
    type(None): layers.pointwise,
    ops.Planned: layers.planned,
    ops.Attend: heads.attend,
    ops.Rotate: heads.rotate,
    ops.Join: moves.join,
    ops.Mean: layers.mean,
    ops.Arithmetic: moves.arithmetic,
    ops.Cat: moves.cat,
    ops.Shuffle: moves.shuffle,
    ops.Select: moves.select,
    ops.Reshape: moves.reshape,
    ops.Pad: moves.pad,
    ops.Resize: moves.resize,
    ops.LayerNorm: layers.layer_norm,
    ops.Function: layers.function,
    ops.Lookup: layers.look_up,
}


def lower(
    groups: list[Group],
    chosen: Mapping[ops.Op, Chosen],
    inputs: Tensors,
    outputs: Tensors,
    sizes: Sizes,
    in_bands: bool,
) -> Program:
    """If the first part of a concatenation is neither an input nor made here, it is in place."""
    lowering = Lowering(groups, chosen, sizes)
    builder, views, nodes = lowering.builder, lowering.views, dict[Value, Node]()
    arguments = [(it, builder.argument(at, meta)) for at, (it, meta) in enumerate(inputs + outputs)]
    views.update(arguments[: len(inputs)])
    lowering.wanted.update(arguments[len(inputs) :])
    for group in reversed(groups):
        if type(group.op) is ops.Cat:
            moves.place_parts(lowering, group.op)
    for group in groups:
        sizes.user = nodes[group.result] = group.members[0].result.node
        views[group.result] = _EMITTERS[type(group.op)](lowering, group)
    for value, view in arguments[len(inputs) :]:
        sizes.user = nodes.get(value, value.node)
        lowering.copy(lowering.view_of(value), view)
    return builder.finish(torch.get_num_threads(), in_bands)
