"""Cuts a graph into segments that the executor can run, with torch calls between them.

No call moves past one that it could affect, and a segment is a pure function of its inputs.
"""

import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from torchplan.graph import composites, ops, readers
from torchplan.graph.facts import Facts, facts_of
from torchplan.graph.ops import Op, Value

# Keys of a node's meta.
MUTATES = "mutates"  # it writes to memory that others can see
WHY = "why"  # it is a torch call, for this reason
BETWEEN_SEGMENTS = "between"  # for each of a segment's results, whether only segments read it
ORDER = "order"  # the result is dense with its axes in this order, and not as stock's

# Calls that depend on nothing but their arguments, and change nothing.
PURE = readers.spellings("""
    __and__ __getitem__ abs add and_ arange bool cat clamp clone contiguous cos cumsum div embedding
    eq expand expand_as float floordiv full full_like gather ge getitem gt index_select int
    interpolate invert le log long lt masked_fill matmul min minimum mod mul ne neg new_full
    new_ones new_zeros not_ ones ones_like or_ permute repeat reshape rsub sin sub tensor to
    transpose tril triu truediv type_as unsqueeze view where zeros zeros_like
""") | {composites.widened, composites.rounded}
READING = readers.spellings("conv1d conv2d linear layer_norm scaled_dot_product_attention t")
_SYMBOL = re.compile(r"\b[a-z]+\d+\b")


class Partition(NamedTuple):
    """The outer graph calls each segment through a placeholder. Those come before its own."""

    outer: Graph
    segments: list[Graph]


def writes_in_place(node: Node) -> bool:
    """Whether it may have changed the tensor that it was given, and returns."""
    facts, inputs = facts_of(node), node.all_input_nodes[:1]
    return facts.written and any(facts_of(it).tensor == facts.tensor for it in inputs)


def hoist(graph: Graph) -> None:
    """Moves torch calls to the start, where they cut no segment in two, if they need no layer."""
    known, found = recognise(graph)
    movable, readable, wanted = set[Node](), set[Node](), set[Node]()
    given = {facts_of(it).storage for it in graph.find_nodes(op="placeholder")} - {0}
    for node in graph.nodes:
        pure = node.target in PURE or facts_of(node).number is not None
        inputs = node.all_input_nodes
        settled = all(it in readable and not facts_of(it).written for it in inputs)
        if node.op == "placeholder" or (pure and settled and "out" not in node.kwargs):
            movable.add(node)
            readable.add(node)
        elif _may_write_to(given, node, node in found):  # and inputs may share memory unseen
            readable = {it for it in readable if facts_of(it).storage not in given}
    for node in reversed(graph.nodes):
        stays = isinstance(known[node], Value) and node not in found and not known[node].constant
        if node in movable and (stays or not wanted.isdisjoint(node.users)):
            wanted.add(node)
    first = next(it for it in graph.nodes if it.op != "placeholder" and it not in wanted)
    for node in [it for it in graph.nodes if it in wanted and it.op != "placeholder"]:
        first.prepend(node)


def _may_write_to(storages: set[int], node: Node, recognised: bool) -> bool:
    """An unknown call may do so unseen, as batch norm does in training, or setting `data`."""
    inputs = [it for it in map(facts_of, node.all_input_nodes) if it.storage in storages]
    harmless = recognised or node.target in PURE or node.target in READING
    return any(it.written or not harmless for it in inputs)


def functionalize(graph: Graph) -> None:
    """Marks the calls in place that cannot be taken for pure ones.

    One can if its target is the graph's own, and nothing reads that memory later but through its
    result. So later readers of the same tensor are first made to read the result.
    """
    position = {node: at for at, node in enumerate(graph.nodes)}
    sharing: defaultdict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        earlier = sharing[facts_of(node).storage]
        if writes_in_place(node):
            target = node.all_input_nodes[0]
            for user in [it for it in target.users if position[it] > position[node]]:
                user.replace_input_with(target, node)
            later = (position[user] > position[node] for it in earlier for user in it.users)
            outside = earlier[0].op == "placeholder"
            node.meta[MUTATES] = outside or any(later) or not facts_of(node).whole
        earlier.append(node)


def recognise(
    graph: Graph, without_identities: bool = False, trains: bool = False
) -> tuple[dict[Node, Any], dict[Node, Op]]:
    """A Value or a number for each node, and the operations, at the sizes that were captured."""
    known: dict[Node, Any] = {}
    found: dict[Node, Op] = {}
    for node in graph.nodes:
        facts = facts_of(node)
        if facts.shape is None:
            known[node] = facts.number
            continue
        known[node] = Value(node, facts.shape, readers.is_constant(node, known))
        if not known[node].constant and (op := readers.read(node, known, trains)):
            if without_identities and isinstance(op, ops.Reshape) and op.input.shape == facts.shape:
                known[node] = op.input
            else:
                found[node], op.result = op, known[node]
    return known, found


def partition(graph: Graph, objection: Callable[[Node], str]) -> Partition:
    """`objection` gives a reason to keep a node off the executor, or nothing."""
    known, found = recognise(graph)

    def is_view(node: Node) -> bool:
        op = found.get(node)
        aliases = op is not None and facts_of(op.input.node).storage == facts_of(node).storage
        return aliases and isinstance(op, ops.Reshape | ops.Select)

    def is_free(node: Node) -> bool:
        """Whether it may be done both inside a segment and after it."""
        constant = isinstance(known[node], Value) and known[node].constant
        return constant or is_view(node) or facts_of(node).number is not None

    def own_reason(node: Node) -> str:
        if not (is_free(node) or node in found):
            form = " with these arguments" * readers.has_reader(node)
            return f"the executor has no such call{form}"
        if node.meta.get(MUTATES) and not is_free(node):
            return "it writes to a tensor that is used elsewhere"
        return objection(node)

    def why_not(node: Node) -> str:
        whole = _tuple_in(node)
        return (own_reason(whole) if whole else "") or own_reason(node)

    for node in [*graph.nodes]:  # so that no tuple is a segment's input
        if (whole := _tuple_in(node)) and whole.op != "placeholder":
            whole.append(node)
    outer, segments, copies = Graph(), list[Graph](), dict[Node, Node]()

    def keep(nodes: Iterable[Node]) -> None:
        for node in nodes:
            copies[node] = outer.node_copy(node, copies.__getitem__)
            if node.op.startswith("call") and not is_free(node):
                copies[node].meta[WHY] = why_not(node) or "it is not next to a layer of ours"

    keep(node for node in graph.nodes if node.op == "placeholder")
    symbols = {facts_of(it).sizes: it for it in copies if is_symbol(it)}
    first, leaving = next(iter(outer.nodes)), list[list[Node]]()
    calls = (node for node in graph.nodes if node.op != "placeholder")
    for native, group in itertools.groupby(calls, lambda it: not why_not(it)):
        run = list(group)
        inside, results, after = _split(run, is_free) if native else ([], [], [])
        if not any(_is_worth_a_segment(found.get(node)) for node in inside):
            keep(run)
            continue
        segment, inputs = _extract(inside, results, symbols)
        with outer.inserting_before(first):
            function = outer.placeholder(f"segment{len(segments)}")
        call = outer.call_method("__call__", (function, *map(copies.__getitem__, inputs)))
        for at, node in enumerate(results):
            copies[node] = outer.call_function(operator.getitem, (call, at))
        segments.append(segment)
        leaving.append([copies[node] for node in results])
        keep(after)
    for segment, nodes in zip(segments, leaving, strict=True):
        between = [all("facts" not in user.meta for user in node.users) for node in nodes]
        segment.output_node().meta[BETWEEN_SEGMENTS] = between
    return Partition(outer, segments)


def _tuple_in(node: Node) -> Node | None:
    """The tuple of tensors, of which the node takes one."""
    whole: Any = node.target is operator.getitem and node.args[0]
    takes = isinstance(whole, Node) and type(node.args[1]) is int
    return whole if takes and facts_of(whole).shape == () else None


def is_symbol(node: Node) -> bool:
    """Whether it is an input of which other nodes' sizes are functions."""
    sizes = facts_of(node).sizes
    return node.op == "placeholder" and isinstance(sizes, str) and sizes.isidentifier()


def _is_worth_a_segment(op: Op | None) -> bool:
    """By themselves, the others gain too little for what it costs to lower them at each size."""
    return isinstance(op, ops.Planned) or (isinstance(op, ops.Affine) and op.name == "batch_norm")


def _split(
    run: list[Node], is_free: Callable[[Node], bool]
) -> tuple[list[Node], list[Node], list[Node]]:
    """The nodes of a segment, its results, and the nodes that follow it.

    A result is a tensor of its own. So a view that leaves is taken again, of its base.
    """
    members, inside, results, after = set(run), set[Node](), list[Node](), set[Node]()
    for node in reversed(run):
        if any(user not in members or user in after for user in node.users):
            after.add(node) if is_free(node) else results.insert(0, node)
        if node in results[:1] or not inside.isdisjoint(node.users):
            inside.add(node)
    return [it for it in run if it in inside], results, [it for it in run if it in after]


def _extract(
    nodes: list[Node], results: list[Node], symbols: dict[str, Node]
) -> tuple[Graph, list[Node]]:
    """A graph of these nodes, and what its placeholders stand for: the weights come last."""
    graph, members = Graph(), set(nodes)
    read = dict.fromkeys(it for node in nodes for it in node.all_input_nodes if it not in members)
    names = _SYMBOL.findall(str([facts_of(it).sizes for it in (*read, *nodes)]))
    read = dict.fromkeys(symbols[name] for name in names if name in symbols) | read
    inputs = sorted(read, key=lambda it: it.op == "placeholder" and readers.is_constant(it, {}))
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta["facts"] = facts_of(node)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results)).meta["facts"] = Facts()
    return graph, inputs
