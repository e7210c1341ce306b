"""Convolutions whose exact zeros matter stay on plain sums of products."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import Call, assert_close, candidates, conv, image, rows, tune_regardless
from torch import nn

import torchplan


def compared(self, x, mask):
    hole = self.count(mask) == 0
    return self.conv(x).masked_fill(hole, 0)


def sparse(self, x, mask):
    return self.conv(x * mask) / (self.count(mask).sum(1, keepdim=True) + 1e-8)


def rescaled(self, x, mask):
    ratio = 9 / (self.count(mask).clamp(min=0) + 1e-8)
    return (self.conv(x * mask) - 0.0) * ratio


def rounded(self, x, mask):
    return self.conv(x) * self.count(mask).bool()


def harmless(self, x, mask):
    y = self.conv(x)
    spread = (y - y.mean(1, keepdim=True)).pow(2).mean(1, keepdim=True)
    return y / (spread + 1e-5).sqrt() + F.normalize(self.count(mask)) / 2


def with_learnt_weights(forward):
    count = conv(bias=False)
    nn.init.uniform_(count.weight, 0.1, 1)
    return Call(forward, conv=conv(bias=False), count=count).eval()


def kept_plain(model, example):
    found = [row for row in rows(model, example) if row["op"] == "conv2d"]
    for row in found:
        barred = candidates(row)["winograd.f4.small"]
        assert ("on plain sums of products" in row["note"]) == (
            "exact zeros" in str(barred["reasons"])
        )
    return {row["layer"] for row in found if "plain sums" in row["note"]}


@pytest.mark.parametrize(
    ("forward", "plain"),
    [
        (compared, {"count"}),
        (sparse, {"conv", "count"}),
        (rescaled, {"conv", "count"}),
        (rounded, {"count"}),
        (harmless, set()),
    ],
)
@torch.no_grad()
def test_they_are_known_by_what_uses_their_results(forward, plain, tmp_path):
    stock, x, mask = with_learnt_weights(forward), image(side=24), 1 + image(side=24).abs()
    tune_regardless(copy.deepcopy(stock), (x, mask)).save(tmp_path / "plan.json")
    torchplan.apply(model := copy.deepcopy(stock), tmp_path / "plan.json")
    assert kept_plain(model, (x, mask)) == plain
    mask[..., 5:18, 5:18] = 0 if plain else 1
    assert_close(model(x, mask), stock(x, mask))


@pytest.mark.parametrize(
    ("fill", "data", "plain"),
    [
        (nn.init.ones_, torch.randn, True),
        (nn.init.uniform_, torch.ones, True),
        (nn.init.uniform_, torch.randn, False),
        (nn.init.normal_, torch.ones, False),
        (nn.init.zeros_, torch.ones, False),
    ],
)
def test_they_are_known_by_their_data(fill, data, plain):
    fill((layer := conv().eval()).weight)
    assert kept_plain(layer, data(1, 8, 12, 12)) == ({""} if plain else set())


@torch.no_grad()
def test_a_plan_for_other_weights_gives_way_and_a_pin_does_not():
    layer, mask = conv(bias=False).eval(), torch.ones(1, 8, 24, 24)
    torchplan.pin(layer, "*", "winograd.f6")
    tune_regardless(layer, image(side=24, batch=1))
    plan = torchplan.pin(layer, "*", "auto")
    nn.init.ones_(layer.weight)
    torchplan.apply(layer, plan)
    mask[..., 5:18, 5:18] = 0
    assert torch.equal(layer(mask), F.conv2d(mask, layer.weight, padding=1))
    torchplan.pin(layer, "*", "winograd")
    assert rows(layer, mask)[0]["ran"].startswith("winograd")


@pytest.mark.parametrize("algorithm", ["winograd", "fft"])
def test_excluding_an_algorithm_bars_the_libraries_that_use_it(algorithm, monkeypatch):
    layer, x = conv().eval(), image(batch=16)
    torchplan.require(layer, "*", exclude=algorithm)
    listed = candidates(rows(layer, x)[0])
    if listed["nnpack"]["status"] == "unsupported":
        pytest.skip("needs NNPACK")
    assert listed["nnpack"]["reasons"] == [f"would use {algorithm}, which is excluded"]
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # stock then takes NNPACK
    (row,) = rows(layer, x)
    assert row["ran"] != "torch" and candidates(row)["torch"]["status"] == "barred"
