"""Readies a graph for training: each fused group becomes one call, which autograd sees as one node.

All other calls stay torch's, with torch's gradients. What a group takes in is read by nothing else,
so no hook and no `torch.autograd.grad` can miss it.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchplan.graph import ops
from torchplan.graph.facts import facts_of
from torchplan.graph.fuse import Group, fuse_for_training
from torchplan.graph.matching import is_call
from torchplan.graph.ops import Op, Value
from torchplan.graph.partition import MUTATES, recognise, writes_in_place
from torchplan.graph.relayout import Layouts, call_before
from torchplan.native import fused
from torchplan.native.dropout import keep_mask
from torchplan.native.fused import Parts
from torchplan.native.pointwise import BFLOAT, GELU, GELU_TANH, IDENTITY, SILU

# Keys of a node's meta.
TRAINED = "trained"  # it has a gradient or a batch's statistics, or depends on a node that has
FUSED_LAYER = "fused layer"  # its Description


class Description(NamedTuple):
    """The call takes csrc/training.h's FusedTensors, dropout's mask and the running moments."""

    parts: Parts
    axis: int
    convolution: tuple[Any, ...] = ()  # the function, what follows the bias, and keywords
    stock_is_contiguous: bool = False  # of the input of a convolution
    momentum: float = 0.0
    norm: str | None = None  # the layer whose batch norm is in the prologue
    norm_trains: bool = False


def fused_layer(*_: Any) -> Any:
    raise NotImplementedError("runtime.fused.FusedLayer takes its place")


def for_training(original: Graph, may_fuse: Callable[[Node], bool]) -> Graph:
    graph = Graph()
    graph.output(graph.graph_copy(original, {})).meta.update(original.output_node().meta)
    _drop_identities(graph)
    known, found = recognise(graph, trains=True)
    _mark_trained(graph, found)
    written, updated = _make_pure(graph, found), _running_moments(graph, found)
    pure = {
        node: op
        for node, op in found.items()
        if written.isdisjoint(_storages(node, *node.all_input_nodes))
        and (_trains(op) or updated.isdisjoint(_storages(*node.all_input_nodes)))
    }
    exposed = _exposed(graph, found)
    fusing = {
        node: op for node, op in pure.items() if _is_fusable(node, op, exposed) and may_fuse(node)
    }
    layouts = Layouts(graph, pure, fusing)
    results = [known[it] for it in fusing if not it.users.keys() <= fusing.keys()]
    means = {op.input: node for node, op in pure.items() if _is_mean(node, op) and may_fuse(node)}
    _Emitter(layouts, means).emit(fuse_for_training([*fusing.values()], results))
    layouts.restore()
    for node in graph.nodes:
        node.meta.setdefault(TRAINED, True)
    return graph


def _storages(*nodes: Node) -> set[int]:
    return {facts_of(it).storage for it in nodes} - {0}


def _trains(op: Op | None) -> bool:
    return isinstance(op, ops.BatchNorm) and op.training


def _drop_identities(graph: Graph) -> None:
    for node, op in recognise(graph, trains=True)[1].items():
        same = (
            is_call(node, "to float type_as")
            and facts_of(node).tensor == facts_of(op.input.node).tensor
        )
        if isinstance(op, ops.Reshape) and (same or is_call(node, "dropout")):
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
            graph.erase_node(node)


def _mark_trained(graph: Graph, found: dict[Node, Op]) -> None:
    """The rest, such as a frozen backbone, can run as programs."""
    norms = {node for node, op in found.items() if _trains(op)}
    for node in graph.nodes:
        inputs = (it for it in node.all_input_nodes if facts_of(it).shape is not None)
        own = facts_of(node).tracked or node in norms or not norms.isdisjoint(node.users)
        is_size = facts_of(node).number is not None
        node.meta[TRAINED] = not is_size and (own or any(it.meta[TRAINED] for it in inputs))


def _make_pure(graph: Graph, found: dict[Node, Op]) -> set[int]:
    """A group reads its input later than stock does. Gives the storages still written to."""
    written = set[int]()
    for node in filter(writes_in_place, graph.nodes):
        op, name = found.get(node), getattr(node.target, "__name__", str(node.target))
        simple = isinstance(op, ops.Activate | ops.Affine | ops.Arithmetic | ops.Dropout)
        if node.meta[MUTATES] or not simple or not facts_of(node).records:
            written.add(facts_of(node).storage)
        elif isinstance(op, ops.Dropout):
            node.args, node.kwargs = (node.args[0], op.rate), {}
        elif name.endswith("_") or getattr(operator, name, None) is node.target:
            name = name.strip("_").removeprefix("i")
            space = next(it for it in (operator, torch.nn.functional, torch) if hasattr(it, name))
            node.op, node.target = "call_function", getattr(space, name)
            if space is operator:
                node.args, node.kwargs = (*node.args, *node.kwargs.values()), {}
        else:  # the one flag of an activation
            node.args = tuple(False if it is True else it for it in node.args)
            node.kwargs = {key: it for key, it in node.kwargs.items() if key != "inplace"}
    given = _storages(*(it for it in graph.find_nodes(op="placeholder") if not facts_of(it).weight))
    return written | (given if written & given else set())  # which may share memory unseen


def _running_moments(graph: Graph, found: dict[Node, Op]) -> set[int]:
    """The storages that norms may update, which leaves no mark on them."""
    norms = (it for it in graph.nodes if is_call(it, "batch_norm instance_norm native_batch_norm"))
    inputs = (
        each
        for it in norms
        if it not in found or _trains(found[it])
        for each in it.all_input_nodes[1:]
    )
    return _storages(*(it for it in inputs if not facts_of(it).tracked))


def _saves_input(node: Node, op: Op | None) -> bool:
    """Whether stock's backward pass needs it."""
    if isinstance(op, ops.Planned) and op.weight:
        return facts_of(op.weight.node).tracked or not is_call(node, "linear")
    smooth = isinstance(op, ops.Activate) and op.activation.kind in (SILU, GELU, GELU_TANH)
    return smooth or isinstance(op, ops.BatchNorm | ops.LayerNorm)


def _exposed(graph: Graph, found: dict[Node, Op]) -> set[Node]:
    """What the caller could write to before the backward pass, with no harm in stock."""
    bases: dict[Node, Node] = {}
    for node in graph.nodes:
        op = found.get(node)
        bases[node] = bases[op.input.node] if isinstance(op, ops.Select | ops.Reshape) else node
    ends = (*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes)
    saved = {bases[op.input.node] for node, op in found.items() if _saves_input(node, op)}
    seen = {bases[it] for it in ends if not facts_of(it).weight} - saved
    return {node for node, base in bases.items() if base in seen}


def _is_fusable(node: Node, op: Op, exposed: set[Node]) -> bool:
    if not (node.meta[TRAINED] and facts_of(node).records):
        return False
    if not (isinstance(op, ops.Planned) or exposed.isdisjoint(it.node for it in op.operands())):
        return False
    if isinstance(op, ops.LayerNorm):
        return True
    if any(facts_of(it).shape is None for it in node.all_input_nodes):  # a number that may vary
        return False
    if isinstance(op, ops.Activate):  # at a limit, clamp's gradient is not hardtanh's
        return op.activation.kind < BFLOAT and not is_call(node, "clamp clip")
    if isinstance(op, ops.Dropout):  # whose mask is drawn in the order of memory
        return facts_of(op.input.node).order == tuple(range(len(op.input.shape)))
    weighted = isinstance(op, ops.Planned) and op.weight is not None
    return weighted or isinstance(op, ops.Affine | ops.Arithmetic)


def _is_mean(node: Node, op: Op) -> bool:
    pools = is_call(node, "adaptive_avg_pool2d") and op.result.shape[2:] == (1, 1)
    fixed = len(node.all_input_nodes) == 1 and facts_of(node).records
    return fixed and (pools or isinstance(op, ops.Mean))


def _mask_for(like: Tensor, rate: float) -> Tensor:
    return keep_mask(like.shape, rate)


def _is_number(value: Any, number: int) -> bool:
    return not isinstance(value, Tensor) and value == number


def _folding(folds: list[Any]) -> Callable[..., Any]:
    """What takes a scale and a shift through some more, for autograd to see. Either may be None."""

    def folded(scale: Any, shift: Any, *vectors: Any) -> Any:
        scale, shift = 1 if scale is None else scale, 0 if shift is None else shift
        for fold, own in zip(folds, vectors, strict=True):
            factor, term = fold(*(None if it is None else it.flatten() for it in own))
            if not _is_number(factor, 1):
                scale = factor if _is_number(scale, 1) else scale * factor
                shift = shift if _is_number(shift, 0) else shift * factor
            if not _is_number(term, 0):
                shift = term if _is_number(shift, 0) else shift + term
        return tuple(
            None
            if _is_number(it, neutral)
            else torch.as_tensor(it, dtype=torch.float32, device="cpu")
            for it, neutral in ((scale, 1), (shift, 0))
        )

    return folded


def _node(value: Value | None) -> Node | None:
    return value.node if value else None


class _Emitter:
    def __init__(self, layouts: Layouts, means: dict[Value, Node]) -> None:
        self._layouts, self._means = layouts, means
        self._norms: dict[Value, ops.BatchNorm] = {}  # in training, by their inputs
        self._moments: dict[Op, Node] = {}

    def emit(self, groups: list[Group]) -> None:
        for norm in (_norm_of(it.before or it) for it in groups):
            shared = norm and any(it and len(it.node.users) > 1 for it in norm.vectors[:2])
            if norm and norm.training and not shared:  # or the updates must keep their order
                self._norms[norm.input] = norm
        for group in groups:
            self._emit(group)

    def _emit(self, group: Group) -> None:
        node, prologue = group.result.node, group.before if group.op else group
        assert group.axis is not None
        description = Description(Parts(), group.axis)
        arguments: list[Any] = [group.input.node, *[None] * 10]
        if prologue:
            description = self._prologue(prologue, description, arguments, node)
        if group.op:
            description = _kernel(group.op, description, arguments)
        # Whoever gets the result could ask for its gradient, of which the statistics have a part.
        alone = not self._layouts.escapes(node)
        norm = self._norms.get(group.result) if alone and group.axis == 1 else None
        mean = self._means.get(group.result) if alone and group.axis == 1 and not norm else None
        if norm:
            description = _with_moments(norm, description, arguments)
        elif mean:
            description = _with(description, statistics=fused.MEANS)
        call = _call_layer(node, description, arguments)
        node.op, node.target, node.args, node.kwargs = (
            "call_function",
            operator.getitem,
            (call, 0),
            {},
        )
        self._layouts.made(node, group.axis, call, convolves=bool(description.convolution))
        if norm:
            self._moments[norm] = call_before(node, operator.getitem, call, 1)
        elif mean:
            index: Any = (..., *[None] * (len(facts_of(mean).shape or ()) - 2))
            means = call_before(node, operator.getitem, call, 1)
            mean.op, mean.target, mean.kwargs = "call_function", operator.getitem, {}
            mean.args = (means, index)
            self._layouts.made(mean, 1, call, convolves=False)
        members = [*(group.before.members if group.before else ()), *group.members]
        for member in reversed(members[:-1]):
            node.graph.erase_node(member.result.node)

    def _prologue(self, group: Group, it: Description, arguments: list[Any], at: Node) -> Any:
        """Fills in the `arguments`, with any calls that they need put before `at`."""
        source, norm, affines = group.input.node, _norm_of(group), group.affines
        moments, scale, shift = None, None, None
        if norm:
            mean, variance, scale, shift = map(_node, norm.vectors)
            layer, affines = facts_of(norm.result.node).layer, affines[1:]
            it = _with(it, epsilon=norm.epsilon)._replace(norm=layer, norm_trains=norm.training)
            if norm.training and norm not in self._moments:
                source = self._take_moments(norm)
            moments = self._moments.get(norm) or call_before(at, torch.stack, (mean, variance))
        if affines:
            vectors = [[*map(_node, each.vectors)] for each in affines]
            both = call_before(
                at, _folding([each.fold for each in affines]), scale, shift, *vectors
            )
            scale, shift = (call_before(at, operator.getitem, both, part) for part in (0, 1))
        gate = _node(group.gate)
        arguments[: fused.WEIGHT] = source, _node(group.residual), moments, scale, shift, gate
        if dropout := group.dropout:
            arguments[8] = call_before(dropout.result.node, _mask_for, source, dropout.rate)
            it = _with(it, dropout_scale=1 / (1 - dropout.rate))
        _, kind, low, high = group.activation or IDENTITY
        flags = {"has_prologue": True, "has_gate": bool(gate), "adds_last": group.adds_last}
        return _with(it, activation=kind, low=low, high=high, **flags)

    def _take_moments(self, norm: ops.BatchNorm) -> Node:
        """In a layer of their own, through which the input's gradient then passes."""
        at, arguments = norm.result.node, [norm.input.node, *[None] * 10]
        call = _call_layer(at, _with_moments(norm, Description(Parts(), 1), arguments), arguments)
        self._moments[norm] = call_before(at, operator.getitem, call, 1)
        return call_before(at, operator.getitem, call, 0)


def _norm_of(group: Group) -> ops.BatchNorm | None:
    first = group.affines[0] if group.affines else None
    return first if isinstance(first, ops.BatchNorm) else None


def _with(description: Description, **parts: Any) -> Description:
    return description._replace(parts=description.parts._replace(**parts))


def _with_moments(norm: ops.BatchNorm, it: Description, arguments: list[Any]) -> Description:
    arguments[9:] = map(_node, norm.vectors[:2])
    return _with(it, statistics=fused.MOMENTS)._replace(momentum=norm.momentum)


def _kernel(op: Op, it: Description, arguments: list[Any]) -> Description:
    assert isinstance(op, ops.Planned | ops.LayerNorm)
    node = op.result.node
    arguments[fused.WEIGHT], arguments[fused.BIAS] = _node(op.weight), _node(op.bias)
    if isinstance(op, ops.LayerNorm):
        kernel = fused.LAYER_NORM if op.centres else fused.RMS_NORM
        return _with(it, kernel=kernel, kernel_epsilon=op.epsilon)
    keywords = {key: each for key, each in node.kwargs.items() if key not in ("weight", "bias")}
    transposed = is_call(node, "conv_transpose1d conv_transpose2d")
    it = _with(it, kernel=fused.TRANSPOSED_CONV if transposed else fused.CONV)
    last = facts_of(op.input.node).order == (0, 2, 3, 1) or is_call(node, "linear")
    call = (node.target, node.args[3:], keywords)
    return it._replace(convolution=call, stock_is_contiguous=not last)


def _call_layer(before: Node, description: Description, arguments: list[Any]) -> Node:
    call = call_before(before, fused_layer, *arguments)
    call.meta[FUSED_LAYER] = description
    return call
