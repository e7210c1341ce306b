"""Small models and checks that many tests share."""

import copy
import os
import platform
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import torchplan
from torchplan.common.trees import tensors_in
from torchplan.tuning import model_check

RELEASED = Path(__file__).with_name("released")


def assert_close(actual, expected, tolerance=1e-4):
    """Every tensor is plain, and within `tolerance` of the largest value that is expected of it."""
    pairs = list(zip(tensors_in(actual), tensors_in(expected), strict=True))
    assert pairs
    for got, wanted in pairs:
        assert type(got) in (torch.Tensor, nn.Parameter)
        assert got.shape == wanted.shape
        if wanted.numel():
            got, wanted = got.detach().double(), wanted.detach().double()
            assert (got - wanted).abs().max() <= tolerance * wanted.abs().max()


def gradients(model, *inputs):
    """Those of the inputs and the parameters, for a loss that weighs every output differently."""
    inputs = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    model.zero_grad()
    outputs = [each for each in tensors_in(model(*inputs)) if each.requires_grad]
    weights = [torch.arange(each.numel()).view(each.shape).cos() for each in outputs]
    sum((each * weight).sum() for each, weight in zip(outputs, weights, strict=True)).backward()
    return [each.grad for each in (*inputs, *model.parameters()) if each.grad is not None]


class Call(nn.Module):
    """A module around a function. Modules and tensors given by keyword become its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *arguments):
        return self.function(self, *arguments)


class Functional(nn.Module):
    def __init__(self, channels=8):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels, channels, 3, 3) / 8)

    def forward(self, x):
        return F.conv2d(x, self.weight, padding=1)


class Block(nn.Module):
    def __init__(self, channels=8):
        super().__init__()
        self.conv1, self.conv2 = conv(channels), conv(channels)
        self.norm = nn.BatchNorm2d(channels)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return F.relu(self.conv2(F.relu(self.norm(self.conv1(x)))) + x)


def conv(channels=8, **options):
    return nn.Conv2d(channels, channels, 3, padding=1, **options)


def image(channels=8, side=12, batch=2):
    return torch.randn(batch, channels, side, side)


def small_cnn():
    return nn.Sequential(conv(), nn.ReLU(), nn.MaxPool2d(2), Block(), Functional()).eval()


def pinned(model, candidate="winograd", layers="*", **options):
    """The model, pinned, and a stock copy of it."""
    stock = copy.deepcopy(model)
    torchplan.pin(model, layers, candidate, **options)
    return model, stock


def tune_regardless(model, *examples, **options):
    """Tunes as if the whole model always gained, so that no test depends on the clock."""
    gain = model_check.Comparison(2.0, 1.0)
    with mock.patch.object(model_check, "time_against_stock", return_value=gain):
        return torchplan.tune(model, *examples, **options)


def holding(model, *examples, candidate="direct"):
    """The model on our kernels with results held where they can be, and a stock copy of it."""
    model, stock = pinned(model.eval(), candidate, op="conv2d")
    tune_regardless(model, *examples)
    return model, stock


def rows(model, *examples, **options):
    return torchplan.explain(model, *examples, advice=False, **options).to_dict()["rows"]


def ran(model, *examples, **options):
    """What ran, by layer and direction."""
    return {
        (row["layer"], row["direction"]): row["ran"] for row in rows(model, *examples, **options)
    }


def candidates(row):
    return {each["name"]: each for each in row["candidates"]}


def python(code, *arguments, **environment):
    """The output of a fresh interpreter, in which this module can be imported."""
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def why_the_package_cannot_run():
    """The one in RELEASED."""
    if not torch.__version__.startswith("2.14."):
        return f"it holds machine code for torch 2.14, and this is {torch.__version__}"
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "it holds machine code for Linux on x86-64"
    if [int(it) for it in platform.libc_ver()[1].split(".") if it] < [2, 35]:
        return "it needs the C and C++ libraries of a system with glibc 2.35 or later"
    if not {"avx2", "fma", "f16c"} <= set(Path("/proc/cpuinfo").read_text().split()):
        return "it holds machine code for AVX2"
    return ""
