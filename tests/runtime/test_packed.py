"""Packed weights never go stale."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import Call, assert_close, conv, holding, image, pinned
from torch import nn
from torch.nn.utils import parametrizations

import torchplan
from torchplan.native.conv import NativeConv
from torchplan.native.memory import sampled_elements

CHANNELS = 64  # enough that the weights are sampled and not read in full


def stepping(optimizer, **options):
    def step(model):
        model.weight.grad = torch.zeros_like(model.weight)
        model.weight.grad[5, 7, 1, 1] = 1  # too sparse for a sample to notice
        optimizer([model.weight], lr=0.5, **options).step()

    return step


def sparsely(write):
    return lambda model: write(model).__setitem__((5, 7, 1, 1), 3.0)


def other_state(model):
    return {key: value.flip(0) for key, value in model.state_dict().items()}


def set_data(make):
    return lambda model: setattr(model.weight, "data", make(model.weight.data))


CHANGES = {
    "SGD": stepping(torch.optim.SGD, foreach=False),
    "foreach Adam": stepping(torch.optim.Adam, foreach=True),
    **{
        f"fused {kind.__name__}": stepping(kind, fused=True)
        for kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)
    },
    "load_state_dict": lambda model: model.load_state_dict(other_state(model)),
    "assign": lambda model: model.load_state_dict(other_state(model), assign=True),
    "init": lambda model: nn.init.normal_(model.weight),
    "one element through detach": sparsely(lambda model: model.weight.detach()),
    "new data": set_data(lambda data: data * 2),
    "transposed data": set_data(lambda data: data.transpose(2, 3)),
    "to": lambda model: model.to(torch.bfloat16).to(torch.float32),
    "channels_last": lambda model: model.to(memory_format=torch.channels_last).weight.data.neg_(),
    "vector_to_parameters": lambda model: nn.utils.vector_to_parameters(
        torch.randn(sum(each.numel() for each in model.parameters())), model.parameters()
    ),
    "data.copy_": lambda model: model.weight.data.copy_(torch.randn_like(model.weight)),
    "numpy": lambda model: model.weight.detach().numpy().__imul__(2),
    "a filter zeroed": lambda model: model.weight.data[37].zero_(),
    "an input channel zeroed": lambda model: model.weight.data[:, 41].zero_(),
    "pruned": lambda model: model.weight.data.mul_(model.weight.data.abs() > 0.01),
    "clipped": lambda model: model.weight.data.clamp_(
        max=model.weight.data.flatten().topk(9)[0][-1] / 1.01
    ),
    "bias": lambda model: model.bias.data[3].add_(5),
}


@pytest.mark.parametrize("candidate", ["winograd", "onednn.prepacked"])
@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_is_noticed(candidate, change):
    model, _ = pinned(conv(CHANNELS).eval(), candidate)
    x = image(CHANNELS, 6)
    before = model(x)
    CHANGES[change](model)
    expected = F.conv2d(x, model.weight, model.bias, padding=1)
    assert (expected - before).abs().max() > 2e-4 * expected.abs().max()
    assert_close(model(x), expected)


@torch.no_grad()
def test_weights_in_a_flat_buffer():
    model, _ = pinned(conv(CHANNELS, bias=False).eval())
    flat, x = torch.randn(model.weight.numel()), image(CHANNELS, 6)
    model.weight.data = flat.view_as(model.weight)
    before = model(x)
    flat.neg_()
    assert_close(model(x), -before)


def test_inference_tensors():
    with torch.inference_mode():
        model, _ = pinned(conv(CHANNELS, bias=False).eval())
        x = image(CHANNELS, 6)
        before = model(x)
        model.weight.neg_()
        assert_close(model(x), -before)


@torch.no_grad()
def test_running_statistics_after_a_training_call():
    x = image()
    model, stock = holding(nn.Sequential(conv(), nn.BatchNorm2d(8), nn.ReLU(), conv()), x)
    for each in (model, stock):
        each(x)
        each.train()(3 * x + 1)
    assert_close(model.eval()(x), stock.eval()(x))


@given(data=st.data())
def test_every_filter_and_input_channel_that_is_not_zero_has_a_witness(data):
    groups, filters, channels = (data.draw(st.integers(1, most)) for most in (3, 70, 70))
    weight = torch.randn(groups * filters, channels, 3, 3)
    weight *= torch.rand_like(weight) < data.draw(st.sampled_from([1, 0.5, 0.01]))
    if data.draw(st.booleans()):
        weight = weight.contiguous(memory_format=torch.channels_last)
    watched = torch.zeros_like(weight)
    watched.as_strided((weight.numel(),), (1,))[sampled_elements(weight, groups)] = 1
    for axes in ((2, 3), (1, 3)):
        values, seen = (
            each.reshape(groups, filters, channels, 9) for each in (weight, weight * watched)
        )
        assert torch.equal(values.abs().sum(axes) > 0, seen.abs().sum(axes) > 0)


@pytest.mark.parametrize("remedy", ["refresh", "full"])
@torch.no_grad()
def test_the_remedies_for_a_sparse_write_through_data(remedy):
    model, _ = pinned(conv(CHANNELS).eval())
    x = image(CHANNELS, 6)
    if remedy == "full":
        torchplan.tune(model, x, weight_check="full")
    model(x)
    model.weight.data[5, 7, 1, 1] = 3
    if remedy == "refresh":
        torchplan.refresh(model)
    assert_close(model(x), F.conv2d(x, model.weight, model.bias, padding=1))


@pytest.fixture
def packings(monkeypatch):
    calls, pack = [], NativeConv.pack
    monkeypatch.setattr(NativeConv, "pack", lambda *given: calls.append(1) or pack(*given))
    return calls


@torch.no_grad()
def test_weights_are_packed_once_for_all_calls_and_sizes(packings):
    model, _ = pinned(conv(CHANNELS).eval())
    for side in (6, 6, 9, 6):
        model(image(CHANNELS, side))
    assert len(packings) == 1


@torch.no_grad()
def test_computed_weights_never_meet_an_old_packing():
    def standardised(self, x):
        return F.conv2d(x, self.weight / self.weight.std())

    normed = parametrizations.weight_norm(conv(CHANNELS))
    x = image(CHANNELS, 6)
    for model in (normed, Call(standardised, weight=torch.randn(CHANNELS, CHANNELS, 3, 3))):
        stock = copy.deepcopy(model)
        torchplan.pin(model.eval(), "*", "winograd")
        for step in range(20):
            for each in (model, stock):
                list(each.parameters())[-1].data[step, 7, 1, 1] += 3
            assert_close(model(x), stock(x))


@torch.no_grad()
def test_replaced_weights_are_let_go():
    model, _ = pinned(conv(CHANNELS).eval())
    layer = torchplan.attaching.attach.dispatcher_of(model).layer
    model(image(CHANNELS, 6))
    one = layer.packed.nbytes()
    for _ in range(5):
        model.weight = nn.Parameter(model.weight.clone())
        model(image(CHANNELS, 6))
    assert layer.packed.nbytes() == one > 0


@torch.inference_mode()
def test_a_weight_with_no_version_is_read_in_full():
    model, stock = pinned(conv(64).eval())
    model(x := image(64))
    for number in range(8):
        stock.weight[3 + number, 5, 1, 1] = 7
        model.load_state_dict(stock.state_dict())
        assert_close(model(x), stock(x))
