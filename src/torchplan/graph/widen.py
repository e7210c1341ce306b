"""Has a 16-bit graph compute in float32, which is all that the executor knows.

Each result is rounded where stock rounds it, so the values are those of 16 bits all the way. They
take their own type again only for a call that is left as it is, and for the caller.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torchplan.graph import composites
from torchplan.graph.facts import Facts, facts_of
from torchplan.graph.matching import is_call, is_idle, shape_of
from torchplan.graph.partition import PURE, READING

# torch computes these in float32 too, and rounds once.
_ROUNDING = """
    add addmm div gelu layer_norm linear mul scaled_dot_product_attention sigmoid silu sub truediv
"""
_EXACT = """
    cat chunk clone contiguous expand flatten getitem neg permute relu reshape split squeeze t
    transpose unbind unflatten unsqueeze view
"""
_CASTS = "bfloat16 float half to type_as"
_KNOWN = f"{_ROUNDING} {_EXACT} {_CASTS} dropout"


def widen(graph: Graph) -> None:
    weights = [it for it in map(facts_of, graph.find_nodes(op="placeholder")) if it.weight]
    if any(it.narrow for it in weights):
        twins = _Twins(graph)
        replaced = [node for node in [*graph.nodes] if twins.add(node)]
        for node in reversed(replaced):
            twins.retire(node)


class _Twins:
    """A twin has a narrow node's values in float32. Twins share memory as their nodes do."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._twins = graph, dict[Node, Node]()
        self._first: dict[Node, Node] = {}  # twins that a write may have outdated since
        self._given = {facts_of(it).storage for it in graph.find_nodes(op="placeholder")}

    def add(self, node: Node) -> bool:
        """Whether the node has a twin now, which does not need it."""
        facts, inputs = (
            facts_of(node),
            [it for it in node.all_input_nodes if shape_of(it) is not None],
        )
        written = any(facts_of(it).written for it in (node, *inputs))
        if written or not (node.target in PURE | READING or is_call(node, _KNOWN)):
            self._forget({facts_of(it).storage for it in inputs})
            return False
        if not inputs:
            return False
        with self._graph.inserting_before(node):
            if is_call(node, _CASTS) and node.args[0] is inputs[0]:
                self._cast(node, inputs[0])
            elif facts.narrow and is_call(node, "dropout") and is_idle(node):
                self._twins[node] = self._twin(inputs[0])
            elif _takes_floats(node, inputs) and all(
                shape_of(it) or it in self._twins for it in inputs
            ):
                self._repeat(node)
        if node in self._twins:
            self._first[node] = self._twins[node]
        return node in self._twins

    def _forget(self, storages: set[int]) -> None:
        """A call may write unseen to what it is given, and inputs may share memory unseen."""
        storages |= self._given if storages & self._given else set()
        for node in [it for it in self._twins if facts_of(it).storage in storages]:
            del self._twins[node]

    def _cast(self, node: Node, source: Node) -> None:
        made, given = facts_of(node), facts_of(source)
        if node.kwargs.keys() - {"dtype", "device", "non_blocking"}:
            return
        if made.narrow and given.ordinary:
            self._twins[node] = self._call(node, composites.rounded, source, made.narrow)
        elif made.narrow and made.storage == given.storage:
            self._twins[node] = self._twin(source)
        elif made.ordinary and source in self._twins:
            node.op, node.target = "call_method", "clone"
            node.args, node.kwargs = (self._twins[source],), {}

    def _repeat(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self._twin)
        if is_call(node, "add sub"):  # which round a number first
            args = tuple(
                it if isinstance(it, Node) else _nearest(it, facts_of(node).narrow) for it in args
            )
        twin = self._graph.create_node(node.op, node.target, args, kwargs)
        twin.meta["facts"] = facts = _wide(node, twin)
        if is_call(node, _ROUNDING):
            twin.meta["facts"] = facts._replace(storage=id(twin))
            twin = self._call(node, composites.rounded, twin, facts_of(node).narrow)
        self._twins[node] = twin

    def _twin(self, node: Node) -> Node:
        if facts_of(node).narrow and node not in self._twins:
            self._twins[node] = self._call(node, composites.widened, node)
        return self._twins.get(node, node)

    def _call(self, node: Node, function: Any, *arguments: Any) -> Node:
        twin = self._graph.call_function(function, arguments)
        twin.meta["facts"] = _wide(node, twin)
        return twin

    def retire(self, node: Node) -> None:
        """A view stays one. Any other node is made from its twin, as late as can be."""
        facts = facts_of(node)
        if not node.users:
            self._graph.erase_node(node)
        elif all(facts_of(it).storage != facts.storage for it in node.all_input_nodes):
            node.op, node.target = "call_method", "to"
            node.args, node.kwargs = (self._first[node], facts.narrow), {}
            min(node.users).prepend(node)


def _wide(node: Node, twin: Node) -> Facts:
    facts = facts_of(node)
    return facts._replace(
        ordinary=True, narrow=None, weight=False, tensor=id(twin), storage=-facts.storage
    )


def _nearest(number: Any, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def _takes_floats(node: Node, inputs: list[Node]) -> bool:
    """Whether the same call on twins gives the same values."""
    narrow, masks = facts_of(node).narrow, is_call(node, "scaled_dot_product_attention")
    alike = all(it.narrow is narrow or (masks and it.boolean) for it in map(facts_of, inputs))
    plain = not any(isinstance(it, torch.dtype) for it in (*node.args, *node.kwargs.values()))
    if is_call(node, "add sub div truediv"):  # in these, other forms round on the way
        symbols = len(inputs) < len(node.all_input_nodes)
        inverts = is_call(node, "div truediv") and node.args[:1] != (*inputs[:1],)
        plain &= len(node.args) == 2 and not (node.kwargs or symbols or inverts)
    return bool(narrow) and alike and plain and is_call(node, _ROUNDING + _EXACT)
