"""Every private torch entry point that torchplan uses, each with what happens without it.

Queries fall back on the answer that leaves calls to stock PyTorch. A candidate whose operator is
gone refuses every problem.
"""

import contextlib
import ctypes
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

absent: list[str] = []


def find(path: str, fallback: Any = None, optional: bool = False) -> Any:
    """The attribute at a dotted path under `torch`. An optional one is only in some builds."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except (AttributeError, RuntimeError):
        if not optional:
            absent.append(path)
        return fallback


def _assume(answer: object) -> Callable[..., Any]:
    return lambda *_: answer


# What else is watching or transforming torch calls on this thread.
is_tracing = find("_C._is_tracing", torch.jit.is_tracing)
in_functorch = find("_C._are_functorch_transforms_active", _assume(True))
dispatch_modes = find("_C._len_torch_dispatch_stack", _assume(1))
any_autocast = find("_C._is_any_autocast_enabled", _assume(True))
is_batched = find("_C._functorch.is_legacy_batchedtensor", _assume(True))
forward_ad_state = vars(torch.autograd.forward_ad)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its values can be read at its address, with nothing watching the operators."""
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and not is_batched(tensor)
    return plain and not (in_functorch() or is_tracing())


def in_forward_ad() -> bool:
    return forward_ad_state.get("_current_level", 0) >= 0


# The stack of torch function modes. Without these, a scope stays on inside child layers.
function_modes = find("_C._len_torch_function_stack", _assume(0))
function_mode_at = find("_C._get_function_stack_at")
pop_function_mode = find("_C._pop_torch_function_stack")
push_function_mode = find("_C._push_on_torch_function_stack")


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(function_modes()):
        pop_function_mode()
    for mode in modes:
        push_function_mode(mode)


# Without the first, no result is held in another layout.
without_subclasses = find("_C.DisableTorchFunctionSubclass", contextlib.nullcontext)
without_overrides = find("_C.DisableTorchFunction", contextlib.nullcontext)
can_hold = without_subclasses is not contextlib.nullcontext
_without_dispatch_modes = find("_C._DisableTorchDispatch", contextlib.nullcontext)
without_dispatch_stack = find(
    "utils._python_dispatch._disable_current_modes", contextlib.nullcontext
)
_without_functorch = find("_C._DisableFuncTorch", contextlib.nullcontext)
without_autocast = find("_C._DisableAutocast", lambda: torch.autocast("cpu", enabled=False))


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For our own work on real tensors, which no mode or transform should see."""
    with without_overrides(), _without_dispatch_modes(), _without_functorch(), without_autocast():
        yield


_deterministic = find(
    "_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
_onednn_enabled = find("_C._get_mkldnn_enabled", lambda: torch.backends.mkldnn.enabled)
_cudnn_enabled = find("_C._get_cudnn_enabled", lambda: torch.backends.cudnn.enabled)
_cudnn_deterministic = find(
    "_C._get_cudnn_deterministic", lambda: torch.backends.cudnn.deterministic
)


is_profiling = find("_C._autograd._profiler_enabled", _assume(False))


def choice_switches() -> tuple[bool, ...]:
    """PyTorch's global flags that change what may run."""
    return _cudnn_enabled(), _cudnn_deterministic(), _deterministic(), _onednn_enabled()


def switches() -> tuple[bool, ...]:
    """Those, and whether a profiler is on."""
    return (*choice_switches(), is_profiling())


def records_gradients() -> bool:
    """Inference mode wins over an `enable_grad` inside it."""
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


forward_gradients = find("_C._is_fwd_grad_enabled", _assume(True))


def infers() -> bool:
    """Whether gradients are off, and not just inside an autograd Function, such as a checkpoint."""
    return torch.is_inference_mode_enabled() or (
        not torch.is_grad_enabled() and forward_gradients()
    )


_precision = find(
    "_C._get_fp32_precision_getter",
    lambda _, op: (
        getattr(torch.backends.cuda if op == "matmul" else torch.backends.cudnn, op).fp32_precision
    ),
)


def flag_readers(device: str) -> list[tuple[Callable[..., Any], tuple[str, ...]]]:
    """With their arguments: all of torch's state that a cached call of a weighted layer is for."""
    watchers = (
        is_tracing,
        in_functorch,
        dispatch_modes,
        function_modes,
        is_profiling,
        any_autocast,
    )
    gradients = (torch.is_grad_enabled, torch.is_inference_mode_enabled, forward_gradients)
    switches = (_cudnn_enabled, _cudnn_deterministic, _deterministic, _onednn_enabled)
    readers: list[Any] = [(it, ()) for it in (*watchers, *gradients, *switches)]
    if any_autocast() and torch.amp.is_autocast_available(device):
        readers += [(torch.is_autocast_enabled, (device,)), (torch.get_autocast_dtype, (device,))]
    return readers + [(_precision, ("cuda", op)) for op in ("conv", "matmul") if device == "cuda"]


def only_sets_device(mode: object) -> bool:
    """Whether a function mode is the harmless one behind `torch.set_default_device`."""
    return type(mode).__module__ == "torch.utils._device"


def version(tensor: Tensor) -> int:
    """The count of in-place writes, or 0 where torch keeps none."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def view_base(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "_base", None)


storage_users = find("_C._storage_Use_Count", _assume(0))
has_storage = find("_C._has_storage", _assume(False))
tensor_users = find("Tensor._use_count", _assume(0))


def storage_handle(tensor: Tensor) -> int:
    """What `storage_users` takes. It is good for as long as the tensor lives."""
    return getattr(tensor.untyped_storage(), "_cdata", 0)


_DispatchMode = find("utils._python_dispatch.TorchDispatchMode", object)


class _OperatorWatcher(_DispatchMode):  # type: ignore[misc, valid-type]
    supports_higher_order_operators = True

    def __init__(self, call: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._call = call

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or entering the mode imports all of torch._dynamo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})


def operator_watcher(call: Callable[[Any, Any, Any], Any]) -> Any:
    """A dispatch mode that leaves every ATen operator to `call`, with its arguments, or None."""
    return None if _DispatchMode is object else _OperatorWatcher(call)


def hook_tables(root: nn.Module, way: str = "forward") -> list[Any]:
    """Live tables that are empty unless some hook can see a tensor inside `root`."""
    names = (f"_{way}_hooks", f"_{way}_pre_hooks")
    inner = [module for module in root.modules() if module is not root]
    tables = [getattr(module, name, True) for module in inner for name in names]
    return tables + [getattr(nn.modules.module, f"_global{name}", True) for name in names]


compiled_in_place = operator.methodcaller("get", "_compiled_call_impl")  # of a module's __dict__


def is_compiled(module: nn.Module) -> bool:
    """Whether a module runs as TorchScript or through torch.compile, out of our sight."""
    wrapped = type(module).__name__ == "OptimizedModule"
    in_place = compiled_in_place(vars(module)) is not None
    return wrapped or in_place or is_scripted(module)


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


_will_execute = find("_C._will_engine_execute_node", _assume(True))


_graph_task = find("_C._current_graph_task_id", _assume(-1))
_saving_hooks = find("_C._autograd._top_saved_tensors_default_hooks", _assume(True))


def in_backward() -> bool:
    return _graph_task() >= 0


def bare_apply(node: Any) -> Callable[..., Any]:
    """An autograd Function's `apply` without its Python, which only function transforms need."""
    return getattr(super(torch.autograd.Function, node), "apply", node.apply)


def saves_through_hooks() -> bool:
    """Whether other code, such as a checkpoint, gets the tensors that autograd saves."""
    return _saving_hooks(False) is not None


@functools.cache
def _references_from_a_graph() -> int:
    """To a tensor that only autograd has. It is -1 if that cannot be told from Python having it."""
    with unobserved(), torch.inference_mode(False), torch.enable_grad():
        saved = torch.ones(1, device="cpu", requires_grad=True).neg()
        graph, reference = saved.sin(), weakref.ref(saved)
        shared = sys.getrefcount(reference())
        del saved
        alone = -1 if reference() is None else sys.getrefcount(reference())
        del graph
    return alone if alone < shared else -1


def only_a_graph_has(reference: Callable[[], Any]) -> bool:
    in_cpp = tensor_users(reference()) > 1
    return in_cpp and sys.getrefcount(reference()) <= _references_from_a_graph()


def gradient_hooks(leaf: Tensor) -> dict[Any, Any]:
    """The live table of those that run once its gradient has been accumulated."""
    return getattr(leaf, "_post_accumulate_grad_hooks", None) or {}


def will_execute(node: Any) -> bool:
    """Whether the running backward pass needs what flows into an autograd node."""
    try:
        return _will_execute(node)
    except RuntimeError:  # a leaf that torch.autograd.grad was asked about
        return True


def wrap_recomputations(until: CodeType, wrap: Callable[[Any], Any]) -> bool:
    """Wraps what torch.utils.checkpoint will run again, for each checkpoint between here and the
    nearest frame of `until`. False if there is one and this torch's is not made as we expect."""
    source = getattr(sys.modules.get("torch.utils.checkpoint"), "__dict__", None)
    frame: FrameType | None = sys._getframe()
    met = wrapped = False
    while frame and frame.f_code is not until:
        if frame.f_globals is source:
            met, names = met or frame.f_code.co_name != "recompute_fn", frame.f_locals
            generator = getattr(names.get("gen"), "gi_frame", None)
            recorded = generator.f_locals.get("new_frame") if generator else None
            for owner, field in ((names.get("ctx"), "run_function"), (recorded, "recompute_fn")):
                if hasattr(owner, field):
                    setattr(owner, field, wrap(getattr(owner, field)))
                    wrapped = True
        frame = frame.f_back
    return wrapped or not met


def with_globals(function: Any, **names: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that sees other values for some global names."""
    copy = FunctionType(
        function.__code__,
        function.__globals__ | names,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def hide_from_dynamo(code: CodeType) -> None:
    """Stops torch.compile from compiling this frame, or any below it, on its own account."""
    frames = find("_C._dynamo.eval_frame")
    with contextlib.suppress(AttributeError, TypeError):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


built_in_functional = find("_C._nn")  # what Dynamo finds inside some of torch.nn.functional

_select_conv_backend = find("_C._select_conv_backend")
_conv_memory_format = find("_C._conv_determine_backend_memory_format")


def conv_backend(image: Tensor, weight: Tensor, *options: Any) -> tuple[str, bool]:
    """Stock's backend for a 2-D or 3-D convolution, and whether it writes channels_last.

    The options are those of torch.convolution, from the bias on.
    """
    if not (_select_conv_backend and _conv_memory_format):
        permuted = (t.stride(1) == 1 and not t.is_contiguous() for t in (image, weight))
        return "unknown", any(permuted)
    backend = _select_conv_backend(image, weight, *options, None)
    written = _conv_memory_format(image, weight, backend)
    # oneDNN's transposed convolution has no name in Python.
    name = "MkldnnTranspose" if backend.name == "???" else backend.name
    return name, written != torch.contiguous_format


_onednn_data = find("ops.mkldnn.data_ptr")
_onednn_bytes = find("ops.mkldnn._nbytes")


def onednn_extent(tensor: Tensor) -> tuple[int, int]:
    if not (_onednn_data and _onednn_bytes):
        return 0, 0
    return _onednn_data(tensor), _onednn_bytes(tensor)


onednn_pack_conv = find("ops.mkldnn._reorder_convolution_weight.default")
onednn_packed_conv = find("ops.mkldnn._convolution_pointwise.default")
int8_product = find("_int_mm")
weights8_product = find("_weight_int8pack_mm")
onednn_pack_linear = find("ops.mkldnn._reorder_linear_weight.default")
onednn_packed_linear = find("ops.mkldnn._linear_pointwise.default")
mkl_pack_linear = find("ops.mkl._mkl_reorder_linear_weight.default", optional=True)
mkl_packed_linear = find("ops.mkl._mkl_linear.default", optional=True)
im2col_conv2d = find("ops.aten._slow_conv2d_forward.default")
im2col_conv2d_backward = find("ops.aten._slow_conv2d_backward.output_mask")
depthwise_conv2d = find("ops.aten._conv_depthwise2d.default")
attention_choice = find("_fused_sdp_choice")
attention_math = find("ops.aten._scaled_dot_product_attention_math.default")
attention_flash_cpu = find("ops.aten._scaled_dot_product_flash_attention_for_cpu.default")
attention_flash = find("ops.aten._scaled_dot_product_flash_attention.default")
attention_efficient = find("ops.aten._scaled_dot_product_efficient_attention.default")
attention_cudnn = find("ops.aten._scaled_dot_product_cudnn_attention.default")
fast_paths = {
    find("_native_multi_head_attention"): "multi_head_attention",
    find("_transformer_encoder_layer_fwd"): "transformer_encoder_layer",
}
nnpack_conv = find("_nnpack_spatial_convolution")
nnpack_available = find("_nnpack_available", _assume(False))
gradient_operators = {
    name: find(f"ops.aten._{name}_backward.default")
    for name in (
        *(f"adaptive_avg_pool{rank}d" for rank in (2, 3)),
        *(f"upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
        *(f"upsample_{mode}2d_aa" for mode in ("bilinear", "bicubic")),
    )
}
onednn_supports = {
    "bfloat16": find("ops.mkldnn._is_mkldnn_bf16_supported", _assume(False)),
    "float16": find("ops.mkldnn._is_mkldnn_fp16_supported", _assume(False)),
}


@functools.cache
def blas_buffer_freer() -> Callable[[], object]:
    """MKL keeps what its products have packed into. This frees all of it that is not in use."""
    try:
        return ctypes.CDLL(torch._C.__file__).mkl_serv_free_buffers
    except (AttributeError, OSError):
        return lambda: None
