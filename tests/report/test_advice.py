"""The advice at the end of a report. Layers' times come from a made-up clock."""

import pytest
import torch
from support import Block, Call, conv, holding, image
from torch import nn

import torchplan
from torchplan.explaining import advice, estimates
from torchplan.planning import bench
from torchplan.tuning import threads


@pytest.fixture(autouse=True)
def steady(monkeypatch):
    """Every reading of the clock is a millisecond later, and no change gains anything."""
    ticks = iter(range(10**9))
    monkeypatch.setattr(bench, "clock", lambda: 1e-3 * next(ticks))
    monkeypatch.setattr(estimates, "_seconds", lambda bench, _: 1e-3 * bench.problem.input[0])
    monkeypatch.setattr(threads, "_alone", lambda _: 1.0)


def lines(model, *examples):
    return {it["line"]: it for it in torchplan.explain(model, *examples).to_dict()["advice"]}


def test_a_stock_model_is_told_to_tune(monkeypatch, tmp_path):
    model = conv().eval()
    assert not lines(model, image())
    monkeypatch.setattr(estimates, "_seconds", lambda _, it: 0.01 if it.native else 0.04)
    report = torchplan.explain(model, image())
    (row,), (first,) = report.to_dict()["rows"], report.to_dict()["advice"]
    assert first["gain"] == pytest.approx(1 / (1 - 0.75 * row["share"]), abs=0.01)
    assert str(report).endswith("or on the command line: torchplan tune")
    report.save_html(page := tmp_path / "page.html")
    assert first["line"] in page.read_text() and first["line"] in report._repr_html_()
    assert not torchplan.explain(model, image(), advice=False).to_dict()["advice"]


def test_a_larger_batch(monkeypatch):
    model = nn.Linear(8, 8).eval()
    monkeypatch.setattr(estimates, "_seconds", lambda *_: 1e-3)
    assert (
        "a batch of 8, not 2"
        in lines(model, torch.randn(2, 8))[
            "model(torch.cat((x1, x2, x3, x4)))  # for each argument"
        ]["what"]
    )
    assert not lines(model, torch.randn(8, 8))


def test_another_thread_count_is_measured_and_not_kept(monkeypatch):
    monkeypatch.setattr(threads, "_alone", lambda _: float(torch.get_num_threads()))
    monkeypatch.setattr(advice, "_SHORT", 1)
    with threads.using(2):
        found = lines(conv().eval(), image())["torch.set_num_threads(1)"]
        assert (found["gain"], found["basis"], torch.get_num_threads()) == (2, "measured", 2)


def test_a_hook_and_an_unknown_call():
    def forward(self, x):
        return self.last(self.first(x).cumsum(1))

    x = image()
    model, _ = holding(Call(forward, first=Block(), last=Block()), x)
    (found,) = lines(model, x).values()
    assert "torch.compile(model)" in found["line"] and "cumsum" in found["what"]
    with model.first.register_forward_hook(lambda *_: None):
        found = lines(model, x)["handle.remove()  # what registering the hook gave"]
    assert "a hook on 'first'" in found["what"]


def test_a_hook_that_kept_tuning_from_a_graph():
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()).eval(), image()
    with model[1].register_forward_hook(lambda *_: None):
        holding(model, x)
        (found,) = lines(model, x).values()
    assert "a hook on '1'" in found["what"] and "tune again" in found["what"]
