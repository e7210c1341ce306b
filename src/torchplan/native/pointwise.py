"""Pointwise steps and concatenation, on float32 images that are channels_last."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchplan.native import extension

Step = Any  # csrc/step.h's Step
Part = tuple[int, int]  # the address and the channel count of an image

# csrc/core.h's Activation
CLAMP, LEAKY_RELU, HARDSWISH, SILU, GELU, GELU_TANH, SIGMOID, HARDSIGMOID, BFLOAT, HALF = range(10)

# What each is in torch, given `low` and `high`.
IN_TORCH: dict[int, Callable[..., Tensor]] = {
    CLAMP: F.hardtanh,
    LEAKY_RELU: lambda x, slope, _: F.leaky_relu(x, slope),
    HARDSWISH: lambda x, *_: F.hardswish(x),
    SILU: lambda x, *_: F.silu(x),
    GELU: lambda x, *_: F.gelu(x),
    GELU_TANH: lambda x, *_: F.gelu(x, approximate="tanh"),
    SIGMOID: lambda x, *_: x.sigmoid(),
    HARDSIGMOID: lambda x, *_: F.hardsigmoid(x),
    BFLOAT: lambda x, *_: x.bfloat16().float(),
    HALF: lambda x, *_: x.half().float(),
}


class Activation(NamedTuple):
    name: str
    kind: int
    low: float = 0.0  # or the slope
    high: float = 0.0


ACTIVATIONS = {
    each.name: each
    for each in (
        Activation("relu", CLAMP, 0.0, float("inf")),
        Activation("relu6", CLAMP, 0.0, 6.0),
        Activation("hardtanh", CLAMP, -1.0, 1.0),
        Activation("leaky_relu", LEAKY_RELU, 0.01),
        Activation("hardswish", HARDSWISH),
        Activation("silu", SILU),
        Activation("gelu", GELU),
        Activation("gelu_tanh", GELU_TANH),
        Activation("sigmoid", SIGMOID),
        Activation("hardsigmoid", HARDSIGMOID),
        Activation("round_bfloat16", BFLOAT),
        Activation("round_float16", HALF),
    )
}
ROUNDINGS = {torch.bfloat16: "round_bfloat16", torch.float16: "round_float16"}
IDENTITY = Activation("", CLAMP, -float("inf"), float("inf"))
AFFINES = ("batch_norm", "scale", "shift")  # by a number, or by one for each channel


FILLS = {"reflect": 0, "replicate": 1, "circular": 2}  # csrc/core.h's Fill


def is_chain(names: tuple[str, ...]) -> bool:
    """Whether one kernel can do these calls after a convolution, in this order."""
    ends = [*itertools.dropwhile(AFFINES.__contains__, names)]
    activations = [name for name in ends if name != "add"]
    return ends.count("add") <= 1 and len(activations) <= 1 and {*activations} <= {*ACTIVATIONS}


def new_step(channels: int, bias: Tensor | None = None) -> Step:
    """It copies the bias, which the caller has checked."""
    if bias is None:
        return extension.core.Step(channels, 0)
    bias = bias.resolve_neg().contiguous()
    return extension.core.Step(channels, bias.data_ptr())


def hardtanh(low: Any, high: Any) -> Activation | None:
    if isinstance(low, Tensor) or isinstance(high, Tensor) or not low <= high:
        return None
    name = {(0, 6): "relu6", (0, float("inf")): "relu"}.get((low, high), "hardtanh")
    return Activation(name, CLAMP, low, high)


def leaky_relu(slope: Any) -> Activation | None:
    return None if isinstance(slope, Tensor) else Activation("leaky_relu", LEAKY_RELU, slope)


def gelu(approximate: str) -> Activation | None:
    return ACTIVATIONS.get({"none": "gelu", "tanh": "gelu_tanh"}.get(approximate, ""))


def gather(
    parts: list[Part], step: Step | None, residual: int, result: Tensor, pixels: int
) -> Tensor:
    """Fills `result` with the parts side by side, after `step` with its residual, if any."""
    threads = torch.get_num_threads()
    extension.kernels.gather(parts, step, residual, result.data_ptr(), pixels, threads)
    return result
