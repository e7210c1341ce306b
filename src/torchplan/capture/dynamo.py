"""Captures a module with Dynamo, called directly.

torch.compile would patch nn.Module for the whole process, and stop after eight Sequentials. All
that is used here is private to torch. Whatever goes wrong is a CaptureError, and the module then
runs layer by layer.
"""

import builtins
import contextlib
import copy
import itertools
import logging
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torchplan.capture import tree
from torchplan.capture.guards import CaptureError, Guards
from torchplan.errors import summarize
from torchplan.graph.facts import Facts
from torchplan.native import private, private_compiler

_CONFIG = {
    "skip_nnmodule_hook_guards": False,
    "specialize_float": True,
    "rewrite_assert_with_torch_assert": False,
    # What differs from an earlier capture of the same module becomes a symbol.
    "automatic_dynamic_shapes": True,
    "allow_unspec_int_on_nn_module": True,
    "force_nn_module_property_static_shapes": False,
    # Not sound for a tensor whose `data` is set, and of no use with so few guards.
    "use_recursive_dict_tags_for_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "record_runtime_overhead": False,
}
_VIEW_OR_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel", "to", "dropout")
_TRANSFORMS = (
    "_vmap_",
    "_grad_increment",
    "_jvp_",
    "enter_dual_level",
)  # names of function transforms

_log = logging.getLogger("torchplan")
_numbers = itertools.count()
_tracing = threading.local()


class Trace(NamedTuple):
    graph: Graph  # each node has its Facts
    weights: list[int]  # which of the tree's the first placeholders stand for
    reads: tree.Reads
    description: list[Any]  # of the modules that were traced, which nothing can have changed since
    # Whether the graph holds for {"module": ..., "args": ..., "kwargs": ...}, if the tree's
    # description for `reads` is as it was.
    accepts: Callable[[dict[str, Any]], bool]
    # Takes what runs the graph. Gives a function of the module, args and kwargs, which loads the
    # graph's other inputs, runs it, and does what forward would have done to Python objects.
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
    compared: list[Any]  # objects that guards know by their addresses


def _forward(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


@private_compiler.run_while_tracing
def is_tracing() -> bool:
    return getattr(_tracing, "now", False)


def new_key() -> str:
    """Captures with one key learn from each other which sizes vary."""
    return f"torchplan_{next(_numbers)}"


def trace(modules: tree.Tree, key: str, args: Any, kwargs: Any) -> Trace:
    try:
        return _trace(modules, key, args, kwargs)
    except Exception as error:
        if isinstance(ours := getattr(error, "inner_exception", error), CaptureError):
            raise ours from None
        _log.debug("A capture failed.", exc_info=True)
        raise CaptureError(_reason(error)) from None


def _trace(modules: tree.Tree, key: str, args: Any, kwargs: Any) -> Trace:
    from torch._dynamo import convert_frame

    twins, blanks = modules.stock_copy()
    weights = {id(blank): number for number, blank in enumerate(blanks)}
    names = {id(twin): name for name, twin in twins.items()}
    arguments = {"module": twins[""], "args": args, "kwargs": kwargs}
    scope: dict[str, Any] = {"__name__": __name__, "__builtins__": vars(builtins)}  # it adds more
    code, compiled = _forward.__code__.replace(co_name=key), []

    def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        """Takes the weights out of the graph, so that the code that calls it does not load them."""
        given = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        found = {node: weights[id(it)] for node, it in given if id(it) in weights}
        compiled.append(
            (module.meta["backend_id"], _plain_graph(module.graph, found, names), found)
        )
        for node in found:
            for user in [*node.users]:
                user.args, user.kwargs = (), {}
            module.graph.erase_node(node)
        return lambda *_: None

    with _dynamo(names):
        closure: Any = ()
        output: Any = convert_frame.compile_frame(
            code, scope, arguments, vars(builtins), closure, backend, True, set()
        )
        if not compiled:
            raise CaptureError("it makes no torch call")
        if output.tracer_output.output_graph.random_calls:
            _refuse_to_draw()
        guards = Guards(output.tracer_output.output_graph.guards, arguments, scope, names)
        guards.refuse_what_is_not_followed(modules)
        reads, compared = guards.take_over(), guards.compared_by_address()
        accepts = output.build_guards(code).guard_manager.check
    (name, graph, found), code = compiled.pop(), output.bytecode
    del scope[name]

    def wrap(run: Callable[..., Any]) -> Callable[..., Any]:
        return FunctionType(code, scope | {name: run})

    description = tree.Tree(twins[""]).describe(reads)
    return Trace(graph, [*found.values()], reads, description, accepts, wrap, compared)


@contextlib.contextmanager
def _dynamo(names: dict[int, str]) -> Iterator[None]:
    from torch._dynamo import config, convert_frame, utils, variables
    from torch._guards import CompileContext, compile_context
    from torch._inductor import config as inductor

    call_method = variables.UserMethodVariable.call_function

    def entering(method: Any, tracer: Any, *arguments: Any) -> Any:
        """Dynamo notes which module is running only if that is called, and not for its methods."""
        key, before = id(vars(method.obj.unwrap()).get("value")), tracer.nn_module_stack
        if key in names:
            tracer.nn_module_stack = before | {f"{key}@method{len(before)}": ("", nn.Module)}
        try:
            return call_method(method, tracer, *arguments)
        finally:
            tracer.nn_module_stack = before

    def set_rng_state(state: Tensor, real: Any = torch.set_rng_state) -> None:
        """Dynamo would put it back at the end, and so have other threads draw the same again."""
        if not is_tracing():
            real(state)

    with (
        convert_frame.compile_lock,
        mock.patch.object(utils, "warn_once"),  # about what is then refused
        mock.patch.object(variables.user_defined, "call_random_fn", _refuse_to_draw),
        mock.patch.object(torch.random, "set_rng_state", set_rng_state),
        compile_context(CompileContext(convert_frame.get_compile_id({}))),
        utils.get_metrics_context(),
        utils.dynamo_timed("torchplan"),
        config.patch(_settings(config)),
        inductor.patch(freezing=False),  # or Dynamo would take the weights for constants
        mock.patch.object(variables.UserMethodVariable, "call_function", entering),
        mock.patch.object(_tracing, "now", True, create=True),
    ):
        yield


def _settings(config: Any) -> dict[str, Any]:
    """What the user has set is meant for torch.compile, and could make a graph skip their code."""
    changed = (it for it in config._config.items() if not config._is_default(it[0]))
    defaults = {name: copy.copy(entry.default) for name, entry in changed if not entry.alias}
    return defaults | {name: it for name, it in _CONFIG.items() if hasattr(config, name)}


def _refuse_to_draw(*_: Any) -> None:
    """Dynamo would draw a number for itself."""
    raise CaptureError("it draws from Python's random numbers")


def _reason(error: Exception) -> str:
    frames = getattr(error, "real_stack", None) or []
    places = [
        f" ({Path(it.filename).name}:{it.lineno})" for it in frames if it.filename != __file__
    ]
    text = str(error).strip().partition("\n")[0]
    if "data-dependent" in text.lower():
        text = "a branch on data"
    elif type(error).__name__ != "Unsupported":
        text = f"the tracer raised {summarize(error)}"
    return text[:1].lower() + text[1:120] + "".join(places[-1:])


def _plain_graph(traced: Graph, weights: Collection[Node], names: dict[int, str]) -> Graph:
    """A copy with facts in the place of fake tensors, and nothing else of Dynamo's."""
    graph, copies = Graph(), dict[Node, Node]()
    memories = _memories(traced)
    for node in sorted(traced.nodes, key=lambda it: it not in weights):
        if node.target is torch._C._log_api_usage_once:
            continue
        _check(node)
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        plain = copies[node] = graph.create_node(node.op, node.target, args, kwargs, node.name)
        stack = (int(key.partition("@")[0]) for key in node.meta.get("nn_module_stack", ()))
        layer = ["", *(names[key] for key in stack if key in names)][-1]
        facts = _facts(node.meta.get("example_value"), *memories)
        plain.meta["facts"] = facts._replace(layer=layer, weight=node in weights)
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


def _check(node: Node) -> None:
    name = getattr(node.target, "__name__", "")
    if node.op in ("get_attr", "call_module") or isinstance(
        node.target, private_compiler.HigherOrderOperator
    ):
        raise CaptureError("a checkpoint, a condition or another graph inside the graph")
    if node.meta.get("unbacked_bindings"):
        raise CaptureError(f"a size or a number that depends on data ({name or node.target})")
    changes_mode = (
        name.startswith(_TRANSFORMS)
        or (name == "_set_grad_enabled" and node.args[0])
        or (name == "_enter_inference_mode" and not node.args[0])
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


def _facts(value: Any, aliases: dict[int, int], written: set[int]) -> Facts:
    if isinstance(value, torch.SymInt | torch.Size | int):
        return Facts(number=_hint(value))
    if not (tensors := _tensors(value)):
        return Facts()
    first = tensors[0]
    storage = aliases.get(_storage(first), _storage(first))
    return Facts(
        shape=tuple(_hint(first.shape)) if value is first else (),
        ordinary=all(map(_is_ordinary, tensors)),
        tensor=id(value),
        storage=storage,
        whole=_hint(first.numel()) * first.itemsize == _hint(first.untyped_storage().nbytes()),
        written=storage in written,
    )


def _is_ordinary(fake: Tensor) -> bool:
    plain = type(fake).__name__ == "FakeTensor" and not fake.is_neg()
    return plain and fake.dtype is torch.float32 and fake.device.type == "cpu"
