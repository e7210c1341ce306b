import pytest
import torch
from support import conv, image

import torchplan
from torchplan.native import system
from torchplan.tuning import threads


@pytest.fixture(autouse=True)
def two_of_four_cores(monkeypatch):
    monkeypatch.setattr(system, "cores", lambda: 4)
    with threads.using(2):
        yield
        assert torch.get_num_threads() == 2


@pytest.mark.parametrize(
    ("goal", "seconds", "best"),
    [
        ("latency", {1: 3, 2: 2, 4: 1.5}, (4, 1)),
        ("latency", {1: 1.99, 2: 2, 4: 1.99}, (2, 1)),
        ("throughput", {1: 3, 2: 2, 4: 1.5}, (1, 4)),
    ],
)
def test_the_plan_is_for_the_best_count(goal, seconds, best, monkeypatch):
    for name in ("_alone", "_together"):
        monkeypatch.setattr(threads, name, lambda *_: seconds[torch.get_num_threads()])
    plan = torchplan.tune(conv().eval(), image(), threads=goal)
    first = plan.outcome.threads[0]
    assert (first.threads, first.workers) == best and plan.threads == best[0]
    assert f"set_num_threads({best[0]})" in str(plan) and len(plan.outcome.threads) == 3


def test_workers_call_the_model_on_their_own_threads_and_leave_no_trace(monkeypatch):
    monkeypatch.setattr(threads, "_ROUNDS", 1)
    model, seen = conv().eval(), set()
    model.register_buffer("calls", torch.zeros(()))
    report = seen.add  # a method of a set, which tuning cannot put back

    def example(it):
        report((torch.get_num_threads(), torch.is_grad_enabled()))
        it.calls += 1
        return it(torch.ones(1, 8, 6, 6))

    plan = torchplan.tune(model, example, threads="throughput")
    assert {(2, 2), (4, 1)} <= {(it.threads, it.workers) for it in plan.outcome.threads}
    assert {(2, False), (4, False)} <= seen and model.calls == 0


def test_a_number_is_tuned_for():
    assert torchplan.tune(conv().eval(), image(), threads=1).threads == 1


@pytest.mark.parametrize(
    ("value", "examples", "message"),
    [
        (0, 1, "from 1 to 1024"),
        (True, 1, "from 1 to 1024"),
        ("latancy", 1, "Did you mean 'latency'"),
        ("latency", 0, "needs an example"),
        ("throughput", 1, "for inference"),
    ],
)
def test_bad_values(value, examples, message):
    with pytest.raises(torchplan.UsageError, match=message):
        torchplan.tune(conv(), *[image()] * examples, threads=value)
