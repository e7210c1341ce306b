"""The operators under torch.ops.torchplan. What stands behind each is imported at its first use.

`call` is a Call as JSON. `layer` is the handle of the layer whose plan picks the candidate, or None
if the call names one. cpp/src/operators.cpp defines those of packages in the same words.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("torchplan", "DEF")


def _lazy(module: str, name: str) -> Callable[..., Any]:
    @functools.cache
    def load() -> Any:
        return getattr(importlib.import_module(f"torchplan.compiling.{module}"), name)

    return lambda *arguments, **keywords: load()(*arguments, **keywords)


def _define(schema: str, module: str, differentiable: bool, any_strides: bool = True) -> Any:
    overload = schema.partition("(")[0]
    name, (packet, _, variant) = overload.replace(".", "_"), overload.partition(".")
    strides = torch.Tag.flexible_layout if any_strides else torch.Tag.needs_exact_strides
    # A CUDA graph would replay a launch without the check that its packed weights are fresh.
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe, strides))
    _library.impl(overload, _lazy(module, name), "CompositeExplicitAutograd")
    operator = getattr(getattr(torch.ops.torchplan, packet), variant or "default")
    torch.library.register_fake(operator, _lazy(module, f"fake_{name}"), lib=_library)
    if differentiable:
        backward, save = _lazy(module, f"differentiate_{name}"), _lazy(module, f"save_{name}")
        torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)
    return operator


forward = _define(
    "forward(Tensor input, Tensor? second, Tensor? third, Tensor? layer, str call) -> Tensor[]",
    "directions",
    differentiable=True,
)
gradient = _define(
    "gradient(Tensor grad, Tensor? second, Tensor? third, SymInt[] sizes, Tensor? layer, str call)"
    " -> Tensor",
    "directions",
    differentiable=True,
)
joint = _define(
    "joint(Tensor[] tensors, Tensor? seed, Tensor? layer, str call) -> Tensor[]",
    "forward_backward",
    differentiable=True,
    any_strides=False,
)
joint_gradient = _define(
    "joint_gradient(Tensor[] grads, Tensor[] tensors, Tensor? seed, Tensor? layer, str call)"
    " -> Tensor[]",
    "forward_backward",
    differentiable=False,
    any_strides=False,
)
chain = _define(
    "chain(Tensor[] tensors, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? layer,"
    " str call) -> Tensor",
    "chains",
    differentiable=False,
)
admit = _define("admit(Tensor input, str terms) -> Tensor", "input_check", differentiable=False)
admit_all = _define(
    "admit.all(Tensor[] inputs, str terms) -> Tensor[]", "input_check", differentiable=False
)
program = _define(
    "program(Tensor[] inputs, SymInt[] numbers, SymInt[] results, Tensor bundle) -> Tensor[]",
    "programs",
    differentiable=False,
    any_strides=False,
)
