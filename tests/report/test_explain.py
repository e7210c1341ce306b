import copy
import json

import pytest
import torch
import torch.nn.functional as F
from fusing import hand_written
from support import Call, candidates, conv, holding, image, rows, small_cnn
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_sequence

import torchplan


def test_rows_have_the_documented_form():
    data = torchplan.explain(small_cnn().train(), image()).to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert [
        (row["layer"], row["op"], row["direction"]) for row in data["rows"] if row["layer"] in "02"
    ] == [
        ("0", "conv2d", "forward"),
        ("2", "max_pool2d", "forward"),
        ("2", "max_pool2d", "grad_input"),
        ("0", "conv2d", "grad_weight"),
    ]
    assert {row["direction"] for row in data["rows"] if row["op"] == "batch_norm"} == {
        "forward",
        "backward",
    }
    for row in data["rows"]:
        assert row["ran"] == "torch" and row["seconds"] is not None and row["calls"] == 1
        for each in row["candidates"]:
            assert each.keys() >= {"name", "status", "reasons", "seconds", "workspace"}
            assert bool(each["reasons"]) == (each["status"] != "ok")
            assert (each["seconds"] is None) == (each["name"] != "torch")


@torch.no_grad()
def test_explaining_a_tuned_model_changes_nothing():
    x = image()
    model, _ = holding(small_cnn(), x)
    torchplan.tune(model)
    before = torchplan.plan_of(model), model(x), [set(vars(each)) for each in model.modules()]
    torchplan.explain(model, image(side=20), kernels=True)
    assert torchplan.plan_of(model) == before[0] and torch.equal(model(x), before[1])
    assert [set(vars(each)) for each in model.modules()] == before[2]


def test_every_reason_is_given():
    (row,) = rows(nn.Conv2d(8, 8, 5, dilation=2, groups=2).double().eval(), image().double())
    assert candidates(row)["winograd.f4.large"]["reasons"] == [
        "needs dtype float32, got float64",
        "needs a 3x3 filter, got 5x5",
        "needs dilation 1, got 2",
        "needs groups 1, got 2",
    ]


def attend(_, x):
    return F.scaled_dot_product_attention(x, x, x)


def attend_by_math(_, x):
    with sdpa_kernel(SDPBackend.MATH):
        return attend(_, x)


@pytest.mark.parametrize(
    ("model", "x", "backend", "kernel", "why_not_onednn"),
    [
        (conv(32), image(32, 32, 4), "onednn", "oneDNN convolution", None),
        (conv(2), image(2, 4, 1), "aten.im2col", "aten::_slow_conv2d_forward", None),
        (nn.ConvTranspose2d(8, 8, 4), image(side=64), "onednn", "oneDNN deconvolution", None),
        (nn.LSTM(4, 4), torch.randn(3, 2, 4), "onednn", "oneDNN rnn", None),
        (
            nn.LSTM(4, 4, proj_size=2),
            torch.randn(3, 2, 4),
            "aten.native",
            "sigmoid",
            "needs proj_size 0, got 2",
        ),
        (
            nn.LSTM(4, 4),
            pack_sequence([torch.randn(3, 4), torch.randn(2, 4)]),
            "aten.native",
            "sigmoid",
            "cannot take packed sequences",
        ),
        (nn.GRU(4, 4), torch.randn(3, 2, 4), "aten.native", "sigmoid", "needs an LSTM, got a GRU"),
        (Call(attend), image(), "aten.flash", "flash_attention", None),
        (Call(attend_by_math), image(), "aten.math", "softmax", None),
    ],
)
def test_the_backend_named_is_the_one_whose_kernels_ran(
    model, x, backend, kernel, why_not_onednn, capfd
):
    (row,) = rows(copy.deepcopy(model).eval(), x, kernels=True)
    assert row["backend"] == backend and any(kernel in each for each in row["kernels"])
    assert any("oneDNN" in each for each in row["kernels"]) == (backend == "onednn")
    if why_not_onednn:
        (reason,) = candidates(row)["onednn"]["reasons"]
        assert reason.startswith(why_not_onednn)
        assert "needs device cuda, got cpu" in candidates(row)["cudnn"]["reasons"]
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("pin", ["torch", "aten"])
@pytest.mark.parametrize("x", [torch.randn(3, 2, 4), pack_sequence([torch.randn(3, 4)] * 2)])
def test_an_lstm_runs_on_onednn_exactly_when_the_report_says_so(pin, x):
    model = nn.LSTM(4, 4).eval()
    torchplan.pin(model, "*", pin)
    (row,) = rows(model, x, kernels=True)
    assert any("oneDNN" in each for each in row["kernels"]) == (row["backend"] == "onednn")


def test_our_own_kernels_are_listed():
    model, _ = holding(conv(), image(), candidate="winograd.f2")
    assert rows(model, image(), kernels=True)[0]["kernels"][0].startswith("torchplan winograd.f2")


def test_fused_calls_are_shown_as_a_group():
    report = torchplan.explain(hand_written()[0], image())
    found = {row["layer"]: row for row in report.to_dict()["rows"]}
    assert list(found["conv"]["fused"]) == ["batch_norm", "add", "relu"]
    assert (found["norm"]["ran"], found["norm"]["calls"], found["norm"]["seconds"]) == (
        "fused",
        1,
        None,
    )
    assert not found["last"]["fused"] and "relu" in str(report.layer("conv"))


def test_an_empty_call_has_a_row():
    (row,) = rows(conv().eval(), image(batch=0))
    assert (row["ran"], row["seconds"], row["note"]) == (
        "torch",
        None,
        "left to stock for an empty input",
    )


def test_a_long_model_reads_well_in_80_columns():
    layers = [nn.Conv2d(4 + at % 50, 4 + (at + 1) % 50, 3, padding=1) for at in range(300)]
    model = nn.ModuleDict({"a_part_of_the_model": nn.Sequential(*layers)})
    report = torchplan.explain(model.eval(), lambda it: next(iter(it.values()))(image(4, 6, 1)))
    lines = str(report).splitlines()
    assert max(map(len, lines)) <= 80 and len(str(report).split("What could")[0].splitlines()) < 70
    shares = [float(line.split("%")[0]) for line in lines if "and 5 more" in line]
    assert len(shares) == 30 and shares == sorted(shares, reverse=True)
    assert report.table(all_rows=True).count("and 5 more") == 50


def test_one_layers_whole_story():
    report = torchplan.explain(small_cnn(), image())
    story = str(report.layer("3.conv1"))
    assert (
        "aten.im2col" in story and "needs device cuda, got cpu" in story and "3.conv2" not in story
    )
    assert {row["layer"] for row in report.layer("3").to_dict()["rows"]} == {
        "3.conv1",
        "3.norm",
        "3.conv2",
    }
    with pytest.raises(torchplan.UsageError, match=r"Did you mean '3\.conv"):
        report.layer("3.conv")


def test_names_stay_text():
    name = "<script>\x1b[31m[bold]\n"
    model = nn.ModuleDict({name: conv()}).eval()
    plan, report = (
        verb(model, lambda it: it[name](image())) for verb in (torchplan.tune, torchplan.explain)
    )
    for text in (str(report), str(plan)):
        assert "<script>\\x1b[31m[bold]\\n" in text and "\x1b" not in text
    assert "<table>" in report._repr_html_() and "<script>" not in report._repr_html_()


def test_it_needs_an_example():
    with pytest.raises(torchplan.UsageError, match="needs an example"):
        torchplan.explain(conv())
