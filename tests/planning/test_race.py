"""The race and the checks, on a clock that the candidates themselves advance."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, candidates, conv, image, ran, rows
from torch import nn

import torchplan
from torchplan.candidates import OPERATIONS
from torchplan.candidates.conv.stock import Stock
from torchplan.nouns.candidate import Kernel
from torchplan.planning import bench


class Clock:
    now = 0.0


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A stock convolution takes a millisecond, and nothing else takes any time."""
    clock, run, forward = Clock(), Stock.run, nn.Conv2d._conv_forward

    def ticking(function):
        def tick(*arguments):
            clock.now += 1e-3
            return function(*arguments)

        return tick

    def now():
        clock.now += 1e-9
        return clock.now

    monkeypatch.setattr(bench, "clock", now)
    monkeypatch.setattr(Stock, "run", ticking(run))
    operation = OPERATIONS["conv2d"]
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", ticking(forward))
    monkeypatch.setattr(operation, "_conv_forward", nn.Conv2d._conv_forward)
    monkeypatch.setattr(operation, "candidates", operation.candidates[:1])
    return clock


@pytest.fixture
def rival(registered, clock):
    def make(name, milliseconds, spoil=lambda y, problem: y, **attributes):
        class Rival(torchplan.Candidate):
            ops, calls = ("conv2d",), 0

            def run(self, problem, x, weight, bias):
                self.calls += 1
                clock.now += (milliseconds(self) if callable(milliseconds) else milliseconds) / 1e3
                return spoil(F.conv2d(x, weight, bias, problem.stride, problem.padding), problem)

        return registered(type("Rival", (Rival,), {"name": name, **attributes})())

    return make


def winner(model=None, x=None, **options):
    model, x = model or conv().eval(), image() if x is None else x
    torchplan.tune(model, x, **options)
    return rows(model, x)[0]


def test_the_fastest_wins(rival):
    rival("mine.slow", 0.8), rival("mine.fast", 0.4)
    row = winner()
    assert row["ran"] == "mine.fast"
    assert candidates(row)["mine.slow"]["seconds"] == pytest.approx(0.8e-3, rel=1e-3)


def test_a_gain_within_the_noise_keeps_stock(rival):
    rival("mine", 0.97)
    assert winner()["ran"] == "torch"


def test_a_near_tie_goes_to_the_first(rival):
    rival("mine.first", 0.505), rival("mine.second", 0.5)
    assert winner()["ran"] == "mine.first"


def test_one_lucky_sample_wins_nothing(rival):
    rival("mine.lucky", lambda self: 0.45 if self.calls == 2 else 0.7), rival("mine.steady", 0.5)
    assert winner()["ran"] == "mine.steady"


def test_clear_losers_drop_out_early(rival):
    hopeless, slow, close, fast = (
        rival(f"mine.n{at}", ms) for at, ms in enumerate((900, 5, 0.52, 0.5))
    )
    torchplan.tune(conv().eval(), image())
    assert (hopeless.calls, slow.calls) == (1, 2) and fast.calls > close.calls > 5


def test_slow_packing_does_not_count_against_a_kernel(rival, clock):
    def pack(weight):
        clock.now += 1.0
        return weight.clone()

    def prepare(self, problem, layout):
        return Kernel(lambda *operands: self.run(problem, *operands), pack)

    rival("mine", 0.5, prepare=prepare)
    assert winner()["ran"] == "mine"


def test_where_kernels_load_lazily_a_first_call_is_not_timed(rival, monkeypatch):
    monkeypatch.setattr(bench, "_STARTS_SLOWLY", ("cpu",))
    rival("mine", lambda self: 400 if self.calls == 1 else 0.5)
    assert winner()["ran"] == "mine"


class TestFatalKernels:
    @pytest.fixture(autouse=True)
    def device(self, monkeypatch):
        """The CPU, as one whose every wait fails once it is `lost`."""
        device = SimpleNamespace(lost=False)

        def wait():
            if device.lost:
                raise RuntimeError("an illegal memory access was encountered")

        monkeypatch.setattr(bench, "_CAN_BE_LOST", ("cpu",))
        monkeypatch.setattr(bench, "_waiter", lambda _: wait)
        return device

    def test_one_that_breaks_the_context_is_named_and_then_barred(self, rival, device, command):
        bad = rival("mine.bad", lambda _: setattr(device, "lost", True) or 0.1)
        rival("mine.good", 0.5)
        with pytest.raises(torchplan.Error, match=r"mine.bad broke .* illegal memory access"):
            torchplan.tune(conv().eval(), image())
        device.lost = False
        row = winner(conv(4).eval(), torch.randn(1, 4, 9, 9))
        assert row["ran"] == "mine.good" and bad.calls == 1
        assert "ended an earlier run" in candidates(row)["mine.bad"]["reasons"][0]
        command("cache clear")
        with pytest.raises(torchplan.Error, match=r"mine\.bad broke"):
            winner()

    def test_the_note_is_there_before_the_launch_and_gone_after_it(self, rival, cache_folder):
        def notes():
            return [it.read_text() for it in cache_folder.glob("attempts/*") if not it.suffix]

        seen = []
        rival("mine", lambda _: seen.append(notes()) or 0.5)
        assert winner()["ran"] == "mine"
        assert "mine@" in seen[0][0] and notes() == []

    def test_an_interruption_or_a_folder_that_cannot_be_written_bars_nothing(
        self, rival, cache_folder
    ):
        def interrupted_at_first(self):
            if self.calls == 1:
                raise KeyboardInterrupt
            return 0.5

        rival("mine", interrupted_at_first)
        with pytest.raises(KeyboardInterrupt):
            winner()
        assert winner()["ran"] == "mine"
        shutil.rmtree(cache_folder / "attempts")
        (cache_folder / "attempts").touch()
        assert winner()["ran"] == "mine"


def test_equal_layers_are_timed_once(rival):
    rival("mine.fast", 0.5)
    slow = rival("mine.slow", 5)
    model = nn.Sequential(conv(), nn.Softmin(1), conv(), nn.Softmin(1), conv()).eval()
    torchplan.tune(model, image())
    assert slow.calls == 2 and set(ran(model, image()).values()) == {"mine.fast"}


def one_wrong_element(y, problem):
    y[1, 3, 5, 7] += 1
    return y


def fail(y, problem):
    raise RuntimeError("no luck")


@pytest.mark.parametrize(
    ("spoil", "status", "reason"),
    [
        (lambda y, _: y * 1.01, "wrong", "is off by 1.0e-02"),
        (lambda y, _: y * torch.nan, "wrong", "not finite"),
        (lambda y, _: y[:, 1:], "wrong", "wrong shape"),
        (lambda y, _: y.double(), "wrong", "wrong shape or type"),
        (lambda y, _: F.pad(y[..., :-1], (0, 1)), "wrong", "is off by"),
        (one_wrong_element, "wrong", "is off by"),
        (lambda y, _: None, "failed", "raised"),
        (fail, "failed", "RuntimeError: no luck"),
    ],
)
def test_a_wrong_or_raising_kernel_is_reported_and_never_chosen(rival, spoil, status, reason):
    rival("mine", 0.1, spoil)
    row = winner()
    assert row["ran"] == "torch"
    assert (
        candidates(row)["mine"]["status"] == status
        and reason in candidates(row)["mine"]["reasons"][0]
    )


def test_an_example_of_zeros_hides_no_fault(rival):
    rival("mine", 0.1, lambda y, _: y.flip(-1))
    assert candidates(winner(x=torch.zeros(2, 8, 12, 12)))["mine"]["status"] == "wrong"


def test_a_kernel_that_writes_to_its_input_harms_nothing(registered):
    class Vandal(torchplan.Candidate):
        name, ops = "vandal", ("conv2d",)

        def run(self, problem, x, weight, bias):
            result = F.conv2d(x, weight, bias, padding=1)
            weight.zero_()
            return result

    registered(Vandal)
    model = conv().eval()
    assert candidates(winner(model))["vandal"]["reasons"] == ["wrote to one of its operands"]
    assert model.weight.any()


def test_a_kernel_that_is_wrong_only_on_large_inputs_is_caught_there(rival):
    rival("mine", 0.1, lambda y, problem: y.roll(1, -1) if problem.input[-1] > 100 else y)
    model, large = conv().eval(), image(side=128)
    assert winner(model)["ran"] == "mine"
    with torch.no_grad(), pytest.warns(torchplan.FallbackWarning, match="mine is off by"):
        assert_close(model(large), F.conv2d(large, model.weight, model.bias, padding=1))
    torchplan.pin(model, "*", "mine")
    with pytest.raises(torchplan.RuleError, match="mine: is off by"):
        model(large)


def test_where_stock_is_wrong_another_runs(rival, monkeypatch):
    monkeypatch.setattr(Stock, "run", lambda self, problem, *operands: torch.ones(problem.output))
    rival("mine", 5)
    model = conv().eval()
    with pytest.warns(torchplan.FallbackWarning, match="so mine runs"):
        torchplan.tune(model, image())
    assert ran(model, image()) == {("", "forward"): "mine"}


def test_the_tolerance_decides(rival):
    rival("mine.rough", 0.1, lambda y, _: y * 1.0003), rival("mine.exact", 0.5)
    assert winner()["ran"] == "mine.exact"
    assert winner(tolerance=1e-3)["ran"] == "mine.rough"


def test_errors_that_add_up_are_replaced(rival):
    rival("mine.rough", 0.1, lambda y, _: y * 1.00004), rival("mine.exact", 0.5)
    model, x = nn.Sequential(*(conv(bias=False) for _ in range(8))).eval(), image()
    assert winner(model[0], x)["ran"] == "mine.rough"
    plan = torchplan.tune(model, x)
    assert set(ran(model, x).values()) == {"mine.exact"} and plan.outcome.difference < 1e-5


def test_a_plan_that_loses_as_a_whole_is_dropped_but_a_pin_is_not(rival):
    mine = rival("mine", lambda self: 0.1 if self.calls < 8 else 3)
    model, x = conv().eval(), image()
    plan = torchplan.tune(model, x)
    assert plan.outcome.kept_stock and "stock kept" in str(plan.outcome) and mine.calls > 8
    assert "forward" not in vars(model)
    torchplan.pin(model, "*", "mine")
    assert not torchplan.tune(model, x).outcome.kept_stock
    assert ran(model, x) == {("", "forward"): "mine"}


def test_rules_come_before_speed_and_need_no_new_timing(rival):
    rival("mine.greedy", 0.1, workspace=lambda self, problem: 10 << 20)
    rival("mine.atomic", 0.2, deterministic=False)
    rival("mine.modest", 0.5), rival("mine.slow", 0.7)
    model, x = conv().eval(), image()
    assert winner(model)["ran"] == "mine.greedy"
    torchplan.require(model, "*", max_workspace="1MiB")
    assert ran(model, x)["", "forward"] == "mine.atomic"
    torchplan.require(model, "*", deterministic=True)
    report = torchplan.explain(model, x)
    (row,) = report.to_dict()["rows"]
    assert row["ran"] == "mine.modest" and row["determinism_cost"] == pytest.approx(3e-4, rel=1e-2)
    assert "Determinism costs 300 us" in str(report)
    assert candidates(row)["mine.atomic"]["reasons"] == ["is not deterministic"]
    assert (
        "10.0 MiB of workspace, over the limit of 1.0 MiB"
        in candidates(row)["mine.greedy"]["reasons"][0]
    )
    torchplan.pin(model, "*", "mine.slow")
    torchplan.pin(model, "*", "auto")
    assert ran(model, x)["", "forward"] == "mine.modest"


def test_a_family_stands_for_its_best_member(rival):
    rival("mine.slow", 3), rival("mine.less_slow", 2)
    model, x = conv().eval(), image()
    torchplan.tune(model, x)
    torchplan.pin(model, "*", "mine")
    assert ran(model, x)["", "forward"] == "mine.less_slow"
    untimed = conv().eval()
    torchplan.pin(untimed, "*", "mine")
    assert ran(untimed, x)["", "forward"] == "mine.slow"


def test_pytorchs_own_determinism_flag_is_honoured(rival):
    rival("mine", 0.1, deterministic=False)
    model, x = conv().eval(), image()
    assert winner(model)["ran"] == "mine"
    torch.use_deterministic_algorithms(True)
    try:
        (row,) = rows(model, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (
        row["ran"] == "torch"
        and "use_deterministic_algorithms" in candidates(row)["mine"]["reasons"][0]
    )


def test_a_candidate_that_would_exhaust_the_machine_never_runs(rival):
    greedy = rival("mine", 0.1, workspace=lambda self, problem: 1 << 40)
    assert winner()["ran"] == "torch"
    assert greedy.calls == 0
