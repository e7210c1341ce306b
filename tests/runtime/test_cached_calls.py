"""A layer that is changed, or called differently, after its first call does what stock does."""

import copy

import pytest
import torch
from fusing import assert_like_stock
from support import assert_close, conv, image
from torch.utils.flop_counter import FlopCounterMode

import torchplan
from torchplan.runtime import dispatcher


@pytest.fixture
def warm():
    stock = conv().eval()
    torchplan.pin(layer := copy.deepcopy(stock), "*", "direct")
    assert_like_stock(layer, stock, image())
    return layer, stock


@torch.no_grad()
def test_a_warm_layer_finds_no_route_again(warm, monkeypatch):
    monkeypatch.setattr(dispatcher, "make_cached_call", None)
    assert_close(*(each(torch.ones(image().shape)) for each in warm))


@pytest.mark.parametrize(
    "change",
    [
        lambda it: setattr(it, "stride", (2, 1)),
        lambda it: setattr(it, "padding_mode", "reflect"),
        lambda it: setattr(it, "bias", None),
        lambda it: setattr(it, "_conv_forward", torch.conv2d),
        lambda it: setattr(it.weight, "data", it.weight.data[:, :, :2]),
        lambda it: it.weight.data.neg_(),
        lambda it: it.to(memory_format=torch.channels_last),
    ],
)
def test_a_changed_layer(change, warm):
    for each in warm:
        change(each)
    assert_like_stock(*warm, image())


@pytest.mark.parametrize(
    "vary",
    [
        lambda x: x[:1],
        lambda x: x[0],
        lambda x: x.mT,
        lambda x: x.contiguous(memory_format=torch.channels_last),
    ],
)
def test_another_input(vary, warm):
    assert_like_stock(*warm, vary(image()))


@pytest.mark.parametrize("spoil", [torch.Tensor.double, torch.Tensor.to_sparse, lambda x: x[:, 1:]])
@pytest.mark.filterwarnings("ignore:Pins do not hold")
@torch.no_grad()
def test_what_stock_rejects_is_rejected(spoil, warm):
    with pytest.raises((RuntimeError, NotImplementedError)):
        warm[0](spoil(image()))


def test_gradients_autocast_and_modes(warm):
    layer, x = warm[0], image()
    assert layer(x).requires_grad
    with (
        torch.no_grad(),
        torch.autocast("cpu"),
        pytest.raises(torchplan.RuleError, match="float32"),
    ):
        layer(x)
    with (
        torch.no_grad(),
        FlopCounterMode(display=False) as counter,
        pytest.warns(torchplan.FallbackWarning),
    ):
        layer(x)
    assert counter.get_total_flops() > 0
