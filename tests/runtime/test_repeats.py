"""A repeated call skips the dispatcher, and must still see all that the dispatcher would."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, conv, image
from torch import nn
from torch.autograd import forward_ad

import torchplan
from torchplan.runtime.dispatcher import Dispatcher

pytestmark = pytest.mark.native

CHANGES = {
    "stride": lambda it: setattr(it, "stride", (2, 2)),
    "padding mode": lambda it: setattr(it, "padding_mode", "reflect"),
    "weight": lambda it: (
        setattr(it, "weight", nn.Parameter(it.weight[:4] * 2)) or setattr(it, "bias", None)
    ),
    "data": lambda it: setattr(it.weight, "data", it.weight[..., :1].clone()),
    "values": lambda it: it.weight.mul_(2),
    "method": lambda it: setattr(it, "_conv_forward", lambda x, *_: x),
    "parametrization": lambda it: nn.utils.parametrize.register_parametrization(
        it, "weight", nn.Tanh()
    ),
}


@pytest.fixture
def pair():
    stock = conv().eval()
    torchplan.pin(model := copy.deepcopy(stock), "*", "direct")
    return model, stock


@torch.no_grad()
def test_it_skips_the_router(pair, monkeypatch):
    (model, stock), inputs = pair, [image(), image(side=5)]
    [*map(model, inputs)]
    monkeypatch.setattr(Dispatcher, "dispatch", None)
    assert_close([*map(model, inputs)], [*map(stock, inputs)])


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@torch.no_grad()
def test_a_changed_module(pair, change):
    pair[0](x := image())
    for each in pair:
        change(each)
    assert_close(*(each(x) for each in pair))


def test_gradients_turned_on_and_weights_thawed(pair):
    (model, _), x = pair, image()
    with torch.no_grad():
        model(x)
    assert model(x).requires_grad
    assert not model.requires_grad_(False)(x).requires_grad
    assert model.requires_grad_(True)(x).requires_grad


@pytest.mark.filterwarnings("ignore::torchplan.FallbackWarning")
@pytest.mark.parametrize("context", [forward_ad.dual_level, torch.overrides.BaseTorchFunctionMode])
@torch.no_grad()
def test_whatever_must_see_the_real_operator_does(pair, context, native_calls):
    pair[0](x := image())
    native_calls.clear()
    with context():
        pair[0](x)
    assert not native_calls


@torch.no_grad()
def test_autocast_a_patch_and_a_new_plan(pair, monkeypatch, native_calls):
    model, x = pair[0], image()
    model(x)
    with torch.autocast("cpu"), pytest.raises(torchplan.RuleError, match="bfloat16"):
        model(x)
    model(x)
    with monkeypatch.context() as patch:
        patch.setattr(F, "conv2d", lambda x, *_: x)
        assert model(x) is x
    model(x)
    torchplan.pin(model, "*", "aten.im2col")
    native_calls.clear()
    model(x)
    assert not native_calls


@torch.no_grad()
def test_deleting_the_model_frees_its_weights_at_once():
    torchplan.pin(model := conv().eval(), "*", "direct")
    model(image()), model(image())
    weight = weakref.ref(model.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
