"""What tuning, explain and apply say is true."""

import json

import pytest
import torch
from support import Call, conv, image, tune_regardless
from torch import nn

import torchplan
from torchplan.nouns.outcome import Loser
from torchplan.planning.bench import Bench
from torchplan.tuning import model_check


class Looping(nn.Module):
    def __init__(self, size=4, rounds=1, act=torch.sin):
        super().__init__()
        self.conv, self.weight = conv(), nn.Parameter(torch.randn(size, size))
        self.rounds, self.act = rounds, act

    def forward(self, x, more=0):
        for _ in range(self.rounds + more):
            self.act(self.weight @ self.weight)
        return self.conv(x)


class Namesake(Looping):
    def forward(self, x):
        return self.conv(x)


Namesake.__name__ = Namesake.__qualname__ = "Looping"


def test_a_remembered_time_is_that_models_own():
    def remembered(model, *arguments):
        return tune_regardless(model.eval(), (image(), *arguments)).outcome.remembered

    assert not remembered(Looping()) and remembered(Looping())
    others = [Looping(size=5), Looping(rounds=2), Looping(act=torch.cos), Namesake()]
    assert not any(map(remembered, others))
    assert not remembered(Looping(), 1) and not remembered(Looping(), 2)
    x = image()
    for example in (lambda m: m(x), lambda m: m(x).exp()):
        assert not tune_regardless(Looping().eval(), example).outcome.remembered


@pytest.mark.parametrize(
    ("seconds", "reason"), [(0.5, "did not make the whole model faster"), (2.0, "clearly faster")]
)
def test_stock_is_kept_with_its_reason_and_the_best_loser(monkeypatch, seconds, reason):
    times = {"torch": 1.0, "aten.im2col": seconds}
    monkeypatch.setattr(Bench, "time", lambda _, it: times.get(it.name, 3.0))
    monkeypatch.setattr(
        model_check, "time_against_stock", lambda *_: model_check.Comparison(1.0, 1.0)
    )
    outcome = torchplan.tune(conv().eval(), image()).outcome
    assert outcome.kept_stock and reason in outcome.reason and outcome.reason in str(outcome)
    assert outcome.best_loser == Loser("aten.im2col", "", seconds, 1.0)
    assert "best loser: aten.im2col in (model)" in str(outcome)


def test_a_budget_is_named_as_the_reason():
    outcome = torchplan.tune(conv().eval(), image(), budget=0).outcome
    assert outcome.reason == "the limits left 1 of 1 problems untimed" and not outcome.best_loser


@pytest.mark.parametrize(
    ("make", "use", "backward", "said"),
    [
        (conv, lambda y: y, None, True),
        (conv, lambda y: y.detach(), None, False),
        (conv, lambda y: y.sum().backward(), False, True),
        (lambda: conv().requires_grad_(False), lambda y: y, True, False),
        (lambda: Call(lambda self, x: x * self.gain, gain=torch.ones(())), lambda y: y, None, True),
    ],
)
def test_the_header_says_backward_only_if_one_ran(make, use, backward, said):
    x = image()
    report = torchplan.explain(make(), lambda m: use(m(x)), backward=backward)
    assert ("backward" in str(report).splitlines()[0]) == report.to_dict()["backward"] == said


@pytest.mark.filterwarnings("error::torchplan.PlanWarning")
def test_apply_warns_of_a_plan_from_another_machine(tmp_path):
    def elsewhere(plan, **changes):
        plan.save(path := tmp_path / "plan.json")
        tree = json.loads(path.read_text())
        path.write_text(json.dumps(tree | {"machine": tree["machine"] | changes}))
        return path

    plan = tune_regardless(conv().eval(), image())
    torchplan.apply(conv(), elsewhere(plan))
    torchplan.apply(conv(), elsewhere(torchplan.pin(conv(), "*", "direct"), threads=77))
    with pytest.warns(torchplan.PlanWarning, match="thread count of 77"):
        torchplan.apply(conv(), elsewhere(plan, threads=77))
    with pytest.warns(torchplan.PlanWarning, match="processor Z80"):
        torchplan.apply(conv(), elsewhere(plan, cpu="Z80"))
