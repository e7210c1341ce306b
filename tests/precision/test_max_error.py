"""tune(max_error=...), on a clock that ranks the precisions in the same way on any machine."""

import copy
import json
import pickle
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from support import Call, assert_close, gradients, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchplan
from torchplan.attaching.attach import dispatcher_of
from torchplan.common.accuracy import relative_error
from torchplan.native import extension
from torchplan.planning.bench import Bench
from torchplan.tuning import model_check
from torchplan.verbs.check import misfits

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("error::torchplan.PlanWarning")]

SECONDS = {"int8.gemm": 0.03, "int16.gemm": 0.06, "gemm.adaptive": 0.1, "direct.pixels": 0.1}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    def whole(runs, *_):
        narrowed = any(layer.plan.narrows() for layer in runs.layers.values())
        return model_check.Comparison(2.0, 0.5 if narrowed else 1.0)

    monkeypatch.setattr(Bench, "time", lambda _, candidate: SECONDS.get(candidate.name, 0.2))
    monkeypatch.setattr(model_check, "time_against_stock", whole)


class Branches(nn.Module):
    """Rounding in `loud` reaches the output at a hundred times the size of that in `quiet`."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet, self.last = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 32)
        self.eval()

    def forward(self, x):
        return self.last(F.gelu(self.loud(x)) + 0.01 * self.quiet(x))


def inputs(count=6, shape=(9, 64)):
    return [torch.randn(shape).cumsum(-1) for _ in range(count)]


def tuned(max_error, model=None, examples=None, **options):
    model = Branches() if model is None else model
    stock = copy.deepcopy(model)
    return (
        model,
        stock,
        torchplan.tune(model, *examples or inputs(), max_error=max_error, **options),
    )


def precisions(model, example=None):
    found = rows(model, inputs(1)[0] if example is None else example)
    return {it["layer"]: it["precision"] for it in found if it["op"] in ("linear", "conv2d")}


@torch.no_grad()
def error(model, stock, examples=None):
    return max(relative_error(model(x), stock(x)) for x in examples or inputs(20))


def test_nothing_is_narrowed_unasked():
    model, stock, plan = tuned(None)
    assert set(precisions(model).values()) == {"float32"} and error(model, stock) < 1e-5
    assert plan.outcome.bound is None and "max_error" not in str(plan)


def test_the_budget_goes_where_it_costs_least_and_holds_on_unseen_inputs():
    model, stock, plan = tuned(0.002)
    assert precisions(model) == {"loud": "int16", "quiet": "int8", "last": "int16"}
    assert plan.outcome.narrowed == {"int16": 2, "int8": 1} and plan.outcome.bound.held_out == 2
    assert 1e-5 < plan.outcome.bound.error <= 0.002 and 1e-5 < error(model, stock) <= 0.004
    assert error(model, stock, inputs(3, (2, 70, 64)) + inputs(3, (70, 64))) <= 0.004
    assert all(map(torch.equal, model.state_dict().values(), stock.state_dict().values()))
    assert "max_error 0.002" in str(plan) and "int8.gemm" in str(plan)


def test_outputs_that_shift_together_are_judged_as_if_they_did_not():
    def forward(m, x, shift):
        y = m.inner(x)
        return y + shift * y.abs().max().round()

    model, budget = Call(forward, inner=Branches()).eval(), 0.003
    examples = [(x, torch.tensor(4.0 + at)) for at, x in enumerate(inputs())]
    stock = copy.deepcopy(model)
    torchplan.tune(model, *examples, max_error=budget)
    with torch.no_grad():
        unseen = [(x, torch.tensor(0.0)) for x in inputs()]
        errors = [relative_error(model(*it), stock(*it)) for it in unseen]
    assert 1e-5 < max(errors) <= 2 * budget


def test_a_larger_budget_never_gives_a_slower_plan():
    model, examples = Branches(), inputs()
    gains = [tuned(it, model, examples)[2].outcome.bound.gain for it in (5e-4, 0.002, 0.02, 0.2)]
    assert gains == sorted(gains) and gains[0] < gains[-1]
    assert set(precisions(model).values()) == {"int8"}


@pytest.mark.parametrize("budget", [0, 1e-8])
def test_a_budget_that_nothing_meets_gives_full_precision(budget):
    model, stock, _ = tuned(0.2)
    with pytest.warns(torchplan.PlanWarning, match="full precision is kept"):
        plan = torchplan.tune(model, *inputs(), max_error=budget)
    assert "full precision is kept" in str(plan.outcome) and error(model, stock) < 1e-5


def test_narrowing_that_gains_nothing_in_the_whole_is_given_up(monkeypatch):
    monkeypatch.setattr(
        model_check, "time_against_stock", lambda *_: model_check.Comparison(2.0, 1.0)
    )
    with pytest.warns(torchplan.PlanWarning, match="do not make the whole model faster"):
        model, stock, _ = tuned(0.2)
    assert error(model, stock) < 1e-5


def test_a_held_out_example_can_overrule_the_choice():
    model = Call(
        lambda m, x, gain: m.one(x) + gain * m.two(x), one=nn.Linear(64, 64), two=nn.Linear(64, 64)
    )
    examples = [(x, torch.tensor(1.0 if at == 1 else 0.01)) for at, x in enumerate(inputs(3))]
    model, stock, plan = tuned(0.002, model.eval(), examples)
    with torch.no_grad():
        assert relative_error(model(*examples[1]), stock(*examples[1])) <= 0.002
    assert plan.outcome.bound.held_out == 1 and precisions(model, examples[1])["two"] != "int8"


def test_gradients_get_full_precision():
    model, stock, _ = tuned(0.2)
    (x,) = inputs(1)
    assert_close(model(x), stock(x), 1e-5)
    assert_close(gradients(model, x), gradients(stock, x), 1e-5)
    assert_close(checkpoint(model, x.clone().requires_grad_(), use_reentrant=True), stock(x), 1e-5)
    assert_close(model.requires_grad_(False)(x), stock(x), 1e-5)
    with torch.inference_mode():
        assert relative_error(model(x), stock(x)) > 1e-3


def test_a_model_in_training_is_told_that_it_is_for_inference():
    with pytest.warns(torchplan.PlanWarning, match=r"for inference.*model\.eval\(\)"):
        assert tuned(0.2, Branches().train())[2].outcome.narrowed == {}


def test_convolutions_are_narrowed_and_fused():
    layers = [nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 16, 1)]
    examples = inputs(6, (2, 16, 9, 11))
    model, stock, _ = tuned(0.2, nn.Sequential(*layers).eval(), examples)
    first = next(it for it in rows(model, examples[0]) if it["layer"] == "0")
    assert (first["ran"], first["fused"]) == ("int8.gemm", ["batch_norm", "relu"])
    assert 1e-3 < error(model, stock, inputs(4, (1, 16, 14, 8))) < 0.1


def test_products_that_only_a_graph_sees_are_narrowed():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    examples = inputs(4, (2, 9, 64))
    model, stock, _ = tuned(0.3, layer, examples)
    assert precisions(model, examples[0])["self_attn"] == "int8"
    assert 1e-4 < error(model, stock, inputs(4, (2, 9, 64))) < 0.6


@pytest.mark.parametrize("kept", [[], ["up"]])
def test_gated_products_may_differ_in_precision(kept):
    parts = {"gate": nn.Linear(64, 96), "up": nn.Linear(64, 96), "down": nn.Linear(96, 64)}
    model = Call(lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), **parts).eval()
    for name in kept:
        torchplan.require(model, name, exclude="int8")
    model, stock, _ = tuned(0.3, model)
    assert precisions(model)["up"] == ("int16" if kept else "int8") and error(model, stock) < 0.1


STEERS = {
    "pin": lambda model: torchplan.pin(model, "loud", "gemm"),
    "stock": lambda model: torchplan.pin(model, "loud", "torch"),
    "tolerance": lambda model: torchplan.require(model, "loud", tolerance=1e-4),
    "exclude": lambda model: torchplan.require(
        model, "loud", exclude=["int8", "int16", "weights8", "weights4", "bfloat16", "float16"]
    ),
}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("steer", STEERS.values(), ids=STEERS)
def test_one_layer_can_be_kept_in_float32(steer, first):
    model = Branches()
    first and steer(model)
    tuned(0.2, model)
    first or steer(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torchplan.FallbackWarning)
        assert precisions(model) == {"loud": "float32", "quiet": "int8", "last": "int8"}


def test_a_pin_narrows_by_itself():
    model = Branches()
    torchplan.pin(model, "loud", "int8")
    torchplan.tune(model, *inputs(2))
    assert precisions(model) == {"loud": "int8", "quiet": "float32", "last": "float32"}


@torch.no_grad()
def test_a_nan_stays_in_its_row():
    model, stock, _ = tuned(0.2)
    (x,) = inputs(1)
    x[4, 7] = torch.nan
    assert torch.equal(model(x).isnan(), stock(x).isnan())


def test_changed_weights_are_quantised_again_with_a_warning():
    model, stock, _ = tuned(0.2)
    error(model, stock)
    model.load_state_dict(stock.state_dict())
    assert error(model, stock) < 0.1
    stock = Branches()
    model.load_state_dict(stock.state_dict())
    with pytest.warns(torchplan.PlanWarning, match="bound no longer holds"):
        assert 1e-3 < error(model, stock) < 0.1


def test_a_plan_and_a_pickle_keep_the_choices(tmp_path):
    model, stock, plan = tuned(0.002)
    plan.save(path := tmp_path / "plan.json")
    assert json.loads(path.read_text())["version"] == 2 and torchplan.Plan.load(path) == plan
    torchplan.apply(stock, path)
    for twin in (stock, pickle.loads(pickle.dumps(model))):
        assert error(twin, model) == 0 and precisions(twin) == precisions(model)
    with pytest.warns(torchplan.PlanWarning, match="bound no longer holds"):
        torchplan.apply(Branches(), path)
    tuned(None)[2].save(path)
    assert json.loads(path.read_text())["version"] == 1 and "bound" not in path.read_text()


def test_a_processor_without_the_instructions_gets_a_more_precise_candidate(tmp_path, monkeypatch):
    _, model, plan = tuned(0.2)
    plan.save(path := tmp_path / "plan.json")
    path.write_text(path.read_text().replace("int8.gemm", "int8.vnni"))
    monkeypatch.setattr(extension, "kernels", [*extension.kernel_sets.values()][-1])
    with pytest.warns(torchplan.FallbackWarning, match="VNNI instructions. More precise"):
        torchplan.apply(model, path)
    assert set(precisions(model).values()) == {"int16"}
    assert any("VNNI" in it for it in misfits(torchplan.Plan.load(path), None, None))
    path.write_text(path.read_text().replace("int8.vnni", "int3"))
    with pytest.raises(torchplan.PlanError, match=r"narrow: 'int3' is none of int16"):
        torchplan.apply(model, path)


def test_a_metric_gets_the_outputs_as_they_are_and_stays_in_force():
    def angle(ours, stock):
        return (1 - F.cosine_similarity(ours["states"], stock["states"])).max()

    model = Call(lambda m, x: {"states": m.inner(x)}, inner=Branches()).eval()
    _, _, plan = tuned(0.002, model, metric=angle)
    assert plan.outcome.narrowed == {"int8": 3} and plan.outcome.bound.metric == "angle"
    assert plan.outcome.bound.error < 0.002 < plan.outcome.difference
    assert torchplan.tune(model, *inputs()).outcome.narrowed == {"int8": 3}
    with pytest.raises(torchplan.UsageError, match="Pass metric again"):
        torchplan.tune(copy.deepcopy(model), *inputs())


def test_labels_answer_for_the_scores_that_they_were_picked_from():
    examples = [lambda m, x=x: m(x).argmax(-1) for x in inputs(6, (2, 64))]
    model, stock, plan = tuned(0.002, None, examples)
    assert plan.outcome.narrowed == {"int16": 2, "int8": 1} and error(model, stock) <= 0.004


@pytest.mark.parametrize(
    ("examples", "complaint"),
    [
        (lambda: [torch.randn(9, 64) for _ in range(6)], "look like random numbers"),
        (lambda: inputs(1, (1, 64)), r"too few to judge by \(1 input\)"),
    ],
)
def test_doubtful_examples_get_a_warning(examples, complaint):
    with pytest.warns(torchplan.PlanWarning, match=complaint):
        assert tuned(0.2, None, examples())[2].outcome.narrowed


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        *(({"max_error": it}, "from 0 up") for it in (-1, "1%", True, float("nan"), float("inf"))),
        ({"metric": max}, "Give max_error too"),
        ({"max_error": 0.1, "metric": "cosine"}, "a function of two outputs"),
        ({"max_error": 0.1, "metric": lambda ours: 0}, "must give one number"),
        ({"max_error": 0.1, "metric": lambda *both: F.cosine_similarity(*both).min()}, "1 minus"),
        ({"max_error": 0.1, "metric": torch.sub}, "must give one number"),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(options, complaint):
    model = Branches()
    with pytest.raises(torchplan.UsageError, match=complaint):
        torchplan.tune(model, *inputs(), **options)
    assert dispatcher_of(model) is None


def test_a_bound_is_for_one_module_alone():
    model, stock, _ = tuned(0.2)
    with pytest.warns(torchplan.PlanWarning, match="go back to full precision"):
        assert torchplan.tune(model.loud, *inputs()).outcome.bound is None
    assert precisions(model)["loud"] == "float32" and error(model, stock) < 0.2
    with pytest.warns(torchplan.PlanWarning, match="no longer holds"):
        torchplan.tune(model.last, *inputs(), max_error=0.2)


@pytest.mark.parametrize(
    "change", [lambda it: it.mul_(2), torch.Tensor.neg_, lambda it: it.copy_(it.flip(1))]
)
@torch.no_grad()
def test_a_change_to_a_layer_that_is_not_narrowed_voids_the_bound_too(change):
    torchplan.pin(model := Branches(), "last", "gemm")
    tuned(0.2, model)
    model(x := inputs(1)[0])
    change(model.last.weight)
    with pytest.warns(torchplan.PlanWarning, match="bound no longer holds"):
        model(x)


def test_a_buffer_that_each_call_changes_is_no_change_of_weights():
    def forward(module, x):
        module.seen += 1
        return F.linear(x, module.weight)

    model = Call(forward, weight=torch.randn(64, 64)).eval()
    model.register_buffer("seen", torch.zeros(()))
    model, stock, _ = tuned(0.2, model)
    assert 1e-3 < error(model, stock) < 0.2


def test_held_out_labels_answer_for_their_scores_too():
    parts = {name: nn.Linear(64, 64) for name in ("one", "two", "last")}
    model = Call(lambda m, x, gain: m.last(m.one(x) + gain * m.two(x)), **parts).eval()
    calls = [(x, torch.tensor(1.0 if at == 1 else 0.01)) for at, x in enumerate(inputs(4, (2, 64)))]
    examples = [lambda m, it=it: (m(*it).argmax(-1), 0.5) for it in calls]
    model, stock, plan = tuned(0.002, model, examples)
    with torch.no_grad():
        assert relative_error(model(*calls[1]), stock(*calls[1])) <= 0.002
    assert 0 < plan.outcome.bound.error <= 0.002


def test_examples_of_two_kinds_narrow_the_layers_of_both():
    towers = Call(lambda m, x, which: getattr(m, which)(x), a=Branches(), b=Branches()).eval()
    examples = [*zip(inputs(8), "aaaabbbb", strict=True)]
    assert tuned(0.2, towers, examples)[2].outcome.narrowed == {"int8": 6}
    torchplan.pin(towers, "a", "gemm")
    assert tuned(0.2, towers, examples)[2].outcome.narrowed == {"int8": 3}


def test_a_narrow_pin_is_not_passed_off_as_within_the_bound():
    model, _, _ = tuned(0.002)
    with pytest.warns(torchplan.PlanWarning, match="without this pin"):
        torchplan.pin(model, "loud", "int8")
    with pytest.warns(
        torchplan.PlanWarning, match=r"pins narrow some layers, and those err by 0\.0"
    ):
        torchplan.tune(model, *inputs())


def test_it_needs_examples_and_time():
    with pytest.raises(torchplan.UsageError, match="needs examples"):
        torchplan.tune(Branches(), max_error=0.1)
    with pytest.warns(torchplan.PlanWarning, match="budget left no time"):
        tuned(0.2, budget=0)


def test_explain_shows_each_share_and_the_page_the_chosen_point(tmp_path):
    model, _, _ = tuned(0.2)
    report = torchplan.explain(model, inputs(1)[0])
    shares = {
        it["layer"]: it["error_share"] for it in report.to_dict()["rows"] if it["op"] == "linear"
    }
    assert sum(shares.values()) == pytest.approx(1, abs=0.01) and shares["quiet"] < 0.01
    assert "under 1% of the error" in " ".join(str(report).split())
    report.save_html(page := tmp_path / "page.html")
    assert page.read_text().count('<circle class="picked"') == 1


def test_explain_says_what_a_budget_would_gain():
    model, x = nn.Linear(512, 2048).eval(), torch.randn(256, 512)
    findings = torchplan.explain(model, x).to_dict()
    (row,) = findings["rows"]
    gains = [1 / (1 - row["share"] * (1 - it / 0.2)) for it in (0.06, 0.03)]
    advice = [it for it in findings["advice"] if "max_error" in it["line"]]
    assert [it["flag"] for it in advice] == ["--max-error 0.01", "--max-error 0.1"]
    assert [it["gain"] for it in advice] == pytest.approx(gains, abs=0.01)


@pytest.mark.parametrize("source", ["inputs.pt", "inputs.npy", "net.py:examples"])
def test_the_command_takes_real_inputs(command, tmp_path, source):
    code = "import torch\ndef net(): return torch.nn.Linear(64, 64)\n"
    (tmp_path / "net.py").write_text(code + "def examples(): return torch.load('inputs.pt')")
    torch.save(inputs(), tmp_path / "inputs.pt")
    numpy.save(tmp_path / "inputs.npy", inputs(1)[0].double().numpy())
    status, out, _ = command(f"tune net.py:net --examples {source} --max-error 0.1 -o plan.json")
    assert status == 0 and "Layers: 1 in int8" in out
    assert "max_error 0.1" in command("show plan.json")[1]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--examples absent.pt", "There is no file"),
        ("--examples text.pt", "Cannot load the examples"),
        ("--examples empty.pt", "must hold 1 to"),
        ("--examples empty.pt --input 1x3x8x8", "not both"),
    ],
)
def test_the_command_refuses_bad_inputs(command, tmp_path, arguments, complaint):
    (tmp_path / "text.pt").write_text("hello")
    torch.save([], tmp_path / "empty.pt")
    status, _, err = command(f"tune example:unet {arguments}")
    assert status and complaint in err
