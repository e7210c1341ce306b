"""Turns Dynamo's graph into one of ours, with facts in the place of its fake tensors."""

import functools
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torchplan.capture.guards import CaptureError
from torchplan.graph.facts import Facts
from torchplan.graph.strided import order_of
from torchplan.native import private, private_compiler

_VIEW_OR_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel", "to", "dropout")
# Which of these a module calls can differ under the tracer.
_OPAQUE = (
    F.multi_head_attention_forward,
    torch._native_multi_head_attention,
    torch._transformer_encoder_layer_fwd,
)
_ON_GRADIENTS = (
    "backward",
    "grad",
    "_autograd_grad",
    "detach_",
    "requires_grad_",
    "retain_grad",
    "register_hook",
)
_TRANSFORMS = ("_vmap_", "_grad_increment", "_jvp_", "enter_dual_level")  # torch.func's calls


def plain_graph(
    traced: Graph,
    weights: Collection[Node],
    names: dict[int, str],
    given: Collection[Node] = (),
    records: bool = False,
) -> Graph:
    """Any attributes among the `given` nodes become placeholders. It `records` gradients."""
    graph, copies = Graph(), dict[Node, Node]()
    memories, trains = _memories(traced), records
    for node in sorted(traced.nodes, key=lambda it: (it not in weights, it not in given)):
        if node.target is torch._C._log_api_usage_once:
            continue
        op, target = ("placeholder", node.name) if node in given else (node.op, node.target)
        if node not in given:
            _check(node, trains)
        if node.target is torch._C._set_grad_enabled:
            records = bool(node.args[0])
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        plain = copies[node] = graph.create_node(op, target, args, kwargs, node.name)
        stack = (int(key.partition("@")[0]) for key in node.meta.get("nn_module_stack", ()))
        layer = ["", *(names[key] for key in stack if key in names)][-1]
        value = node.meta.get("example_value")
        tracked = trains and any(it.requires_grad for it in _tensors(value))
        plain.meta["facts"] = _facts(value, *memories)._replace(
            layer=layer, weight=node in weights, tracked=tracked, records=records
        )
    return graph


def _memories(traced: Graph) -> tuple[dict[int, int], set[int]]:
    """For some storages, the first of those that they may turn out to be, and which are written to.

    Whether `contiguous` or `reshape` copies depends on strides, and the tracer only guesses those,
    which matters where there is a write. Before torch 2.14, it takes an idle dropout for a copy.
    """
    first, written, dropped = dict[int, int](), set[int](), set[int]()
    for node in traced.nodes:
        name = getattr(node.target, "__name__", node.target)
        origin = [*node.all_input_nodes, node][0] if name in _VIEW_OR_COPY else node
        for fake in _tensors(node.meta.get("example_value")):
            source = _storage([*_tensors(origin.meta.get("example_value")), fake][0])
            root = first.setdefault(_storage(fake), first.get(source, _storage(fake)))
            if fake.is_inference() or fake._version:
                written.add(root)
            elif name == "dropout":
                dropped.add(root)
    return {it: root for it, root in first.items() if root in written or root in dropped}, written


def _check(node: Node, trains: bool) -> None:
    name = getattr(node.target, "__name__", "")
    if node.op in ("get_attr", "call_module") or isinstance(
        node.target, private_compiler.HigherOrderOperator
    ):
        raise CaptureError("a checkpoint, a condition or another graph inside the graph")
    if node.target in _OPAQUE:
        raise CaptureError("it calls into one of torch's attention modules by another way")
    if node.meta.get("unbacked_bindings"):
        raise CaptureError(f"a size or a number that depends on data ({name or node.target})")
    if trains and ((name or node.target) in _ON_GRADIENTS or "hook" in name):
        raise CaptureError(f"it takes part in the backward pass ({name or node.target})")
    if trains and (
        name in ("set_", "_set_data") or "version_counter" in name or "shallow_copy" in name
    ):
        raise CaptureError("it sets a tensor's data")
    changes_mode = (
        name.startswith(_TRANSFORMS)
        or (name == "_set_grad_enabled" and node.args[0] and not trains)
        or (name == "_enter_inference_mode" and (trains or not node.args[0]))
        or (name == "_enter_autocast" and node.args[2] is not False)
    )
    if changes_mode:
        raise CaptureError("it turns on gradients, autocast or a function transform")


def _tensors(value: Any) -> list[Tensor]:
    parts = value if isinstance(value, list | tuple) else [value]
    return [it for it in parts if isinstance(it, Tensor) and private.has_storage(it)]


def _storage(fake: Tensor) -> int:
    return fake.untyped_storage()._cdata


def _hint(number: Any) -> Any:
    if isinstance(number, torch.Size):
        return torch.Size(map(_hint, number))
    return number.node.hint if isinstance(number, torch.SymInt) else number


def _in_any_call(number: Any) -> Any:
    if isinstance(number, torch.Size):
        return tuple(map(_in_any_call, number))
    return _as_python(number.node.expr) if isinstance(number, torch.SymInt) else number


@functools.lru_cache(1024)
def _as_python(expression: Any) -> int | str:
    from torch.utils._sympy.printers import PythonPrinter

    if expression.is_Integer:
        return int(expression)
    return PythonPrinter().doprint(expression).replace("torch.sym_float", "float")


def _facts(value: Any, aliases: dict[int, int], written: set[int]) -> Facts:
    if isinstance(value, torch.SymInt | torch.Size | int):
        return Facts(number=_hint(value), sizes=_in_any_call(value))
    if not (tensors := _tensors(value)):
        return Facts()
    first = tensors[0]
    storage = aliases.get(_storage(first), _storage(first))
    dtype = first.dtype if value is first and first.device.type == "cpu" else None
    types = {it.dtype if _is_plain(it) else None for it in tensors}
    return Facts(
        shape=tuple(_hint(first.shape)) if value is first else (),
        sizes=_in_any_call(first.shape) if value is first else (),
        order=order_of([*map(_hint, first.stride())]),
        boolean=dtype is torch.bool,
        indices=dtype is torch.int64,
        ordinary=types == {torch.float32},
        narrow=first.dtype if types in ({torch.bfloat16}, {torch.float16}) else None,
        tensor=id(value),
        storage=storage,
        whole=_hint(first.numel()) * first.itemsize == _hint(first.untyped_storage().nbytes()),
        written=storage in written,
    )


def _is_plain(fake: Tensor) -> bool:
    return type(fake).__name__ == "FakeTensor" and not fake.is_neg() and fake.device.type == "cpu"
