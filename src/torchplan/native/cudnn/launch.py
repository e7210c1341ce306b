"""Launcher: runs one engine on torch's tensors, memory and stream."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from torchplan.common.shapes import Layout, Shape
from torchplan.common.units import format_size
from torchplan.native.cudnn import engines, gpu
from torchplan.native.cudnn.constants import Attr, Kind, Type
from torchplan.native.cudnn.engines import ALIGNMENT, ROLES, UIDS, Config, Convolution
from torchplan.native.cudnn.library import CudnnError, api
from torchplan.native.layout import is_dense, strides_of

_Three = ctypes.c_void_p * 3

# A CUDA graph goes on launching a plan's kernel, which may have been compiled for that plan.
_captured: set[engines.ExecutionPlan] = set()


def dense(tensor: Tensor, layout: Layout = "contiguous") -> Tensor:
    """The tensor if its memory is as cuDNN has been promised, or else a copy that is."""
    if is_dense(tensor, layout) and not tensor.data_ptr() % ALIGNMENT and not tensor.is_neg():
        return tensor
    shape = tuple(tensor.shape)
    return tensor.new_empty_strided(shape, strides_of(shape, layout)).copy_(tensor.detach())


class Launcher:
    """Takes the two operands in the order x, w, y, with any strides, on any GPU and thread.

    With `one_row`, they and the result lack the third axis of the convolution's tensors.
    """

    def __init__(
        self, convolution: Convolution, config: Config, workspace: int, one_row: bool
    ) -> None:
        self._convolution, self._config, self._workspace = convolution, config, workspace
        order = [*(role for role in ROLES if role != convolution.result), convolution.result]
        shapes: list[Shape] = [getattr(convolution, role) for role in order]
        *operands, self._shape = (s[:2] + s[3:] if one_row else s for s in shapes)
        self._strides = strides_of(self._shape, convolution.layout)
        self._dtype = getattr(torch, convolution.dtype)
        self._expected = (*operands, self._dtype, self._dtype)
        self._uids = (ctypes.c_int64 * 3)(*(UIDS[role] for role in order))
        self._plans: dict[gpu.Target, engines.ExecutionPlan] = {}
        self._has_run = False

    def plan_on(self, target: gpu.Target) -> engines.ExecutionPlan:
        """Call it inside `with target`."""
        plan = engines.execution_plan(target, self._convolution, self._config)
        if plan.workspace > self._workspace:
            raise CudnnError(
                f"On this GPU the engine needs {format_size(plan.workspace)} of workspace, and "
                f"{format_size(self._workspace)} was planned. Make it the current device "
                "(torch.cuda.device) and tune again."
            )
        self._plans[target] = plan
        return plan

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        given, device = (first.shape, second.shape, first.dtype, second.dtype), first.device
        if given != self._expected or second.device != device:
            raise CudnnError(f"An engine for {self._expected} on one device got {given}.")
        layout, handle = self._convolution.layout, gpu.handle_on(device)
        first, second = dense(first, layout), dense(second, layout)
        result = first.new_empty_strided(self._shape, self._strides)
        if not self._has_run:
            # This is the run that is checked, and the memory may still hold a rival's answer.
            result.fill_(torch.nan)
        with handle:
            plan = self._plans.get(handle) or self.plan_on(handle)
            if gpu.is_capturing():
                _captured.add(plan)
            # It can be freed at once: the allocator reuses memory in the order of its stream.
            scratch = first.new_empty(plan.workspace, dtype=torch.uint8) if plan.workspace else None
            pointers = _Three(first.data_ptr(), second.data_ptr(), result.data_ptr())
            _execute(
                handle, plan, self._uids, pointers, 0 if scratch is None else scratch.data_ptr()
            )
        self._has_run = True
        return result


def _execute(
    handle: Any, plan: engines.ExecutionPlan, uids: Any, pointers: Any, scratch: int
) -> None:
    """A finalised pack cannot change, so each launch makes one. Descriptor would be too slow."""
    pack, workspace = ctypes.c_void_p(), ctypes.byref(ctypes.c_void_p(scratch))
    api.cudnnBackendCreateDescriptor(Kind.VARIANT_PACK_DESCRIPTOR, ctypes.byref(pack))
    try:
        put = api.cudnnBackendSetAttribute
        put(pack, Attr.VARIANT_PACK_UNIQUE_IDS, Type.INT64, 3, uids)
        put(pack, Attr.VARIANT_PACK_DATA_POINTERS, Type.VOID_PTR, 3, pointers)
        put(pack, Attr.VARIANT_PACK_WORKSPACE, Type.VOID_PTR, 1, workspace)
        api.cudnnBackendFinalize(pack)
        api.cudnnBackendExecute(handle, plan.descriptor, pack)
    finally:
        api.cudnnBackendDestroyDescriptor(pack)
