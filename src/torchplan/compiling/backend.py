"""Goes between Dynamo and torch.compile's backend, and makes each segment one operator.

A module that runs as a graph eagerly gets the same passes here, and then the same programs. Its
weights are no inputs of the compiled graph, and one native guard takes the place of Dynamo's on its
modules. Otherwise they would cost a millisecond in each call.
"""

import logging
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from torchplan.capture.graphs import prepare
from torchplan.capture.guards import CaptureError, Guards
from torchplan.capture.plain import plain_graph
from torchplan.capture.tree import Tree
from torchplan.compiling import emitting
from torchplan.compiling.call_sites import site_of
from torchplan.compiling.segments import Signature
from torchplan.compiling.stamps import Compiled, Part
from torchplan.graph.facts import facts_of
from torchplan.graph.partition import partition
from torchplan.native import private_compiler
from torchplan.runtime.executable import Layers

_PLANNED = (
    "planned"  # a key of a node's meta: its function, and the first arguments of planned_call
)
_log = logging.getLogger("torchplan")


def begin(handle: Tensor) -> None:
    """These two stand around the calls of a module that runs as a graph."""


def end(handle: Tensor) -> None:
    pass


class _Root(NamedTuple):
    """One such module, with no other around it."""

    handle: Node
    tree: Tree
    layers: Layers
    nodes: list[Node]


def around(backend: Callable[..., Any], output: Any) -> Callable[..., Any]:
    """`output` is Dynamo's state for the graph."""

    def compile_graph(module: GraphModule, inputs: list[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.find_nodes(op="get_attr"):  # as weights are under freezing
            if isinstance(value := operator.attrgetter(str(node.target))(module), Tensor):
                values[node] = value
        kept: list[Compiled] = []
        if roots := _roots(module.graph, values):
            try:
                kept = _rewrite(module.graph, values, roots, output)
            except CaptureError:
                _log.debug("A compiled graph stays layer by layer.", exc_info=True)
        for node in [it for it in module.graph.nodes if it.target in (begin, end)]:
            module.graph.erase_node(node)
        module.recompile()
        run = backend(module, [values[it] for it in module.graph.find_nodes(op="placeholder")])
        return (lambda *arguments, _kept=kept: run(*arguments)) if kept else run

    return compile_graph


def _roots(graph: Graph, values: dict[Node, Any]) -> list[_Root]:
    """A graph break may have cut off a module's end."""
    roots, root = list[_Root](), None
    for node in graph.nodes:
        if root:
            root.nodes.append(node)
            root = None if node.target is end and node.args[0] is root.handle else root
        elif node.target is begin and node.args[0] in values:
            tree = Tree(site_of(values[node.args[0]]).layer.module())
            if not tree.obstacle():
                roots.append(
                    root := _Root(node.args[0], tree, Layers(tree.modules, tree.dispatchers), [])
                )
    return roots


def _rewrite(graph: Graph, values: dict[Node, Any], roots: list[_Root], output: Any) -> list[Any]:
    guards = {it.handle: _guards_on(it, output) for it in roots}
    owned = {key for root in roots for key in root.tree.weights()}
    plain = plain_graph(graph, [node for node, it in values.items() if id(it) in owned], {}, values)
    copies = {it.name: it for it in plain.nodes}
    for number, root in enumerate(roots):
        _attribute(root, number, copies, values)
    for node in [it for it in plain.nodes if it.target in (begin, end)]:
        node.args = ()
    prepare(plain)

    def objection(node: Node) -> str:
        number, _, name = facts_of(node).layer.partition(":")
        if not number:
            return "it is outside the model"
        return roots[int(number)].layers.objection_in(name, node)

    outer, segments = partition(plain, objection)
    if not segments:
        return []
    compiled = {it.handle: Compiled() for it in roots}
    given = {it.name: it for it in values}
    # What a torch call is given, it may write to. The compiler must then see the program read it.
    placeholders = outer.find_nodes(op="placeholder")[len(segments) :]
    shared = {it.name for it in placeholders if any("facts" in user.meta for user in it.users)}
    weights = {name: id(values[it]) for name, it in given.items() if name not in shared}
    emitters = [_emitter(it, weights, roots, compiled) for it in segments]
    for handle, tree in {it.handle: it.tree for it in roots}.items():
        own = compiled[handle]
        own.reads = guards[handle].take_over(planned=tree)
        own.description = own.describe(tree)
        private_compiler.guard_on(output, handle, "fits", f"g{own.number}")
    _replace(graph, outer, emitters, given)
    handles = {node for node, it in values.items() if "site" in getattr(it, "__dict__", ())}
    for node, value in values.items():
        if not node.users and (id(value) in owned or node in handles):
            graph.erase_node(node)
    return [*compiled.values()]


def _attribute(root: _Root, number: int, copies: dict[str, Node], values: dict[Node, Any]) -> None:
    """Gives each call its layer, after the root's number. A planned one is torch's again."""
    names = {id(module): name for name, module in root.tree.modules.items()}
    for node in root.nodes:
        if (copy := copies.get(node.name)) is None or node.op == "output" or node in values:
            continue
        stack = (int(key.partition("@")[0]) for key in node.meta.get("nn_module_stack", ()))
        name: Any = ["", *(names[key] for key in stack if key in names)][-1]
        if node.target is emitting.planned_call:
            handle, *rest = list[Any](node.args[:4])
            if (name := names.get(id(site_of(values[handle]).layer.module()))) is None:
                continue
            copy.target, copy.args = emitting.FUNCTIONS[rest[1]][0], copy.args[4:]
            copy.meta[_PLANNED] = copy.target, node.args[:4]
        elif node.target in (begin, end) and node.args[0] is not root.handle:
            copy.graph.erase_node(copy)
            continue
        copy.meta["facts"] = facts_of(copy)._replace(layer=f"{number}:{name}")


def _guards_on(root: _Root, output: Any) -> Guards:
    names = {id(module): name for name, module in root.tree.modules.items()}
    guards = Guards(output.guards, output.local_scope, output.global_scope, names)
    guards.refuse_other_ways(root.tree, private_compiler.source_of(root.handle))
    return guards


def _emitter(
    segment: Graph,
    weights: dict[str, int],
    roots: list[_Root],
    compiled: dict[Node, Compiled],
) -> Callable[[Graph, Any], Node]:
    """Gives what puts the segment's call, with these arguments, into a graph.

    `weights` has the ids of the inputs that it may take from the model instead.
    """
    calls = [it for it in segment.nodes if it.op.startswith("call")]
    root = roots[int(facts_of(calls[0]).layer.partition(":")[0])]
    for node in segment.nodes:
        node.meta["facts"] = facts_of(node)._replace(layer=facts_of(node).layer.partition(":")[2])
    signature, places = Signature(segment), {key: at for at, key in enumerate(root.tree.weights())}
    sources = [places.get(weights.get(it.name, 0)) for it in signature.weights]
    number = compiled[root.handle].add(Part(segment, signature, sources))
    passed = [True] * len(signature.inputs) + [it is None for it in sources]

    def program(*arguments: Any) -> Any:
        return signature.emit(number, *arguments)

    def emit(graph: Graph, arguments: Any) -> Node:
        kept = (it for it, wanted in zip(arguments, passed, strict=True) if wanted)
        return graph.call_function(program, (root.handle, *kept))

    return emit


def _replace(graph: Graph, outer: Graph, emitters: list[Any], given: dict[str, Node]) -> None:
    """Keeps the graph's placeholders, which Dynamo has notes on."""
    old = [it for it in graph.nodes if it.name not in given]
    functions = dict(zip(outer.find_nodes(op="placeholder"), emitters, strict=False))
    made = {it: given[it.name] for it in outer.find_nodes(op="placeholder") if it not in functions}
    with graph.inserting_before(old[-1]):
        for node in (it for it in outer.nodes if it.op != "placeholder"):
            if node.target == "__call__" and node.args[0] in functions:
                made[node] = functions[node.args[0]](graph, map_arg(node.args[1:], made.get))
                continue
            args, kwargs = map_arg((node.args, node.kwargs), made.get)
            target, (function, first) = node.target, node.meta.get(_PLANNED, (None, ()))
            if target is function:
                target, args = emitting.planned_call, (*first, *args)
            if node.op == "output":
                old.pop().args = args
            else:
                made[node] = graph.create_node(node.op, target, args, kwargs)
    for node in reversed(old):
        graph.erase_node(node)
