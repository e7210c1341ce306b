"""We read what stock reads, and where stock is itself wrong, a tuned model is right."""

import copy
import math

import pytest
import torch
from fusing import assert_like_stock, captured, norm
from support import assert_close, candidates, conv, image, pinned, rows, tune_regardless
from torch import nn

import torchplan
from torchplan.common.accuracy import relative_error

BOTH_WAYS = pytest.mark.parametrize("set_up", [captured, lambda it: pinned(it.eval(), "direct")])


def layers():
    return nn.Sequential(conv(), norm(), nn.ReLU(), conv(), nn.Linear(12, 5))


@BOTH_WAYS
@pytest.mark.parametrize(
    "name", ["0.bias", "1.weight", "1.running_mean", "1.running_var", "4.bias"]
)
def test_vectors_with_unusual_strides(name, set_up):
    pair = set_up(layers())
    assert_like_stock(*pair, image())
    for each in pair:
        vector = each.state_dict(keep_vars=True)[name]
        vector.data = vector.data[:1].expand(len(vector))
    assert_like_stock(*pair, image())


@BOTH_WAYS
@pytest.mark.parametrize(
    ("at", "name"),
    [(0, "weight"), (3, "bias"), (1, "running_var"), (1, "bias"), (4, "weight"), (2, "_call_impl")],
)
def test_an_attribute_on_the_instance_comes_first(at, name, set_up):
    pair = set_up(layers())
    torchplan.pin(pair[0], "1", "aten") if set_up is not captured else None
    torchplan.pin(pair[0], "4", "gemm")
    assert_like_stock(*pair, image())
    for each in pair:
        own = getattr(each[at], name)
        vars(each[at])[name] = torch.sin if callable(own) else 2 * own.data
    assert_like_stock(*pair, image())


def test_a_class_made_by_exec():
    source = "class Net(nn.Sequential):\n  def forward(self, x): return self[1](self[0](x).relu())"
    exec(source, space := {"nn": nn})
    stock = space["Net"](conv(), conv()).eval()
    tune_regardless(model := copy.deepcopy(stock), image())
    assert_like_stock(model, stock, image())


@BOTH_WAYS
def test_enable_grad_inside_inference_mode(set_up):
    (model, stock), x = set_up(layers()), image()
    with torch.inference_mode(), torch.enable_grad():
        assert_close(model(x), stock(x))


@pytest.mark.parametrize("name", ["", "1", "1.0"])
def test_a_module_that_is_compiled_later(name):
    model, stock = captured(nn.Sequential(conv(), nn.Sequential(nn.Tanh(), conv()), conv()))
    assert_like_stock(model, stock, image())
    model(image())  # layer by layer too
    seen = []
    model.get_submodule(name).compile(backend=lambda graph, _: seen.append(graph) or graph.forward)
    assert_like_stock(model, stock, x := image())
    assert_close(model(x), stock(x))
    assert seen


def test_a_mean_that_stock_sums_in_bfloat16():
    model, x = nn.AdaptiveAvgPool3d((None, 1, 1)).eval(), torch.rand(2, 4, 2, 56, 56).bfloat16()
    expected = x.double().mean((3, 4), keepdim=True)
    if relative_error(model(x), expected) < 2e-2:
        pytest.skip("this torch sums it in float32")
    with pytest.warns(
        torchplan.FallbackWarning, match="stock PyTorch is off by .* upcast.torch runs"
    ):
        torchplan.tune(model, x)
    assert_close(model(x), expected, 2e-2)
    (row,) = rows(model, x)
    assert candidates(row)["torch"]["status"] == "wrong" and "stock PyTorch is off" in row["note"]


@pytest.mark.parametrize("share", [1.0, 0.1])
def test_an_additive_bias_keeps_an_encoder_off_its_fast_path(share, tmp_path):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    stock, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(3, 7, 16)
    bias = torch.randn(7, 7) * (torch.rand(7, 7) < share)
    with pytest.warns(torchplan.FallbackWarning, match="additive bias"):
        torchplan.tune(copy.deepcopy(stock), (x, bias)).save(tmp_path / "plan.json")
    torchplan.apply(model := copy.deepcopy(stock), tmp_path / "plan.json")
    with torch.no_grad():
        actual = model(x, bias)
        torchplan.require(model, "*", exclude="fused")  # a graph may have beaten the fast path
        by_layer = model(x, bias)
        assert rows(model, x)[0]["op"] == "transformer_encoder_layer"  # without one, it stays on
    for each in (actual, by_layer):
        assert_close(each, stock(x, bias))  # with gradients on, stock takes its plain path


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1, -math.inf], [1, -math.inf], 0),
        ([1, math.inf], [1, 1e6], 0),
        ([1, 5], [1, math.inf], math.inf),
        ([1, -math.inf], [1, 1e6], math.inf),
        ([1, math.inf], [1, 2], math.inf),
    ],
)
def test_an_infinity_that_the_reference_has_too_is_right(actual, expected, error):
    assert relative_error(torch.tensor(actual).half(), torch.tensor(expected).double()) == error
