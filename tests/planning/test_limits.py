"""max_memory, budget, and shapes that the plan lacks."""

import copy
import gc
import itertools
import json
import re
import sys
import time

import pytest
import torch
from support import assert_close, conv, image, python, ran, small_cnn, tune_regardless
from torch import nn

import torchplan
from torchplan.attaching.attach import dispatcher_of
from torchplan.common import accuracy
from torchplan.native import private
from torchplan.planning import bench
from torchplan.tuning.memory_tracker import MemoryTracker


def wide():
    layers = [layer for _ in range(4) for layer in (conv(128), nn.ReLU())]
    return nn.Sequential(*layers).eval(), image(128, 16, 1)


def smallest_limit(model, x, **options):
    with pytest.raises(torchplan.RuleError, match=r"layer '\d.*' needs [\d.]+ .iB") as refusal:
        torchplan.tune(model, x, max_memory=1, **options)
    assert all(dispatcher_of(module) is None for module in model.modules())
    return int(re.search(r"smallest max_memory that would work is (\d+)", str(refusal.value))[1])


@pytest.mark.parametrize("training", [False, True])
def test_the_smallest_limit_that_the_error_names_works_and_no_smaller_one(training):
    model, x = small_cnn().train(training), image()
    stock, least = copy.deepcopy(model), smallest_limit(model, x)
    with pytest.raises(torchplan.RuleError):
        torchplan.tune(model, x, max_memory=least - 1)
    assert torchplan.tune(model, x, max_memory=least).outcome.peak <= least
    assert_close(model(x), stock(x))


def test_judging_results_makes_no_copy_of_them():
    actual = torch.randn(16, 1 << 18)
    expected, tracker = actual.double(), MemoryTracker(1 << 30, 0)
    with tracker.keeping():
        assert accuracy.joint_error([actual], [expected]) == 0
    assert 0 < tracker.peak < expected.nbytes / 2


def test_memory_goes_where_it_buys_the_most_time(registered, monkeypatch):
    """Each layer's packed weights take a megabyte, and save as many seconds as it has channels."""

    class Packed(torchplan.Candidate):
        name, ops = "mine", ("conv2d",)

        def packed_bytes(self, problem):
            return 1 << 20

        def run(self, problem, *operands):
            return torch.conv2d(*operands, padding=1)

    def seconds(self, candidate):
        return (
            1 + self.problem.weight[0] * (candidate.name != "mine")
            if candidate.name in ("mine", "torch")
            else 99
        )

    registered(Packed())
    monkeypatch.setattr(bench.Bench, "time", seconds)
    widths = (4, 5, 16, 6, 12)
    model = nn.Sequential(
        *(nn.Conv2d(*pair, 3, padding=1) for pair in itertools.pairwise(widths))
    ).eval()
    x = image(4, 6)
    tune_regardless(model, x, max_memory=smallest_limit(model, x) + (5 << 19))
    assert [*ran(model, x).values()] == ["torch", "mine", "torch", "mine"]


def test_the_limit_is_saved_and_binds_larger_inputs(tmp_path):
    model, x = wide()
    stock, limit = copy.deepcopy(model), smallest_limit(model, x) + (1 << 20)
    torchplan.tune(model, x, max_memory=limit).save(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["settings"]["max_memory"] == limit
    other, large = copy.deepcopy(stock), image(128, 96, 1)
    torchplan.apply(other, tmp_path / "plan.json")
    for row in torchplan.explain(other, large).to_dict()["rows"]:
        (used,) = (each for each in row["candidates"] if each["name"] == row["ran"])
        assert used["workspace"] + used["packed"] < 3 << 20
    with torch.no_grad():
        assert_close(other(large), stock(large))


def test_a_pass_far_over_the_limit_stops_early():
    model = nn.Sequential(
        nn.Conv2d(1, 1, 1), nn.Upsample(scale_factor=9000), nn.Conv2d(1, 64, 1)
    ).eval()
    with pytest.raises(torchplan.RuleError, match="at least"):
        torchplan.tune(model, torch.ones(1, 1, 1, 1), max_memory="1MiB")


def test_under_a_limit_weights_that_a_call_changes_are_still_restored():
    class Drifting(nn.Conv2d):
        def forward(self, x):
            self.weight.data[-1] += 1
            return super().forward(x)

    model = Drifting(128, 128, 3).eval()
    before = model.weight.detach().clone()
    torchplan.tune(model, image(128, 4), max_memory="1GiB")
    assert torch.equal(model.weight, before)


PEAK = """
import re, sys, torch, torchplan
from torch import nn

def status(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10

torch.set_grad_enabled(False)
torchplan.tune(nn.Conv2d(3, 3, 5).double().eval(), torch.randn(1, 3, 32, 32).double())
model = nn.Conv2d(3, 3, 65, groups=3, bias=False).double().eval()
x = torch.randn(1, 3, 576, 576).double()
before = status("VmRSS")
torchplan.tune(model, x, max_workspace="64MiB")
error = model(x)[0, 0, 0, 0] - (x[0, 0, :65, :65] * model.weight[0, 0]).sum()
print(status("VmHWM") - before, abs(float(error)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_blur_that_takes_stock_gigabytes_tunes_and_runs_in_little():
    extra, error = map(float, python(PEAK).split())
    assert extra < 512 << 20 and error < 1e-10


def test_a_budget_goes_to_the_costliest_layers(registered, monkeypatch):
    """On a clock that only a race advances, by a second."""
    raced, now = [], [0.0]

    class Witness(torchplan.Candidate):
        name, ops = "mine", ("conv2d",)

        def run(self, problem, *operands):
            if problem.weight[0] not in raced:
                raced.append(problem.weight[0])
                now[0] += 1
            return torch.conv2d(*operands)

    def timed(device, function):
        result = function()
        return result.shape[1] / 100, result

    registered(Witness())
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr("torchplan.tuning.first_pass.timed", timed)
    widths = (2, 3, 9, 4, 8, 5)
    model = nn.Sequential(*(nn.Conv2d(*pair, 1) for pair in itertools.pairwise(widths))).eval()
    plan = torchplan.tune(model, image(2), budget=2)
    assert sorted(raced) == [8, 9] and str(plan).count("conv2d forward") == 5


def test_no_budget_at_all_leaves_stock():
    outcome = torchplan.tune(small_cnn(), image(), budget=0).outcome
    assert outcome.kept_stock and not outcome.timed


@pytest.mark.parametrize("options", [{"budget": -1}, {"budget": "5"}, {"max_memory": "much"}])
def test_bad_limits(options):
    with pytest.raises(torchplan.UsageError, match=next(iter(options))):
        torchplan.tune(conv(), image(), **options)


@pytest.mark.parametrize(
    ("channels", "stride", "exclude", "winner", "successor"),
    [
        (16, 1, [], "winograd.f2.shared", "winograd.f4.small"),
        (16, 1, [], "winograd.f4.shared", "winograd.f6.small"),
        (16, 1, [], "direct.channels", "direct.pixels"),
        (64, 1, [], "direct.channels", "winograd.f4.small"),
        (64, 2, [], "direct.channels", "winograd.strided.small"),
        (64, 1, ["winograd"], "direct.channels", "direct.pixels"),
    ],
)
@torch.no_grad()
def test_a_far_larger_image_goes_to_a_successor(
    channels, stride, exclude, winner, successor, tmp_path, monkeypatch
):
    model, path = nn.Conv2d(channels, channels, 3, stride, 1).eval(), tmp_path / "plan.json"
    torchplan.tune(model, image(channels, 4, 1), budget=0).save(path)
    path.write_text(re.sub(r'"candidate": "[^"]*"', f'"candidate": "{winner}"', path.read_text()))
    torchplan.apply(model, path)
    torchplan.require(model, "*", exclude=exclude)
    monkeypatch.setattr("torchplan.planning.race.race", None)
    assert ran(model, image(channels, 6, 1)) == {("", "forward"): winner}
    assert ran(model, image(channels, 96, 1)) == {("", "forward"): successor}


@torch.no_grad()
def test_with_on_miss_tune_alternating_shapes_cost_once(monkeypatch):
    model, shapes = conv().eval(), [image(side=side) for side in (6, 9)]
    torchplan.tune(model)
    first = [model(x) for x in shapes]
    monkeypatch.setattr(bench.Bench, "__init__", None)
    assert all(
        torch.equal(model(x), y) for _ in range(3) for x, y in zip(shapes, first, strict=True)
    )


@torch.no_grad()
def test_many_lengths_leave_memory_flat():
    model = nn.Conv1d(4, 4, 3).eval()
    torchplan.pin(model, "*", "direct")
    counts = []
    for length in range(3, 1027):
        model(torch.ones(1, 4, length))
        if length % 256 == 2:
            gc.collect()
            counts.append(len(gc.get_objects()))
    assert counts[-1] - counts[1] < 100


@torch.no_grad()
def test_a_pin_after_tuning_under_an_ample_limit():
    model, x = wide()
    torchplan.tune(model, x, max_memory="8GiB")
    torchplan.pin(model, "0", "winograd.f6.large")
    assert ran(model, x)["0", "forward"] == "winograd.f6.large"


def test_what_a_budget_leaves_unraced_is_still_kept_from_exhausting_the_machine():
    model = nn.Conv2d(3, 3, 65, groups=3).double().eval()
    assert " fft." in str(torchplan.tune(model, torch.randn(1, 3, 576, 576).double(), budget=0))


@pytest.mark.skipif(not private.nnpack_available(), reason="needs NNPACK")
@pytest.mark.parametrize(("channels", "limit"), [(8, "1GiB"), (256, None)])
def test_no_race_leaves_much_memory_with_nnpack(channels, limit, monkeypatch):
    calls = []
    monkeypatch.setattr(private, "nnpack_conv", lambda *operands: calls.append(operands))
    model, x = conv(channels).eval(), image(channels, 4)
    torchplan.tune(model, x, max_memory=limit)
    assert not calls
    torchplan.tune(conv(8).eval(), image(8, 4))
    assert calls
