"""DefaultDevice: while one method of a layer runs, new tensors are made on the layer's device.

PyTorch itself decides which operands may be on different devices. Only when it refuses a call are
they brought together, so CPU indices, scalars and lengths stay where they are.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchplan.common.trees import tensors_in
from torchplan.native import private, private_devices
from torchplan.placement.copies import Copies
from torchplan.placement.nesting import Replacer

_FROM_DATA = "as_tensor asarray tensor"
_FROM_SIZES = """
    arange bartlett_window blackman_window empty empty_permuted empty_strided eye full
    hamming_window hann_window kaiser_window linspace logspace normal ones rand randint randn
    randperm range scalar_tensor sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor
    sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor tril_indices triu_indices zeros
"""
FACTORIES = frozenset(
    {getattr(torch, name) for name in f"{_FROM_DATA} {_FROM_SIZES}".split()}
    | {torch.fft.fftfreq, torch.fft.rfftfreq}
)
_MADE_BESIDE_A_TENSOR = {getattr(torch, name) for name in f"{_FROM_DATA} normal".split()}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_OPERATORS = "iadd iand idiv ifloordiv imod imul ior ipow isub itruediv ixor set setitem"
_IN_PLACE = {f"__{name}__" for name in _OPERATORS.split()}
# These update running statistics, which do not count the write. The position of the mean:
_KEEPS_STATISTICS = {
    torch.batch_norm: 3,
    torch.instance_norm: 3,
    torch.nn.functional.batch_norm: 1,
    torch.nn.functional.instance_norm: 1,
}


class DefaultDevice(TorchFunctionMode):
    """`order` is empty unless the layer's descendants are on several devices.

    `before_helping` is called whenever the layer's code would not work without this mode.
    """

    def __init__(
        self,
        device: torch.device,
        order: tuple[torch.device, ...],
        copies: Copies,
        before_helping: Callable[[], None],
    ) -> None:
        self._device, self._order, self._copies = device, order, copies
        self._before_helping = before_helping

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if self._order:
            self._copies.reconcile()
        if func in FACTORIES and _leaves_device_open(func, args, kwargs):
            return self._make(func, args, kwargs)
        if func in _ADAPTERS and (adapted := _ADAPTERS[func](func, args, kwargs)) is not None:
            self._before_helping()
            return adapted
        try:
            return func(*args, **kwargs)
        except (RuntimeError, TypeError) as error:  # operators turn some errors into TypeError
            devices = {tensor.device for tensor in tensors_in((args, kwargs))}
            if len(devices) < 2 or isinstance(error, torch.OutOfMemoryError) or _in_steps(func):
                raise
        return self._call_together(func, args, kwargs, devices)

    def _make(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        self._before_helping()
        if generator := kwargs.get("generator"):  # which draws only on its own device
            return func(*args, **kwargs | {"device": generator.device}).to(self._device)
        return func(*args, **kwargs | {"device": self._device})

    def _call_together(
        self, func: Any, args: Any, kwargs: dict[str, Any], devices: set[torch.device]
    ) -> Any:
        self._before_helping()
        written = _written_by(func, args, kwargs)
        latest = next((each for each in reversed(self._order) if each in devices), self._device)
        device = latest if written is None else written.device
        fetch = Replacer(lambda tensor, _: self._copies.fetch(tensor, device))
        result = func(*fetch(args), **fetch(kwargs))
        self._copies.reconcile()
        return result


def _leaves_device_open(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if kwargs.get("device") is not None or kwargs.get("out") is not None:
        return False
    given = (*args, *kwargs.values())
    beside = func in _MADE_BESIDE_A_TENSOR and any(isinstance(each, Tensor) for each in given)
    return not (beside or kwargs.get("pin_memory"))


def _in_steps(func: Any) -> bool:
    """Whether a call that fails may have done a part of its work, which must not be done twice."""
    name = getattr(func, "__name__", "")
    return name in ("backward", "grad") or name.startswith(("_foreach_", "_fused_"))


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    name = getattr(func, "__name__", "")
    target = kwargs.get("out")
    if func in _KEEPS_STATISTICS:
        at = _KEEPS_STATISTICS[func]
        target = args[at] if len(args) > at else kwargs.get("running_mean")
    elif name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
        target = args[:1]
    return next(tensors_in(target), None)


# Calls that work on the CPU and would not elsewhere. Each gives None to leave its call alone.


def _pack_with_cpu_lengths(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) < 2 or args[1].is_cpu:
        return None
    return func(args[0], args[1].cpu(), *args[2:], **kwargs)


def _read_as_array(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args[0].is_cpu:
        return None
    array = func(args[0].cpu(), *args[1:], **kwargs)
    array.flags.writeable = False  # a write would not reach the tensor
    return array


def _recur_with_gradients(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """cuDNN has no backward pass in eval mode. Training without dropout is the same function."""
    if len(args) != 9 or not torch.is_grad_enabled() or args[0].is_cpu:
        return None
    dropout = 5 if isinstance(args[3], bool) else 6  # packed input has its batch sizes too
    tensors = list(tensors_in(args))
    together = all(each.device == args[0].device for each in tensors if each.is_floating_point())
    if args[dropout + 1] or not together or not any(each.requires_grad for each in tensors):
        return None
    return func(*args[:dropout], 0.0, True, *args[dropout + 2 :], **kwargs)


_ADAPTERS: dict[Any, Callable[[Any, Any, dict[str, Any]], Any]] = {
    private_devices.pack_padded: _pack_with_cpu_lengths,
    Tensor.numpy: _read_as_array,
    Tensor.__array__: _read_as_array,
    **dict.fromkeys(_RECURRENT, _recur_with_gradients),
}


def outside_default_devices(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function with other people's modes still on, and this kind off."""
    modes = [private.function_mode_at(at) for at in range(private.function_modes())]
    others = [mode for mode in modes if not isinstance(mode, DefaultDevice)]
    if len(others) == len(modes):
        return function(*args)
    try:
        private.set_function_modes(others)
        return function(*args)
    finally:
        private.set_function_modes(modes)
