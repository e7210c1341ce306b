"""Lowering: where each value lies while a program is made."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torchplan.graph import layout, ops
from torchplan.graph.builder import Builder
from torchplan.graph.fuse import Group
from torchplan.graph.layout import View
from torchplan.graph.ops import Value
from torchplan.graph.program import Constant, Weights, Work
from torchplan.graph.sizes import Dims, Sizes, now
from torchplan.nouns.candidate import Kernel


class Chosen(NamedTuple):
    """What runs a planned call."""

    kernel: Kernel
    packed: Constant


class Lowering:
    def __init__(self, groups: list[Group], chosen: Mapping[ops.Op, Chosen], sizes: Sizes) -> None:
        self.builder, self.chosen = Builder(sizes), chosen
        self.views: dict[Value, View] = {}
        self.wanted: dict[Value, View] = {}  # where a later copy would put them
        self.averaged = {group.input for group in groups if self.is_mean(group.op)}
        self.row_sums: dict[Value, View] = {}
        self.converted: dict[tuple[Value, int], View] = {}

    @property
    def node(self) -> Node:
        """The call that instructions are being made for."""
        return self.builder.sizes.user

    def is_mean(self, op: Any) -> bool:
        pooling = op in self.chosen and self.chosen[op].kernel.pooling
        return pooling.is_mean if pooling else isinstance(op, ops.Mean)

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

    def fresh(self, shape: Dims, axis: int) -> View:
        return self.builder.temporary(layout.in_pixels(shape, axis))

    def target(self, value: Value, axis: int) -> View:
        """Where a kernel is to write a value."""
        wanted = self.wanted.get(value)
        return wanted if wanted and wanted.pixel_stride(axis) else self.fresh(value.shape, axis)

    def pixels(self, value: Value, axis: int) -> View:
        """A value as a kernel can read it."""
        view = self.view_of(value)
        if view.pixel_stride(axis):
            return view
        if (value, axis) not in self.converted:
            self.converted[value, axis] = self.copy(view, self.fresh(value.shape, axis))
        return self.converted[value, axis]

    def work(self, group: Group) -> Work:
        node = group.members[0].result.node
        name = getattr(node.target, "__name__", str(node.target))
        name = "channel_shuffle" if isinstance(group.op, ops.Shuffle) else name
        return Work(node, name, now(group.input.shape))

    def emit(self, name: str, fields: tuple[Any, ...], group: Group, **links: Any) -> None:
        self.builder.emit(name, fields, self.work(group), **links)


def _contiguous(value: Value, weights: Weights) -> Tensor:
    return weights.value(value.node).resolve_neg().clone(memory_format=torch.contiguous_format)
