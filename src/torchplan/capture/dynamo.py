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
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx import Graph

from torchplan.capture import attention, tree
from torchplan.capture.guards import CaptureError, Guards
from torchplan.capture.plain import plain_graph
from torchplan.errors import summarize
from torchplan.native import private_compiler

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
_ARGUMENTS = ("L['args']", "L['kwargs']")

_log = logging.getLogger("torchplan")
_numbers = itertools.count()
_tracing = threading.local()


Varying = Callable[[Tensor], Iterable[int]]  # the axes of an argument that are to be symbols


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
    size_guards: list[
        str
    ]  # Python on `L`, which is what `accepts` takes. Only if `varying` is given


def _forward(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


@private_compiler.run_while_tracing
def is_tracing() -> bool:
    return getattr(_tracing, "now", False)


def new_key() -> str:
    """Captures with one key learn from each other which sizes vary."""
    return f"torchplan_{next(_numbers)}"


def trace(
    modules: tree.Tree, key: str, args: Any, kwargs: Any, varying: Varying | None = None
) -> Trace:
    try:
        return _trace(modules, key, args, kwargs, varying)
    except Exception as error:
        if isinstance(ours := getattr(error, "inner_exception", error), CaptureError):
            raise ours from None
        _log.debug("A capture failed.", exc_info=True)
        raise CaptureError(_reason(error)) from None


def _trace(modules: tree.Tree, key: str, args: Any, kwargs: Any, varying: Varying | None) -> Trace:
    from torch._dynamo import convert_frame

    twins, blanks = modules.stock_copy()
    weights = {id(blank): number for number, blank in enumerate(blanks)}
    names = {id(twin): name for name, twin in twins.items()}
    arguments = {"module": twins[""], "args": args, "kwargs": kwargs}
    scope: dict[str, Any] = {"__name__": __name__, "__builtins__": vars(builtins)}  # it adds more
    code, compiled = _forward.__code__.replace(co_name=key), []
    records = torch.is_grad_enabled()

    def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        """Takes the weights out of the graph, so that the code that calls it does not load them."""
        given = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        found = {node: weights[id(it)] for node, it in given if id(it) in weights}
        graph = plain_graph(module.graph, found, names, records=records)
        compiled.append((module.meta["backend_id"], graph, found))
        for node in found:
            for user in [*node.users]:
                user.args, user.kwargs = (), {}
            module.graph.erase_node(node)
        return lambda *_: None

    with (
        _dynamo(names),
        _standing_in(twins),
        _expecting_other_lengths(modules, [*args, *kwargs.values()], varying),
    ):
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
        size_guards = _size_guards(output.tracer_output.output_graph) if varying else []
        accepts = output.build_guards(code).guard_manager.check
    (name, graph, found), code = compiled.pop(), output.bytecode
    del scope[name]

    def wrap(run: Callable[..., Any]) -> Callable[..., Any]:
        return FunctionType(code, scope | {name: run})

    description = tree.Tree(twins[""]).describe(reads)
    return Trace(graph, [*found.values()], reads, description, accepts, wrap, compared, size_guards)


def _size_guards(output: Any) -> list[str]:
    given = [it for it in output.tracked_fakes if it.source.name.startswith(_ARGUMENTS)]
    fakes, sources = ([getattr(it, part) for it in given] for part in ("fake", "source"))
    return private_compiler.size_guards(output.shape_env, fakes, sources)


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

    def select_backend(
        input: Any, *rest: Any, real: Any = torch._C._select_conv_backend, **more: Any
    ) -> Any:
        """Its thresholds would each become a guard, and choose between backends of one layout."""
        by_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        unguarded = is_tracing() and by_onednn and input.dim() <= 4 and input.dtype is torch.float32
        with input.fake_mode.shape_env.suppress_guards() if unguarded else contextlib.nullcontext():
            return real(input, *rest, **more)

    with (
        convert_frame.compile_lock,
        mock.patch.object(torch._C, "_select_conv_backend", select_backend),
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


@contextlib.contextmanager
def _standing_in(twins: dict[str, nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for twin in twins.values():
            if (forward := attention.STAND_INS.get(type(twin).forward)) and "forward" not in vars(
                twin
            ):
                stack.enter_context(mock.patch.dict(vars(twin), forward=MethodType(forward, twin)))
        yield


@contextlib.contextmanager
def _expecting_other_lengths(
    modules: tree.Tree, arguments: list[Any], varying: Varying | None
) -> Iterator[None]:
    """Batches and lengths are symbols from the first capture on. For images that is slow, so only
    the axes that varied in tuning are."""
    from torch._dynamo.variables import builder
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    decide = builder._automatic_dynamic
    tensors = (it for it in arguments if isinstance(it, Tensor))
    images = any(it.dim() > 3 and it.is_floating_point() for it in tensors)
    images |= any(isinstance(it, nn.Conv2d | nn.Conv3d) for it in modules.modules.values())
    varied = _varied_axes(modules)

    def with_symbols(tensor: Tensor, tracer: Any, source: Any, *rest: Any, **more: Any) -> Any:
        context: Any = decide(tensor, tracer, source, *rest, **more)
        if source.name.startswith(_ARGUMENTS) and tensor.numel():
            if varying:
                for axis in varying(tensor):
                    context.dynamic_sizes[axis] = DimDynamic.DYNAMIC
                return context
            if not images:
                _make_symbols(tensor, context.dynamic_sizes, context.dynamic_strides)
            for axis in varied if tensor.dim() == 4 else ():
                context.dynamic_sizes[axis] = DimDynamic.DYNAMIC
        return context

    with mock.patch.object(builder, "_automatic_dynamic", with_symbols):
        yield


def _varied_axes(modules: tree.Tree) -> list[int]:
    """Of the images that the plan has for the first convolution."""
    for dispatcher in modules.dispatchers.values():
        if shapes := [it.input for it in dispatcher.layer.plan.choices if it.op == "conv2d"]:
            batches, _, *sides = (len({*it}) > 1 for it in zip(*shapes, strict=True))
            return [0] * batches + [2, 3] * any(sides)
    return []


def _make_symbols(tensor: Tensor, sizes: list[Any], strides: list[Any]) -> None:
    """Tokens are often slices. Four axes are a cache's, which may have room to grow, and which
    shares its symbols with those of the other layers."""
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    if tensor.dim() == 4 and tensor.is_floating_point():
        sizes[0], sizes[2] = DimDynamic.DYNAMIC, DimDynamic.DUCK
        strides[:2] = [DimDynamic.DUCK] * 2
        return
    for axis in range(tensor.dim())[: 2 if tensor.is_floating_point() else None]:
        sizes[axis] = DimDynamic.DYNAMIC
    if tensor.dim() == 2 and not tensor.is_floating_point():
        strides[0] = DimDynamic.DYNAMIC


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
    if frames and frames[-1].filename == attention.__file__:
        return "one of torch's attention modules is called in a way that only it covers"
    if "data-dependent" in text.lower():
        text = "a branch on data"
    elif type(error).__name__ != "Unsupported":
        text = f"the tracer raised {summarize(error)}"
    return text[:1].lower() + text[1:120] + "".join(places[-1:])
