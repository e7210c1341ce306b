"""Models in 16 bits as programs, which round where stock does."""

import pytest
import torch
import torch.nn.functional as F
from fusing import assert_like_stock, captured, graphs, instructions
from graph.test_transformers import CACHE, bert, llama, tokens
from support import Call, assert_close, rows, tune_regardless
from torch import nn

import torchplan

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def whole_numbers(dtype, inputs=8, outputs=8):
    """Its sums are exact in float32, in any order."""
    layer = nn.Linear(inputs, outputs, dtype=dtype)
    for weight in layer.parameters():
        weight.copy_(torch.randint(-30, 30, weight.shape))
    return layer


def test_every_float_is_rounded_as_torch_rounds_it(dtype):
    def forward(m, x, y):
        return m.layer(y), x.to(dtype).float() * 2

    model, stock = captured(Call(forward, layer=whole_numbers(dtype)))
    ends = torch.tensor([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    bits = (torch.arange(-(2**15), 2**15)[:, None] << 16) + ends
    inputs = (bits.int().view(torch.float32), torch.ones(2, 8, dtype=dtype))
    actual, expected = (it(*inputs)[1] for it in (model, stock))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert any("rounded" in it for it in instructions(model, *inputs))


def test_each_step_is_rounded_so_the_bits_are_stocks(dtype):
    def forward(m, x):
        y = m.first(x)
        low, high = (y + x).chunk(2, -1)
        z = torch.cat((-high, low * m.scale), -1) * y / 7
        return z, z[:, 1:].T, y.float() + 0.001, F.dropout(y, 0.5, False).cumsum(0) - y

    scale = nn.Parameter(torch.rand(4, dtype=dtype) / 64)
    model, stock = captured(Call(forward, first=whole_numbers(dtype), scale=scale))
    for count in (5, 300, 1):
        x = torch.randint(-30, 30, (count, 8)).to(dtype)
        actual, expected = model(x), stock(x)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=count > 1)
    assert actual[0].untyped_storage().data_ptr() == actual[1].untyped_storage().data_ptr()
    assert "linear" in instructions(model, x)


def test_writes_reach_the_tensors_that_stock_writes_to(dtype):
    def forward(m, x):
        y = m.first(x)
        before = y * 2
        y[:, :3] += 1
        x.mul_(2)
        return before, y + x

    model, stock = captured(Call(forward, first=whole_numbers(dtype)))
    assert_like_stock(model, stock, torch.randint(-30, 30, (5, 8)).to(dtype))


def test_changed_weights_are_followed(dtype):
    models = captured(nn.Sequential(whole_numbers(dtype, 256, 256), nn.ReLU()))
    x = torch.randint(-2, 2, (3, 256)).to(dtype)
    for change in (
        lambda it: None,
        lambda it: it.weight.data[7].neg_(),
        lambda it: it.bias.add_(64),
    ):
        for each in models:
            change(each[0])
        assert torch.equal(*(each(x) for each in models))


@pytest.mark.parametrize("make", [llama, bert])
def test_a_transformer_is_one_program(dtype, make):
    model, stock = captured(make().to(dtype))
    batch = tokens(2, 9)
    actual, expected = model(**batch), stock(**batch)
    assert_close(actual[0], expected[0], 2e-2 if dtype is torch.bfloat16 else 4e-3)
    assert graphs(model, batch)[""]["native_calls"] == 1
    if make is llama:
        caches = [it.past_key_values for it in (actual, expected)]
        assert {it.keys.dtype for it in caches[0].layers} == {dtype}
        ids = torch.randint(50, (2, 1))
        steps = (it(ids, **{CACHE: own})[0] for it, own in zip((model, stock), caches, strict=True))
        assert_close(*steps, 2e-2 if dtype is torch.bfloat16 else 4e-3)


def test_a_plan_has_choices_for_running_layer_by_layer_too(dtype):
    model = nn.Sequential(whole_numbers(dtype, 256, 256), nn.ReLU()).eval()
    x = torch.randint(-2, 2, (64, 256)).to(dtype)
    torchplan.require(model, "*", exclude=["torch", "aten", "onednn", "mkl", "upcast"])
    outcome = tune_regardless(model, x).outcome
    assert 1 <= outcome.packed / model[0].weight.nbytes < 2.1
    assert instructions(model, x) == ["linear", "relu"]
    with model[0].register_forward_hook(lambda *_: None):
        (row,) = rows(model, x)
    assert str(dtype).removeprefix("torch.") in row["problem"] and row["candidates"]


def test_a_pin_holds_for_the_type_that_it_was_made_for(dtype):
    model, stock = captured(nn.Sequential(whole_numbers(dtype), nn.ReLU(), whole_numbers(dtype)))
    torchplan.pin(model, "0", "upcast.torch")
    x = torch.randint(-2, 2, (3, 8)).to(dtype)
    assert_like_stock(model, stock, x)
    assert rows(model, x)[0]["ran"] == "upcast.torch"


def _after_a_write(m, x, alias):
    y = m.layer(x)
    alias.add_(1)
    return y + x


def _after_batch_norm(m, x, _):
    y = m.layer(x) + m.mean
    F.batch_norm(x, m.mean, m.variance, training=True)
    return y, x + m.mean


def _after_setting_data(m, x, _):
    y, before = m.layer(x), x * 2
    x.data = x * 3
    return y, before, x + 1


_CORNERS = {
    "tuple": lambda m, x, _: m.layer(x).tensor_split(2, -1)[0] * 2,
    "number": lambda m, x, _: (m.layer(x) * 0 + 0.1 - 0.1, 0.485 - x / 64, x.add(x, alpha=0.1)),
    "quotient": lambda m, x, _: (m.layer(x).div(0.1, rounding_mode="trunc"), 1e-3 / (x * 1e-6)),
    "expanded": lambda m, x, _: x[0].expand_as(x) + m.layer(x).t(),
    "zero": lambda m, x, _: 1 / -m.layer(x).relu(),
    "alias": _after_a_write,
    "batch norm": _after_batch_norm,
    "data": _after_setting_data,
}


@pytest.mark.parametrize("corner", _CORNERS)
def test_corners_give_stocks_bits_and_strides(dtype, corner):
    model = Call(_CORNERS[corner], layer=whole_numbers(dtype))
    for name in ("mean", "variance"):
        model.register_buffer(name, torch.ones(8, dtype=dtype))
    models, x = captured(model), torch.randint(1, 30, (8, 8)).to(dtype)
    for shared in (False, True):
        inputs = [x.clone() for _ in models]
        pairs = zip(models, inputs, strict=True)
        results = (it(own, own[:] if shared else own.clone()) for it, own in pairs)
        torch.testing.assert_close(*results, rtol=0, atol=0, check_stride=True)
