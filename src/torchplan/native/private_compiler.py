"""The private entry points of torch's compiler that torchplan uses, each with its fallback.

Importing the compiler takes seconds, so each is looked up only when it is needed.
"""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchplan.errors import UsageError
from torchplan.native import private

_F = TypeVar("_F", bound=Callable[..., Any])

# Without it, a functional call inside a compiled checkpoint or condition is stock's.
HigherOrderOperator = private.find("_ops.HigherOrderOperator", ())


def _find(module: str, name: str, fallback: Any = None) -> Any:
    with contextlib.suppress(ImportError):
        importlib.import_module(f"torch.{module}")
    return private.find(f"{module}.{name}", fallback)


def run_while_tracing(function: _F) -> _F:
    """torch.compiler.assume_constant_result, without its imports.

    If Dynamo ignored the mark it would break the graph there, and the layer would run eagerly.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def without_fast_paths(function: Callable[..., Any], *arguments: Any) -> Any:
    """For Dynamo to trace, to which a function mode is no reason to leave attention's fast paths.

    It follows the flag's value as it goes, and the compiled code never changes it. Without the
    flag, a pin inside those paths is passed by, which a test catches.
    """
    flags: Any = torch.backends.mha
    if not torch.compiler.is_dynamo_compiling():  # other threads would see it
        return function(*arguments)
    before, flags._is_fastpath_enabled = flags.get_fastpath_enabled(), False
    try:
        return function(*arguments)
    finally:
        flags._is_fastpath_enabled = before


def wrap_backend(around: Callable[[Any, Any], Any]) -> bool:
    """Has the graph that Dynamo is tracing now go to `around(backend, Dynamo's state for it)`.

    Without this, torch.compile gets one operator for each layer, and nothing is fused.
    """
    tracer = _find("_dynamo.symbolic_convert", "InstructionTranslator.current_tx")
    output: Any = getattr(tracer and tracer(), "output", None)
    if not hasattr(output, "compiler_fn"):
        return False
    if not hasattr(output.compiler_fn, "wrapped_by_torchplan"):
        output.compiler_fn = around(output.compiler_fn, output)
        output.compiler_fn.wrapped_by_torchplan = True
    return True


def source_of(placeholder: torch.fx.Node) -> Any:
    return placeholder.meta["grapharg"].source


def guard_on(output: Any, placeholder: torch.fx.Node, *attributes: str) -> None:
    """Adds a guard on a constant, reached from the object of which a graph's input is a part."""
    from torch._dynamo import guards, source

    path = source_of(placeholder).base
    for name in attributes:
        path = source.AttrSource(path, name)
    output.guards.add(path.make_guard(guards.GuardBuilder.CONSTANT_MATCH))


def assuming_nothing(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Inside it, what is asked about a traced tensor's sizes binds no later call.

    Without this, graphs are made again more often, and packages refuse more sizes.
    """
    shape: Any = tensor.shape
    sizes = next((it.node.shape_env for it in shape if isinstance(it, torch.SymInt)), None)
    return sizes.suppress_guards() if sizes else contextlib.nullcontext()


def size_guards(shape_env: Any, fakes: Sequence[Any], sources: Sequence[Any]) -> list[str]:
    """All that a tracer has assumed about these tensors' sizes and strides, as Python on `L`."""
    return shape_env.produce_guards(fakes, sources, ignore_static=False)


def input_guards(fakes: Sequence[Any]) -> list[str]:
    """The same, where they are L['t0'], L['t1'] and so on."""
    from torch._dynamo.source import LocalSource

    sources = [LocalSource(f"t{at}") for at in range(len(fakes))]
    return size_guards(fakes[0].fake_mode.shape_env, fakes, sources)


@functools.lru_cache(1024)
def _as_question(guard: str) -> Any:
    return compile(f"bool({guard})", "<guard>", "eval")


def holds(guard: str, **values: Any) -> bool:
    """On symbols, this counts as a question of the model's own."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    return eval(_as_question(guard), dict(SYMPY_INTERP), values)


def hints(value: Any) -> Any:
    """With each symbol's value in the call that is being traced, where that is known."""
    if isinstance(value, tuple | list):
        return tuple(map(hints, value))
    known = isinstance(value, torch.SymInt) and value.node.hint is not None
    return value.node.hint if known else value


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Inside an operator, the dispatcher has turned autograd off. Without this, the gradient of a
    joint operation raises."""
    exclude = private.find("_C._SetExcludeDispatchKeyGuard")
    with contextlib.ExitStack() as stack:
        for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            if exclude and (key := private.find(f"_C.DispatchKey.{name}")) is not None:
                stack.enter_context(exclude(key, False))
        yield


@contextlib.contextmanager
def faking(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Tensors like these without values, or else the tensors themselves."""
    fake_mode = _find("_subclasses.fake_tensor", "FakeTensorMode")
    if fake_mode is None:
        yield tensors
        return
    with fake_mode(allow_non_fake_inputs=True):
        yield [
            torch.empty_strided(it.shape, it.stride(), dtype=it.dtype, device=it.device)
            for it in tensors
        ]


def runs_without_values(function: Callable[..., Any], tensors: list[Tensor]) -> bool:
    """Whether a tracer can follow it. If that cannot be found out, the answer is no."""
    try:
        with warnings.catch_warnings(), faking(tensors) as fakes:
            warnings.simplefilter("error")  # asking for a fake tensor's address only warns
            function(*fakes)
            return fakes is not tensors
    except Exception:
        return False


def inductor_options(wanted: dict[str, Any]) -> dict[str, Any]:
    """Those of the wanted options that this Inductor has."""
    known = _find("_inductor", "list_options", list)()
    return {name: value for name, value in wanted.items() if name in known}


def package_compiler() -> Any:
    """AOTInductor's, or None."""
    return _find("_inductor", "aoti_compile_and_package")


def package_loader() -> Any:
    return _find("_inductor", "aoti_load_package")


def quick_package_loader() -> Any:
    """The class behind that, which needs none of the compiler's imports. Or None."""
    return private.find("_C._aoti.AOTIModelPackageLoader")


def as_package(loader: Any, constants: list[str] | None) -> Callable[..., Any]:
    """Takes the model's arguments, and gives its results in their containers."""
    from torch.utils import _pytree as pytree

    inputs, outputs = map(pytree.treespec_loads, loader.get_call_spec())

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            leaves = inputs.flatten_up_to((args, kwargs))
        except ValueError as error:
            raise UsageError(
                f"A package takes its arguments as its example had them. {error}"
            ) from None
        if constants not in (None, given := constants_in(leaves)):
            raise UsageError(
                f"Beside its tensors, the package was exported for the arguments {constants}, and "
                f"got {given}. Export it again, or make them tensors."
            )
        results = loader.boxed_run([it for it in leaves if isinstance(it, Tensor)])
        return pytree.tree_unflatten(results, outputs)

    return run


def constants_in(arguments: Any) -> list[str]:
    from torch.utils import _pytree as pytree

    return [repr(it) for it in pytree.tree_leaves(arguments) if not isinstance(it, Tensor)]


def check_packages_with(package_module: Any, check: Callable[[Any], None]) -> None:
    """Shows `check` each file before `aoti_load_package` runs code from it.

    torch's loader looks at neither checksums nor instruction sets. Without this, nor do we.
    """
    load = getattr(package_module, "load_package", None)
    if load is None:
        private.absent.append("_inductor.package.load_package")
        return

    @functools.wraps(load)
    def checked(path: Any, *arguments: Any, **keywords: Any) -> Any:
        check(path)
        return load(path, *arguments, **keywords)

    package_module.load_package = checked


def vector_flags() -> str | None:
    """The compiler flags for the instruction set that Inductor's own kernels use."""
    pick = _find("_inductor.cpu_vec_isa", "pick_vec_isa")
    return pick and pick().build_arch_flags()


def cpp_compiler() -> str:
    """The one that Inductor would use. It raises if there is none."""
    return _find("_inductor.cpp_builder", "get_cpp_compiler", lambda: "c++")()


def set_freezing(on: bool) -> None:
    """Whether Inductor takes weights for constants, in the whole process. Without it, never."""
    with contextlib.suppress(ImportError, AttributeError):
        importlib.import_module("torch._inductor.config").freezing = on  # type: ignore[attr-defined]
