"""cuDNN's recurrent layers with a chosen algorithm, which no operator of torch's takes."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchplan.common.shapes import Shape
from torchplan.native import private
from torchplan.native.cudnn import gpu
from torchplan.native.cudnn.constants import (
    DATA_TYPES,
    Cell,
    Math,
    Option,
    RnnAlgorithm,
    compute_type,
)
from torchplan.native.cudnn.launch import dense
from torchplan.native.cudnn.library import CudnnError, Owned, api
from torchplan.native.layout import strides_of

_GATES = {Cell.RNN_RELU: 1, Cell.RNN_TANH: 1, Cell.LSTM: 4, Cell.GRU: 3}
_WEIGHT_ALIGNMENT = 256  # bytes

keeps_graph = private.find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)


class Network(NamedTuple):
    """A stack of layers without dropout, on sequences of one length: [step][sequence][feature]."""

    algorithm: RnnAlgorithm
    cell: Cell
    dtype: str
    math: Math
    steps: int
    batch: int
    features: int
    hidden: int
    width: int  # of one way's output: the projection's size, or else `hidden`
    layers: int
    ways: int
    biases: bool


class _Slot(NamedTuple):
    """Where one of torch's weights lies in cuDNN's buffer, in elements."""

    start: int
    shape: Shape


def _ints(*values: int) -> Any:
    return (ctypes.c_int * len(values))(*values)


def _sequences(network: Network, size: int) -> Owned:
    it = Owned(api.cudnnCreateRNNDataDescriptor, api.cudnnDestroyRNNDataDescriptor)
    layout, lengths = Option.RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED, [network.steps] * network.batch
    sizes = (network.steps, network.batch, size)
    api.cudnnSetRNNDataDescriptor(
        it, DATA_TYPES[network.dtype], layout, *sizes, _ints(*lengths), None
    )
    return it


def _blank_tensor() -> Owned:
    return Owned(api.cudnnCreateTensorDescriptor, api.cudnnDestroyTensorDescriptor)


def _states(network: Network, size: int) -> Owned:
    it, shape = _blank_tensor(), (network.layers * network.ways, network.batch, size)
    strides = strides_of(shape, "contiguous")
    api.cudnnSetTensorNdDescriptor(it, DATA_TYPES[network.dtype], 3, _ints(*shape), _ints(*strides))
    return it


def _elements(tensor: Owned) -> int:
    data_type, rank, shape, strides = ctypes.c_int(), ctypes.c_int(), _ints(1, 1, 1), _ints(1, 1, 1)
    answers = (ctypes.byref(data_type), ctypes.byref(rank), shape, strides)
    api.cudnnGetTensorNdDescriptor(tensor, len(shape), *answers)
    return math.prod(shape[: rank.value])


class Setup:
    """A network's descriptors and sizes, for one handle. Make it inside `with handle`."""

    def __init__(self, handle: Any, network: Network) -> None:
        self._handle, self._network = handle, network
        self._dropout = Owned(api.cudnnCreateDropoutDescriptor, api.cudnnDestroyDropoutDescriptor)
        api.cudnnSetDropoutDescriptor(self._dropout, handle, 0.0, None, 0, 0)
        self.rnn = Owned(api.cudnnCreateRNNDescriptor, api.cudnnDestroyRNNDescriptor)
        api.cudnnSetRNNDescriptor_v8(
            self.rnn,
            network.algorithm,
            network.cell,
            Option.RNN_DOUBLE_BIAS,  # zeros if there are none, as in torch's own flat weights
            Option.BIDIRECTIONAL if network.ways == 2 else Option.UNIDIRECTIONAL,
            Option.LINEAR_INPUT,
            DATA_TYPES[network.dtype],
            compute_type(network.dtype),
            network.math,
            network.features,
            network.hidden,
            network.width,
            network.layers,
            self._dropout,
            Option.RNN_PADDED_IO_ENABLED,
        )
        self.x = _sequences(network, network.features)
        self.y = _sequences(network, network.ways * network.width)
        self.h, self.c = _states(network, network.width), _states(network, network.hidden)
        size = ctypes.c_size_t()
        api.cudnnGetRNNWeightSpaceSize(handle, self.rnn, ctypes.byref(size))
        self.weight_bytes = size.value
        self._slots: list[_Slot] = []
        self._scratch: dict[bool, tuple[int, int]] = {}
        self._calls: set[str] = set()
        self._is_built = network.algorithm != RnnAlgorithm.PERSIST_DYNAMIC

    def build(self) -> None:
        """Compiles the kernel of the one algorithm that has none beforehand."""
        if not self._is_built:
            api.cudnnBuildRNNDynamic(self._handle, self.rnn, self._network.batch)
            self._is_built = True

    def spoil_once(self, call: str, *results: Tensor | None) -> None:
        """A first call is the one that is checked, and its memory may hold a rival's answer."""
        if call not in self._calls:
            self._calls.add(call)
            for result in results:
                if result is not None:
                    result.fill_(torch.nan)

    def scratch_bytes(self, training: bool) -> tuple[int, int]:
        """The workspace of one call, and the reserve that lasts until the backward pass."""
        if training not in self._scratch:
            work, reserve = ctypes.c_size_t(), ctypes.c_size_t()
            answers = (ctypes.byref(work), ctypes.byref(reserve))
            api.cudnnGetRNNTempSpaceSizes(self._handle, self.rnn, _mode(training), self.x, *answers)
            self._scratch[training] = work.value, reserve.value if training else 0
        return self._scratch[training]

    def _find_slots(self, space: Tensor) -> list[_Slot]:
        """torch stacks a layer's gates in one tensor, in cuDNN's order."""
        network, gates = self._network, _GATES[self._network.cell]
        rows, described, slots = gates * network.hidden, _blank_tensor(), []

        def locate(layer: int, first: int, count: int, *shape: int) -> _Slot:
            address, starts, size = ctypes.c_void_p(), [], math.prod(shape) // count
            wanted, unwanted = (described, ctypes.byref(address)), (None, None)
            answers = (*unwanted, *wanted) if len(shape) == 1 else (*wanted, *unwanted)
            for part in range(first, first + count):
                where = (layer, self.weight_bytes, space.data_ptr(), part)
                api.cudnnGetRNNWeightParams(self._handle, self.rnn, *where, *answers)
                starts.append(((address.value or 0) - space.data_ptr()) // space.itemsize)
                if _elements(described) != size or starts[-1] != starts[0] + size * (part - first):
                    raise CudnnError("cuDNN lays out its weights in a way that is new to us.")
            return _Slot(starts[0], shape)

        for layer in range(network.layers * network.ways):
            features = network.features if layer < network.ways else network.ways * network.width
            slots.append(locate(layer, 0, gates, rows, features))
            slots.append(locate(layer, gates, gates, rows, network.width))
            if network.biases:
                slots += [locate(layer, first, gates, rows) for first in (0, gates)]
            if network.width != network.hidden:
                slots.append(locate(layer, 2 * gates, 1, network.width, network.hidden))
        return slots

    def new_space(self, like: Tensor) -> Tensor:
        return like.new_zeros(self.weight_bytes // like.itemsize)

    def views(self, space: Tensor) -> list[Tensor]:
        """The parts of a weight buffer, in torch's order and shapes."""
        self._slots = self._slots or self._find_slots(space)
        return [space[at : at + math.prod(shape)].view(shape) for at, shape in self._slots]

    def _lie_in_place(self, weights: Sequence[Tensor]) -> bool:
        """Whether flatten_parameters has made them one buffer of cuDNN's."""
        first = weights[0]
        base, room = first.data_ptr(), first.untyped_storage().nbytes()
        fits = int(first.storage_offset()) * first.itemsize + self.weight_bytes <= room
        return (fits and self._network.biases and not base % _WEIGHT_ALIGNMENT) and all(
            weight.data_ptr() == base + slot.start * first.itemsize and weight.is_contiguous()
            for weight, slot in zip(weights, self._slots, strict=True)
        )

    def space_of(self, weights: Sequence[Tensor]) -> Tensor:
        """A tensor that starts where a buffer with these weights does."""
        if self._slots and self._lie_in_place(weights):
            return weights[0]
        space = self.new_space(weights[0])
        for view, weight in zip(self.views(space), weights, strict=True):
            view.copy_(weight)
        return space


setup = functools.lru_cache(256)(Setup)

# A CUDA graph goes on launching a kernel that was compiled for a descriptor.
_captured: set[Setup] = set()


def _mode(training: bool) -> Option:
    return Option.FWD_MODE_TRAINING if training else Option.FWD_MODE_INFERENCE


def _ready(handle: Any, network: Network) -> Setup:
    it = setup(handle, network)
    it.build()
    if gpu.is_capturing():
        _captured.add(it)
    return it


def _dense(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else dense(tensor) for tensor in tensors]


def _blanks(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.new_empty(tensor.shape) for tensor in tensors]


def _at(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def _sized(buffer: Tensor) -> tuple[int, int]:
    return buffer.nbytes, buffer.data_ptr()


def _forward(
    network: Network, training: bool, x: Tensor, h: Tensor, c: Any, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Any, Tensor]:
    """The outputs, the last h and c, and the reserve."""
    handle = gpu.handle_on(x.device)
    x, h, c = _dense(x, h, c)
    y = x.new_empty(network.steps, network.batch, network.ways * network.width)
    last_h, last_c = _blanks(h, c)
    with handle:
        it = _ready(handle, network)
        it.spoil_once("training" if training else "inference", y, last_h, last_c)
        space = it.space_of(weights)
        work, reserve = (x.new_empty(n, dtype=torch.uint8) for n in it.scratch_bytes(training))
        api.cudnnRNNForward(
            *(handle, it.rnn, _mode(training), None),
            *(it.x, x.data_ptr(), it.y, y.data_ptr()),
            *(it.h, *_at(h, last_h), it.c, *_at(c, last_c)),
            *(it.weight_bytes, space.data_ptr(), *_sized(work), *_sized(reserve)),
        )
    return y, last_h, last_c, reserve


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: Network, x: Tensor, h: Tensor, c: Any, *weights: Tensor) -> Any:
        y, last_h, last_c, reserve = _forward(network, True, x, h, c, weights)
        ctx.network = network
        ctx.save_for_backward(x, h, c, y, reserve, *weights)
        return y, last_h, last_c

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Any) -> Any:
        x, h, c, y, reserve, *weights = ctx.saved_tensors
        x, h, c, y, grad_y, grad_last_h, grad_last_c = _dense(x, h, c, y, *gradients)
        reserve = reserve.clone() if keeps_graph() else reserve  # cuDNN writes to it
        grad_x, grad_h, grad_c = _blanks(x, h, c)
        grad_weights: Sequence[Tensor | None] = [None] * len(weights)
        handle = gpu.handle_on(x.device)
        with handle:
            it = _ready(handle, ctx.network)
            it.spoil_once("backward", grad_x, grad_h, grad_c)
            space, work = it.space_of(weights), reserve.new_empty(it.scratch_bytes(True)[0])
            scratch = (*_sized(work), *_sized(reserve))
            api.cudnnRNNBackwardData_v8(
                *(handle, it.rnn, None),
                *(it.y, *_at(y, grad_y), it.x, grad_x.data_ptr()),
                *(it.h, *_at(h, grad_last_h, grad_h), it.c, *_at(c, grad_last_c, grad_c)),
                *(it.weight_bytes, space.data_ptr(), *scratch),
            )
            if any(ctx.needs_input_grad[4:]):  # from what the call above left in the reserve
                sums = it.new_space(x)
                api.cudnnRNNBackwardWeights_v8(
                    *(handle, it.rnn, Option.WGRAD_MODE_ADD, None),
                    *(it.x, x.data_ptr(), it.h, h.data_ptr(), it.y, y.data_ptr()),
                    *(it.weight_bytes, sums.data_ptr(), *scratch),
                )
                grad_weights = it.views(sums)
        return None, grad_x, grad_h, grad_c, *grad_weights


def run(
    network: Network, x: Tensor, h: Tensor, c: Tensor | None, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Any]:
    """The outputs, and the last h and c. The weights are in the order of `torch.lstm`."""
    states = (network.layers * network.ways, network.batch)
    expected = [
        (network.steps, network.batch, network.features),
        (*states, network.width),
        (*states, network.hidden) if network.cell == Cell.LSTM else None,
    ]
    if (given := [None if each is None else each.shape for each in (x, h, c)]) != expected:
        raise CudnnError(f"A recurrent layer for the shapes {expected} got {given}.")
    if torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (x, h, c, *weights)
    ):
        return _Differentiable.apply(network, x, h, c, *weights)
    return _forward(network, False, x, h, c, weights)[:3]
