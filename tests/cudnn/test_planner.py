"""What the planner owes a family whose members depend on the problem."""

import copy

import pytest
import torch
from cudnn_support import conv_problem, needs_cudnn
from support import assert_close, candidates, rows, tune_regardless
from torch import nn

import torchplan
from torchplan.candidates import stock_for
from torchplan.candidates.conv import stock
from torchplan.nouns.rules import Rules
from torchplan.nouns.timing import Conditions, Trial
from torchplan.planning import bench
from torchplan.planning.constraints import Constraints

pytestmark = needs_cudnn

UNLISTED = "cudnn.e28.k3=1"


def layer_and_input(device="cpu"):
    return nn.Conv2d(16, 16, 3, device=device).eval(), torch.randn(2, 16, 12, 12, device=device)


def test_a_pin_may_name_knobs_that_no_heuristic_lists(stand_in):
    layer, x = layer_and_input()
    expected = layer(x)
    assert UNLISTED not in candidates(rows(layer, x)[0])
    torchplan.pin(layer, "*", forward=UNLISTED)
    assert_close(layer(x), expected)
    tune_regardless(layer, x)
    assert rows(layer, x)[0]["ran"] == UNLISTED


def test_whether_an_engine_takes_a_problem_is_left_to_the_call(stand_in):
    layer, x = layer_and_input()
    torchplan.pin(layer, "*", forward="cudnn.e9999")
    with pytest.raises(torchplan.RuleError, match=r"cudnn.e9999: cuDNN \S+ refuses it"):
        layer(x)


def test_a_report_gives_whole_names_and_their_notes(stand_in):
    layer, x = layer_and_input()
    report = torchplan.explain(layer.half(), x.half())
    engines = [it for it in report.to_dict()["rows"][0]["candidates"] if it["notes"]]
    longest = max((it["name"] for it in engines), key=len)
    assert len(longest) > 22 and longest in str(report) and "tensor cores" in str(report)


def test_a_plan_with_a_memory_limit_is_replayed_with_no_search(device, no_search):
    layer, x = layer_and_input(device)
    other = copy.deepcopy(layer)
    torchplan.pin(layer, "*", "cudnn")
    plan = tune_regardless(layer, x, max_memory="64MiB", deterministic=True)
    with torch.no_grad():
        expected = layer(x)
        with no_search():
            torchplan.apply(other, plan)
            assert torch.equal(other(x), expected)


def test_a_workspace_limit_binds_stock_where_it_would_call_cudnn(h100, monkeypatch):
    monkeypatch.setattr(stock, "backend_of", lambda _: "cudnn")
    trial = Constraints(Rules(max_workspace=1 << 20)).screen(
        stock_for(conv_problem()), conv_problem()
    )
    assert trial.status == "barred" and "over the limit" in trial.reasons[0]


def test_nothing_is_checked_while_a_graph_is_captured(monkeypatch):
    monkeypatch.setattr(bench, "is_capturing", lambda: True)
    with pytest.raises(torchplan.UsageError, match="before the capture"):
        bench.Bench(problem := conv_problem(), Conditions(), (), Constraints()).check(
            stock_for(problem), Trial("torch")
        )


@pytest.mark.gpu
def test_turning_tf32_off_chooses_again(tf32):
    layer, x = layer_and_input("cuda")
    expected = copy.deepcopy(layer).double()(x.double())
    tf32(True)
    torchplan.pin(layer, "*", "cudnn")
    layer(x)
    tf32(False)
    assert_close(layer(x), expected, 1e-5)
