"""Models that train as graphs on our kernels, without the time that tuning takes."""

import copy
from unittest import mock

import torch
from support import assert_close, gradients
from torch import nn

import torchplan
from torchplan.attaching import installation
from torchplan.runtime.layer import Layer


def as_graphs(model, convolutions="direct.pixels"):
    """The model and a stock copy. Batch norms and layer norms get weights that matter."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm | nn.LayerNorm | nn.RMSNorm):
            for each in module.parameters():
                nn.init.uniform_(each, 0.5, 1.5)
    stock = copy.deepcopy(model)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            torchplan.pin(model, name, "gemm.rows")
        elif isinstance(module, nn.modules.conv._ConvNd):
            alone = module.groups == module.in_channels == module.out_channels
            torchplan.pin(model, name, "depthwise" if alone else convolutions)
    with mock.patch.object(Layer, "wants_training_graph", lambda _: True):
        installation.install(model, installation.layers_of(model))
    return model, stock


def step(model, *inputs, seed=1):
    """The gradients, the running statistics, and the next random number."""
    torch.manual_seed(seed)
    found = [it.clone() for it in gradients(model, *inputs)]
    return found, [it.clone() for it in model.buffers()], torch.rand(1)


def assert_same_step(model, stock, *inputs, tolerance=1e-4):
    """A gradient that is nearly zero is judged beside the largest."""
    (ours, *our_state), (theirs, *state) = step(model, *inputs), step(stock, *inputs)
    assert [it.stride() for it in ours] == [it.stride() for it in theirs]
    largest = max(it.abs().max() for it in theirs)
    for got, wanted in zip(ours, theirs, strict=True):
        assert (got - wanted).abs().max() <= tolerance * max(wanted.abs().max(), largest / 10)
    assert_close(our_state, state)
