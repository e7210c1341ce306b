"""Finds operations that a model writes out in several calls, and makes each one call.

A rewritten node keeps its result, strides included, so it is also right as a torch call.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from torchplan.candidates.linear.spellings import SPELLINGS, product_in
from torchplan.graph import composites, ops
from torchplan.graph.facts import facts_of, sources_of
from torchplan.graph.matching import Call, Name, Number, bare, is_call, match, shape_of

RESPELT = "respelt"  # a key of a node's meta: the model did not make this call by its name

_RULES: list[Callable[[Node], bool]] = []
X, COSINES, SINES, EPSILON = map(Name, ("x", "cosines", "sines", "epsilon"))


def rewrite(graph: Graph) -> None:
    for node in [*graph.nodes]:
        if node.op.startswith("call") and node.users and facts_of(node).ordinary:
            inputs = node.all_input_nodes
            if any(rule(node) for rule in _RULES):
                _erase_unused(inputs)


def _erase_unused(nodes: list[Node]) -> None:
    for node in nodes:
        if not (node.users or node._erased or node.op == "placeholder" or facts_of(node).written):
            inputs = node.all_input_nodes
            node.graph.erase_node(node)
            _erase_unused(inputs)


def _rule(function: Callable[[Node], bool]) -> Callable[[Node], bool]:
    _RULES.append(function)
    return function


def _becomes(node: Node, function: Any, *args: Any, **kwargs: Any) -> bool:
    node.op, node.target, node.args, node.kwargs = "call_function", function, args, kwargs
    node.meta[RESPELT] = True
    return True


def _transposed(node: Node, before: Node) -> Node:
    """A view with the last two axes exchanged."""
    if (inner := match(Call("t", X), node)) or (inner := _match_transpose(node)):
        return inner["x"]
    facts = facts_of(node)
    shape, sizes = ((*it[:-2], it[-1], it[-2]) for it in (shape_of(node), facts.sizes))
    with node.graph.inserting_before(before):
        view = node.graph.call_method("transpose", (node, -1, -2))
    layer = facts_of(before).layer
    view.meta["facts"] = facts._replace(
        shape=shape, sizes=sizes, tensor=id(view), weight=False, layer=layer
    )
    return view


def _match_transpose(node: Node) -> dict[str, Any] | None:
    found = match(Call("transpose", X, Name("one"), Name("two")), node)
    rank = len(shape_of(node))
    axes = found and {it % rank for it in (found["one"], found["two"]) if type(it) is int}
    return found if axes == {rank - 2, rank - 1} else None


def _from_weights(node: Node) -> bool:
    return all(facts_of(it).weight for it in sources_of(node))


@_rule
def _linear(node: Node) -> bool:
    product = node.target in SPELLINGS and product_in(node.target, node.args, node.kwargs, shape_of)
    if not (product and _from_weights(product.matrix)) or facts_of(product.matrix).written:
        return False
    weight = _transposed(product.matrix, node) if product.transposed else product.matrix
    return _becomes(node, F.linear, product.rows, weight, product.bias)


_CUBE = Call("pow", X, Number(3)) | Call("mul", Call("mul", X, X), X)
_TANH = Call(
    "tanh",
    Call(
        "mul", Number(math.sqrt(2 / math.pi)), Call("add", X, Call("mul", Number(0.044715), _CUBE))
    ),
)
_ERF = Call("erf", Call("div truediv", X, Number(math.sqrt(2))))


@_rule
def _gelu(node: Node) -> bool:
    half = Call("mul", Number(0.5), X)
    for curve, approximate in ((_TANH, "tanh"), (_ERF, "none")):
        if found := match(Call("mul", half, Call("add", Number(1), curve)), node):
            return _becomes(node, F.gelu, found["x"], approximate=approximate)
    return False


_SQUARE = Call("pow", X, Number(2)) | Call("square", X) | Call("mul", X, X)
_MEAN = Call("mean", _SQUARE, Name("dim"), True, names="dim keepdim")
_RMS = Call("mul", X, Call("rsqrt", Call("add", _MEAN, EPSILON)))


@_rule
def _rms_norm(node: Node) -> bool:
    found = match(_RMS, node)
    if not (found and found["dim"] in (-1, len(shape_of(node)) - 1)):
        return False
    return type(found["epsilon"]) is float and _becomes(
        node, composites.rms_norm, found["x"], found["epsilon"]
    )


_HALVES = (Call("neg", Call("getitem", X, Name("high"))), Call("getitem", X, Name("low")))
_TURNED = Call("cat", _HALVES, -1, names="dim")
_ROTATION = Call("add", Call("mul", X, COSINES), Call("mul", _TURNED, SINES))


@_rule
def _rotation(node: Node) -> bool:
    found = match(_ROTATION, node)
    if not found or facts_of(node).sizes != facts_of(found["x"]).sizes:
        return False
    depth = facts_of(node).sizes[-1]
    if type(depth) is not int or depth % 2:
        return False
    halves = [(..., slice(None, depth // 2)), (..., slice(depth // 2, None))]
    tables = [found["cosines"], found["sines"]]
    usual = [found["low"], found["high"]] == halves and all(map(shape_of, tables))
    return usual and _becomes(node, composites.rotate, found["x"], *tables)


@_rule
def _cat(node: Node) -> bool:
    """A cache starts with a tensor of no elements, which torch leaves out."""
    given: Any = node.target is torch.cat and node.args and node.args[0]
    if isinstance(given, list | tuple):
        parts = [it for it in given if facts_of(it).sizes != (0,)]
        if parts and all(facts_of(it).ordinary for it in given):
            node.update_arg(0, parts)
    return False


def _scaled(scores: Node) -> Iterator[tuple[Node, float]]:
    """Ways to take it for something times a number."""
    yield scores, 1.0
    for pattern, power in (("mul", 1), ("div truediv", -1)):
        found = match(Call(pattern, X, Name("by")), scores)
        if found and isinstance(found["x"], Node) and type(found["by"]) in (int, float):
            yield from [(found["x"], found["by"] ** power)] if found["by"] else []


def _masked(scores: Node) -> Iterator[tuple[Node, Node | None]]:
    yield scores, None
    if (found := match(Call("add", X, Name("mask")), scores)) and all(
        map(shape_of, found.values())
    ):
        yield from ((found["x"], found["mask"]), (found["mask"], found["x"]))


@_rule
def _attention(node: Node) -> bool:
    """softmax(query @ key^T * scale + mask) @ value, if nothing else reads what lies between."""
    weights = Call("softmax", X, Name("dim"), names="dim", ignores="dtype _stacklevel")
    found = match(Call("matmul", weights, Name("value")), node)
    if not found or found["dim"] not in (-1, 3) or len(shape_of(node)) != 4:
        return False
    if facts_of(node).tracked:  # stock's fused kernel has no second derivative
        return False
    for unmasked, mask in _masked(bare(found["x"])):
        for product, scale in _scaled(bare(unmasked)):
            factors = match(Call("matmul", Name("query"), Name("key")), product)
            if factors and _only_feeds(product, node):
                return _attend(node, factors["query"], factors["key"], found["value"], mask, scale)
    return False


def _only_feeds(first: Node, last: Node) -> bool:
    while first is not last and len(first.users) == 1:
        (first,) = first.users
    return first is last


def _attend(node: Node, query: Node, keys: Node, value: Node, mask: Any, scale: float) -> bool:
    heads = {shape_of(it)[:-2] for it in (node, query, keys, value)}
    if len(heads) > 1 or shape_of(query)[:-1] != shape_of(node)[:-1]:
        return False
    if mask is not None:
        scores = (*shape_of(query)[:-1], shape_of(keys)[-1])
        sizes = zip(shape_of(mask)[::-1], scores[::-1], strict=False)
        fits = len(shape_of(mask)) >= 2 and all(have in (1, need) for have, need in sizes)
        if not (fits and facts_of(mask).ordinary):
            return False
    arguments = (query, _transposed(keys, node), value, mask)
    with node.graph.inserting_before(node):
        call = node.graph.call_function(F.scaled_dot_product_attention, arguments, {"scale": scale})
    call.meta |= {"facts": facts_of(node)._replace(tensor=id(call)), RESPELT: True}
    node.op, node.target, node.args, node.kwargs = "call_method", "contiguous", (call,), {}
    _grouped(call)
    return True


@_rule
def _grouped(node: Node) -> bool:
    """Keys and values whose heads are repeated for groups of queries need no copy."""
    if node.target is not F.scaled_dot_product_attention or len(node.args) < 3:
        return False
    repeated = node.args[1:3]
    once: list[Any] = [*map(_unrepeated, repeated)]
    if None in once or len({shape_of(it)[1] for it in once}) > 1:
        return False
    if shape_of(node.args[0])[1:2] == shape_of(repeated[0])[1:2]:
        node.args = (node.args[0], *once, *node.args[3:])
        node.update_kwarg("enable_gqa", True)
        _erase_unused([*repeated])  # type: ignore[list-item]
    return False


def _unrepeated(node: Any) -> Node | None:
    """x[:, :, None].expand(b, h, n, s, d).reshape(b, h * n, s, d)"""
    if not (is_call(node, "reshape") and is_call(wide := node.args[0], "expand")):
        return None
    if not is_call(split := wide.args[0], "getitem unsqueeze"):
        return None
    index, source = split.args[1:], split.args[0]
    whole = slice(None)
    indices = [((whole, whole, None, *[whole] * n),) for n in range(3)]
    if index not in (indices if is_call(split, "getitem") else [(2,)]):
        return None
    if facts_of(source).tracked and not all(facts_of(it).records for it in (split, wide, node)):
        return None
    sizes, spread = facts_of(source).sizes, facts_of(wide).sizes
    if len(sizes) != 4 or (*spread[:2], *spread[3:]) != sizes or facts_of(source).written:
        return None
    merged = facts_of(node).sizes
    return source if (merged[:1], merged[2:]) == (sizes[:1], sizes[2:]) else None


def mark_caches(graph: Graph) -> None:
    """Finds the concatenations that add to an input, for attention and for the caller alone."""
    for node in graph.find_nodes(op="call_function", target=torch.cat):
        found = match(Call("cat", (Name("old"), Name("new")), Name("dim"), names="dim"), node)
        if found and found["dim"] in (2, -2) and found["old"].op == "placeholder":
            readers = {it.target for it in node.users}
            own = not (facts_of(found["old"]).weight or facts_of(node).written)
            node.meta[ops.CACHE] = own and readers == {F.scaled_dot_product_attention, "output"}
