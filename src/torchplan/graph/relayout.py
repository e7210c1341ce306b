"""In training, tensors keep their channels innermost from one fused layer to the next.

Calls that the executor knows give the same values in any layout, so torch runs them on those. A
tensor that reaches any other call or the output, itself or as a view, gets stock's layout where it
is made. All its uses then read that one tensor.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from torchplan.graph import ops
from torchplan.graph.facts import Facts, facts_of
from torchplan.graph.matching import is_call
from torchplan.graph.ops import Op
from torchplan.native.layout import layouts_differ

ORIGINS = "origins"  # a key of a node's meta: the layers whose plans say whether it may be held


def in_order(tensor: Any, order: tuple[int, ...]) -> Any:
    """Dense, with these axes from the outermost to the innermost. Its gradient lies as it did."""
    raise NotImplementedError("runtime.relayout.in_order takes its place")


def order_with_innermost(axis: int, shape: Any) -> tuple[int, ...]:
    """Contiguous, where that is the same."""
    axis = axis if layouts_differ(shape) else len(shape) - 1
    return (*(at for at in range(len(shape)) if at != axis), axis)


def call_before(node: Node, function: Any, *args: Any) -> Node:
    """No later pass takes the new call for an operation."""
    with node.graph.inserting_before(node):
        call = node.graph.call_function(function, args)
    call.meta["facts"] = Facts(facts_of(node).layer, shape=())
    return call


class Layouts:
    """`found` has the calls that change nothing, and `fusing` those of them that may be fused."""

    def __init__(self, graph: Graph, found: Mapping[Node, Op], fusing: Collection[Node]) -> None:
        self._graph, self._found = graph, found
        self._neutral = {it for it, op in found.items() if it in fusing or _takes_any_layout(op)}
        self._escaping = set[Node]()
        for node in reversed(graph.nodes):
            if any(self._is_exposed_by(user) for user in node.users):
                self._escaping.add(node)
        self._made: dict[Node, tuple[tuple[int, ...], Node, bool]] = {}

    def _is_view(self, node: Node) -> bool:
        return isinstance(self._found.get(node), ops.Select | ops.Reshape)

    def _is_exposed_by(self, user: Node) -> bool:
        if user not in self._neutral:
            asks = user.target is getattr and user.args[1] == "shape"
            return not (asks or is_call(user, "size numel"))
        return self._is_view(user) and user in self._escaping

    def escapes(self, node: Node) -> bool:
        return node in self._escaping

    def made(self, node: Node, axis: int, call: Node, convolves: bool) -> None:
        """By a fused layer."""
        self._made[node] = order_with_innermost(axis, facts_of(node).shape), call, convolves

    def restore(self) -> None:
        origins: dict[Node, set[str]] = {}  # of all that may lie otherwise than in stock
        for node in [*self._graph.nodes]:
            given = [origins[it] for it in node.all_input_nodes if it in origins]
            if node in self._made:
                order, call, convolves = self._made[node]
                if order == facts_of(node).order:
                    continue
                given = [{facts_of(call).layer}] if convolves else [set(), *given]
            elif given and node in self._neutral:
                self._adapt(node, origins)
            if given and facts_of(node).shape is not None:
                origins[node] = set().union(*given)
            if node in origins and node in self._escaping:
                self._convert(node, origins.pop(node))

    def _adapt(self, node: Node, origins: Collection[Node]) -> None:
        if node.target in ("view", "view_as") and type(node.args[-1]) is not torch.dtype:
            node.target = str(node.target).replace("view", "reshape")
        elif isinstance(op := self._found[node], ops.Cat | ops.Arithmetic):
            for each in {it.node for it in op.operands() if it.shape[2:] == op.result.shape[2:]}:
                shape = facts_of(each).shape or ()
                if each not in origins and len(shape) == 4 and layouts_differ(shape):
                    node.replace_input_with(each, call_before(node, in_order, each, (0, 2, 3, 1)))

    def _convert(self, node: Node, origins: set[str]) -> None:
        users = [*node.users]
        call = call_before(node.next, in_order, node, facts_of(node).order)
        call.meta["facts"] = facts_of(node)
        call.meta[ORIGINS] = origins if all(it.op == "output" for it in users) else set()
        for user in users:
            user.replace_input_with(node, call)


def _takes_any_layout(op: Op) -> bool:
    weighted = isinstance(op, ops.Planned) and op.weight is not None
    return not (weighted or isinstance(op, ops.BatchNorm | ops.Dropout | ops.LayerNorm))
