"""Which candidates race for a linear layer, and what their times are good for."""

import pytest
import torch
from support import assert_close, candidates, pinned, rows, tune_regardless
from torch import nn

from torchplan.candidates import OPERATIONS, candidates_for
from torchplan.native import private
from torchplan.nouns.timing import Conditions, Trial
from torchplan.planning import bench
from torchplan.planning.constraints import Constraints

pytestmark = pytest.mark.native

NARROW = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def problem_of(x, layer):
    return OPERATIONS["linear"].problem((x, layer.weight, layer.bias), ())


def hopefuls(problem):
    return {
        each.name
        for each in candidates_for(problem)
        if not ([*each.refusals(problem)] or each.hopeless(problem, "contiguous"))
    }


@pytest.mark.parametrize(
    ("count", "outputs", "ours"),
    [
        (1, 256, {"gemm.adaptive"}),
        (64, 256, {"gemm.adaptive", "strassen.linear"}),
        (64, 10, {"gemm.adaptive", "gemm.rows", "gemm.columns"}),
    ],
)
def test_only_those_of_ours_that_can_win_are_timed(count, outputs, ours):
    names = hopefuls(problem_of(torch.empty(count, 256), nn.Linear(256, outputs)))
    assert {name for name in names if name.startswith(("gemm", "strassen"))} == ours


@pytest.mark.parametrize("supported", [False, True])
def test_stock_is_timed_on_a_large_bfloat16_product_only_with_instructions(monkeypatch, supported):
    monkeypatch.setitem(private.onednn_supports, "bfloat16", lambda: supported)
    layer, x = nn.Linear(512, 512).bfloat16(), torch.empty(128, 512, dtype=torch.bfloat16)
    assert ("torch" in hopefuls(problem_of(x, layer))) == supported
    assert "torch" in hopefuls(problem_of(x[:1], layer))


def test_a_layer_is_tuned_and_explained_without_a_time_for_stock(monkeypatch):
    monkeypatch.setitem(private.onednn_supports, "bfloat16", lambda: False)
    layer, x = nn.Linear(512, 512).bfloat16().eval(), torch.randn(128, 512).bfloat16()
    expected = layer(x)
    assert str(tune_regardless(layer, x))
    row = rows(layer, x)[0]
    assert row["ran"] != "torch" and candidates(row)["torch"]["seconds"] is None
    assert_close(layer(x), expected, 1e-2)


@pytest.mark.parametrize("dtype", NARROW)
def test_times_on_weights_that_are_exact_in_16_bits_are_kept_apart(monkeypatch, dtype):
    timed, time = [], bench.Bench.time
    monkeypatch.setattr(bench.Bench, "time", lambda *given: timed.append(1) or time(*given))

    def is_timed(layer):
        timed.clear()
        tune_regardless(layer.float().eval(), torch.randn(1, 64))
        return bool(timed)

    monkeypatch.setattr("torchplan.nouns.machine.Contention.was_high", lambda _: False)
    assert [is_timed(nn.Linear(64, 64).to(dtype)) for _ in range(2)] == [True, False]
    assert [is_timed(nn.Linear(64, 64)) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("dtype", NARROW)
def test_a_16_bit_layer_passes_its_check_with_an_epilogue(dtype):
    layer, x = nn.Linear(40, 24).to(dtype), torch.randn(5, 40).to(dtype)
    problem, conditions = problem_of(x, layer), Conditions(fuse=("add", "gelu"))
    each = bench.Bench(problem, conditions, (x, layer.weight, layer.bias), Constraints())
    each.check(candidates_for(problem, "gemm.adaptive")[0], trial := Trial("gemm.adaptive"))
    assert (trial.status, [*trial.reasons]) == ("ok", [])


def test_weights_that_leave_16_bits_are_packed_again_in_full():
    layer, x = nn.Linear(200, 96).bfloat16().float().eval(), torch.randn(3, 200)
    layer, stock = pinned(layer, "gemm.adaptive")
    assert_close(layer(x), stock(x), 1e-5)
    layer.weight.mul_(1.001), stock.weight.mul_(1.001)
    assert_close(layer(x), stock(x), 1e-5)
