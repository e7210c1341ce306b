"""Models with fused chains, and ways to see what ran in them."""

import copy
from unittest import mock

import pytest
import torch
from support import Call, assert_close, conv, image, tune_regardless
from torch import nn

import torchplan
from torchplan.common.trees import tensors_in
from torchplan.graph.program import Program

MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])

_ARITHMETIC = """
    add batch_norm cat convolution gelu hardswish hardtanh leaky_relu linear mul relu relu6 silu
    sigmoid hardsigmoid mean layer_norm upsample_nearest2d upsample_bilinear2d
"""


def norm(channels=8, kind=nn.BatchNorm2d, **options):
    """One that is far from the identity."""
    module = kind(channels, **options)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    module.running_mean.normal_()
    return module


def fused(model, *examples, candidate="direct.pixels"):
    """The model, tuned on our kernels, and a stock copy of it."""
    stock = copy.deepcopy(model.eval())
    kinds = {type(each) for each in model.modules()}
    if kinds & {nn.Conv2d, nn.ConvTranspose2d}:
        torchplan.pin(model, "*", candidate, op="conv")
    if nn.Linear in kinds:
        torchplan.pin(model, "*", "gemm.rows", op="linear")
    tune_regardless(model, *examples)
    return model, stock


def left_to_aten(model, *inputs):
    """The operators that ATen still runs in a warm call, of those that our kernels can do."""
    with torch.no_grad():
        model(*inputs)
        with torch.autograd.profiler.profile() as profile:
            model(*inputs)
    names = {event.name.removeprefix("aten::").rstrip("_") for event in profile.function_events}
    return names & set(_ARITHMETIC.split())


def assert_like_stock(model, stock, *inputs, mode=torch.no_grad):
    """In a first call, which captures and lowers, and in one that finds all that done."""
    for _ in range(2):
        with mode():
            actual, expected = (each(*(x.clone() for x in inputs)) for each in (model, stock))
        assert_close(actual, expected)
        assert _strides(actual) == _strides(expected)


def captured(model):
    """The model with fusion pinned, which needs no tuning, and a stock copy of it."""
    stock = copy.deepcopy(model.eval())
    torchplan.pin(model, "*", "fused")
    return model, stock


def graphs(model, *examples):
    """What `explain` says of each module that could be a graph."""
    return {it["layer"]: it for it in torchplan.explain(model, *examples).to_dict()["graphs"]}


def instructions(model, *inputs):
    """What each instruction of a warm call is for."""
    names = []

    def run(self, *arguments, original=Program.run, **keywords):
        names.extend("+".join(work.name for work in each) for each in self.work)
        return original(self, *arguments, **keywords)

    with torch.no_grad():
        model(*inputs)
        with mock.patch.object(Program, "run", run):
            model(*inputs)
    return names


def _strides(result):
    return [
        [stride for size, stride in zip(each.shape, each.stride(), strict=True) if size > 1]
        for each in tensors_in(result)
    ]


def residual_block(self, x):
    x = self.stem(x)
    if self.instead:
        return self.instead(self, x)
    return self.last(self.act(self.norm(self.conv(x)) + x))


def hand_written():
    """Once it is tuned, `instead` can take a branch that tuning never saw."""
    parts = {"stem": conv(), "conv": conv(), "norm": norm(), "act": nn.ReLU(), "last": conv()}
    return fused(Call(residual_block, instead=None, **parts), image())


def sequential():
    inner = nn.Sequential(conv(), norm(), nn.LeakyReLU(0.2, inplace=True))
    return fused(nn.Sequential(conv(), inner, conv(), nn.Hardtanh(), conv()), image())
