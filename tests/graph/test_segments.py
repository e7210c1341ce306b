"""What is captured, what becomes one native call, and what `explain` says of the rest."""

import copy
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fusing import assert_like_stock, captured, fused, graphs, instructions, norm, sequential
from support import Block, Call, Functional, assert_close, conv, image, python, ran
from torch import nn

import torchplan
from torchplan.capture import dynamo
from torchplan.graph.lower import layers
from torchplan.native import memory
from torchplan.plan import data_of
from torchplan.tuning import model_check


@pytest.mark.native
@pytest.mark.parametrize("first", [(1, 1, 0), (3, 2, 1)])
@pytest.mark.parametrize("second", [(3, 1, 1), (3, 2, 1), (5, 2, 7, 2), (1, 3, 0)])
def test_a_large_image_between_two_layers_is_made_in_bands(first, second):
    wide = [nn.Conv2d(8, 204, *first), nn.SiLU(), nn.Conv2d(204, 204, *second, groups=204)]
    model, stock = captured(nn.Sequential(*wide, nn.ReLU6(), nn.Conv2d(204, 8, 1)))
    assert_like_stock(model, stock, x := image(side=101))
    assert any("conv2d+conv2d" in name for name in instructions(model, x))


def test_an_unknown_call_cuts_a_graph_in_two():
    model, stock = captured(
        nn.Sequential(conv(), norm(), nn.LogSigmoid(), conv(), nn.Dropout(), conv())
    )
    assert_like_stock(model, stock, x := image())
    (graph,) = graphs(model, x).values()
    assert (graph["uncaptured"], graph["native_calls"]) == ("", 2)
    assert [(it["layer"], it["op"]) for it in graph["torch_calls"]] == [("2", "log_sigmoid")]
    assert "the executor has no such call: log_sigmoid, in 2" in " ".join(
        str(torchplan.explain(model, x)).split()
    )


def branching(self, x):
    y = self.first(x)
    return self.second(y) if y.sum() > 0 else self.second(-y)


def test_a_branch_on_data_leaves_the_parts_as_graphs_and_the_plan_remembers(tmp_path):
    x = image()
    model, stock = fused(Call(branching, first=Block(), second=Block()), x)
    torchplan.plan_of(model).save(tmp_path / "plan.json")
    torchplan.apply(other := copy.deepcopy(stock), tmp_path / "plan.json")
    with mock.patch.object(dynamo, "trace", wraps=dynamo.trace) as trace:
        assert_like_stock(other, stock, x), assert_like_stock(other, stock, -x)
    assert trace.call_count == 2
    found = graphs(other, x)
    assert found[""]["uncaptured"].startswith("a branch on data (test_segments.py:")
    assert found["first"]["native_calls"] == found["second"]["native_calls"] == 1


def test_a_hook_splits_a_graph_for_as_long_as_it_is_there():
    model, _ = captured(nn.Sequential(Block(), Block()))
    with model[1].norm.register_forward_hook(lambda *_: None):
        found = graphs(model, x := image())
    assert [it["uncaptured"] for it in found.values()] == [
        "a hook on '1.norm'",
        "",
        "a hook on 'norm'",
    ]
    assert {name: it["native_calls"] for name, it in graphs(model, x).items()} == {"": 1}


def test_rows_add_up_to_the_pass():
    model, _ = captured(nn.Sequential(Block(), nn.Tanh(), nn.Upsample(scale_factor=2), Block()))
    report = torchplan.explain(model, image(side=64)).to_dict()
    times = {row["op"]: row["calls"] * (row["seconds"] or 0) for row in report["rows"]}
    assert min(times[op] for op in ("conv2d", "tanh", "interpolate")) > 0
    assert times["outside kernels"] == report["outside_kernels"]
    total = sum(row["calls"] * (row["seconds"] or 0) for row in report["rows"])
    assert total == pytest.approx(report["seconds"]) or not report["outside_kernels"]


@torch.no_grad()
def test_a_profile_has_the_instructions_that_run_without_it():
    (model, _), x = sequential(), image()
    expected = model(x)
    with torch.profiler.profile() as profile:
        assert torch.equal(model(x), expected)
    names = [event.name for event in profile.events() if event.name.startswith("torchplan")]
    assert len(names) == len(instructions(model, x))
    assert any("1.0 forward: direct.pixels" in name for name in names)


@torch.no_grad()
def test_a_warm_pass_makes_few_python_calls_however_deep_the_model():
    counts = []
    for depth in (1, 12):
        model, x, calls = captured(nn.Sequential(*(Block() for _ in range(depth))))[0], image(), []
        model(x), model(x)
        sys.setprofile(lambda _, event, __, calls=calls: calls.append(event))
        try:
            model(x)
        finally:
            sys.setprofile(None)
        counts.append(calls.count("call") + calls.count("c_call"))
    assert counts[0] == counts[1] <= 90


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.calls, self.log = Block(), 0, {}

    def forward(self, x):
        self.calls += 1
        self.log["last"] = y = self.block(x)
        self.block.norm.running_mean.add_(0.1)
        return y * self.calls


def test_side_effects_happen_once_in_every_call():
    model, stock = captured(Counting())
    for _ in range(5):
        assert_like_stock(model, stock, image())
    assert model.calls == stock.calls == 10
    assert_close([model.log, model.state_dict()], [stock.log, stock.state_dict()])
    assert graphs(model, image())[""]["uncaptured"] == ""


def test_a_model_that_never_repeats_itself_stops_being_captured():
    def forward(self, x):
        self.seen.append(len(self.seen))
        return self.block(x) * sum(self.seen)

    model, stock = captured(Call(forward, block=Block(), seen=[]))
    for _ in range(6):
        assert_like_stock(model, stock, image())
    found = graphs(model, image())
    assert "its calls differ" in found[""]["uncaptured"] and found["block"]["native_calls"] == 1


def test_a_first_call_that_fills_a_cache_does_not_decide_for_the_later_ones():
    def forward(self, x):
        if self.factor is None:
            self.factor = 2.0 if x.std() > 0 else 1.0
        return self.block(x) * self.factor

    model, stock = captured(Call(forward, block=Block(), factor=None))
    assert_like_stock(model, stock, image())
    assert graphs(model, image())[""]["native_calls"] == 1


@torch.no_grad()
def test_a_call_that_stock_rejects_does_not_count_against_the_model():
    model, _ = captured(Block())
    with pytest.raises(RuntimeError, match="channels"):
        model(image(channels=5))
    assert graphs(model, image())[""]["native_calls"] == 1


class WithHelper(Functional):
    def helper(self, x):
        return F.conv2d(x, self.weight, padding=1)


def test_calls_in_a_modules_other_methods_keep_its_pin():
    def forward(self, x):
        return self.third.forward(self.second(self.first.helper(x)))

    model = Call(forward, first=WithHelper(), second=WithHelper(), third=conv())
    model.second.forward = model.second.helper
    model, stock = captured(model)
    for name, tile in (("first", 2), ("second", 4), ("third", 6)):
        torchplan.pin(model, name, f"winograd.f{tile}.small")
    assert_like_stock(model, stock, x := image())
    assert graphs(model, x)[""]["native_calls"] == 1
    assert [*ran(model, x).values()][:3] == [f"winograd.f{tile}.small" for tile in (2, 4, 6)]


def test_a_planned_module_outside_the_tree_keeps_its_pin(native_calls):
    torchplan.pin(outsider := conv().eval(), "*", "winograd.f2")
    model, _ = captured(Call(lambda self, x: outsider(self.block(x)), block=Block()))
    native_calls.clear()
    with torch.no_grad():
        model(image()), native_calls.clear(), model(image())
    assert [it.partition("/")[0] for it in native_calls] == ["direct", "direct", "winograd2"]


def test_without_dynamo_the_model_runs_layer_by_layer(monkeypatch):
    monkeypatch.delattr("torch._dynamo.convert_frame.compile_frame")
    model, stock = captured(Block())
    assert_like_stock(model, stock, x := image())
    assert "compile_frame" in graphs(model, x)[""]["uncaptured"]


def test_settings_for_torch_compile_do_not_reach_a_capture(capsys):
    import torch._inductor.config

    model, stock = captured(Block())
    with torch._inductor.config.patch(freezing=True):
        assert_like_stock(model, stock, image())
        assert graphs(model, image())[""]["native_calls"] == 1
    model, _ = captured(Call(lambda self, x: print("called") or self.conv(x), conv=conv()))
    with torch._dynamo.config.patch(ignore_logging_functions={print}), torch.no_grad():
        model(image())
    assert capsys.readouterr().out == "called\n"


def test_a_wrong_program_is_never_used(monkeypatch):
    monkeypatch.setattr(layers, "_folded", lambda *given, real=layers._folded: 2 * real(*given))
    with pytest.warns(torchplan.FallbackWarning, match="its program was off"):
        assert_like_stock(*captured(Block()), image())


def test_capture_changes_nothing_for_other_models():
    python(
        """
import torch, torch._dynamo
from fusing import captured, graphs
from support import Block, image
def state():
    method = torch._dynamo.variables.UserMethodVariable.call_function
    return (dict(vars(torch.nn.Module)), torch.jit.trace, torch._dynamo.config.get_config_copy(),
            torch.distributions.Distribution._validate_args, torch.get_rng_state().tolist(), method)
models = [captured(torch.nn.Sequential(Block(), *[torch.nn.ReLU()] * n))[0] for n in range(10)]
x = image()
before = state()
assert all(graphs(model, x)[""]["native_calls"] == 1 for model in models)
assert state() == before
"""
    )


@pytest.mark.parametrize("by_layer", [1.0, 1.5])
def test_the_plan_keeps_a_capture_only_where_it_gains(by_layer, tmp_path):
    model, x = Block().eval(), image()
    torchplan.pin(model, "*", "direct", op="conv")
    measured = model_check.Comparison(2.0, 1.0, by_layer=by_layer)
    with mock.patch.object(model_check, "time_against_stock", return_value=measured):
        plan = torchplan.tune(model, x)
    plan.save(tmp_path / "plan.json")
    torchplan.apply(other := Block().eval(), tmp_path / "plan.json")
    assert bool(graphs(other, x)) == ("first call" in str(plan.outcome)) == (by_layer > 1)


@pytest.mark.parametrize(("by_layer", "kept"), [(0.7, False), (1.0, True)])
def test_training_keeps_its_graphs_unless_they_clearly_lose(by_layer, kept):
    model = Block()
    torchplan.pin(model, "*", "direct", op="conv")
    measured = model_check.Comparison(2.0, 1.0, by_layer=by_layer)
    with mock.patch.object(model_check, "time_against_stock", return_value=measured):
        assert data_of(torchplan.tune(model, image())).settings.capture == kept


def test_code_that_behaves_otherwise_when_traced_is_not_captured():
    def forward(self, x):
        return self.block(x) + torch.compiler.is_compiling()

    model, stock = fused(Call(forward, block=Block()), x := image())
    assert_like_stock(model, stock, x)
    assert "direct.pixels" in ran(model, x).values()


def test_excluding_fusion_never_imports_dynamo(tmp_path):
    code = """
import sys, torch, torchplan
model = torch.load(sys.argv[1], weights_only=False)
torchplan.require(model, "*", exclude="fused")
with torch.no_grad():
    model(torch.randn(2, 8, 12, 12))
print("torch._dynamo" in sys.modules)
"""
    torch.save(sequential()[0], tmp_path / "model.pt")
    assert python(code, tmp_path / "model.pt") == "False\n"


@torch.no_grad()
def test_buffers_share_memory_and_that_of_one_large_call_is_given_back():
    model, _ = captured(nn.Sequential(*(Block(64) for _ in range(4))))
    large, small = image(64, side=200), image(64)
    memory.release_scratch(), model(large)
    assert large.nbytes <= memory.scratch_bytes() <= 3.2 * large.nbytes
    for _ in range(260):
        model(small)
    assert memory.scratch_bytes() < large.nbytes / 4


@torch.no_grad()
def test_a_module_between_two_runs_can_change_the_second():
    def meddle(self, x):
        if self.armed:
            self.victim[0].eps = 3.0
            torch.set_grad_enabled(True)
        return x

    middle = Call(meddle, armed=False)
    model, stock = fused(nn.Sequential(conv(), conv(), middle, conv(), norm()), x := image())
    assert_like_stock(model, stock, x)
    results = []
    for each in (model, stock):
        each[2].armed, each[2].victim = True, [each[4]]
        with torch.no_grad():
            results.append(each(x))
    assert results[0].requires_grad
    assert_close(*results)


@pytest.mark.parametrize("ending", [[conv], [norm, nn.ReLU], [lambda: nn.MaxPool2d(2)]])
@pytest.mark.parametrize("side", [8, 12])
def test_rows_of_features_with_an_images_sizes_are_no_image(ending, side):
    stock = Call(
        lambda self, x: (self.tail(self.first(x)), self.tail(self.linear(x[..., :4]))),
        first=conv(),
        linear=nn.Linear(4, side),
        tail=nn.Sequential(nn.GELU(), *(make() for make in ending)),
    )
    model = copy.deepcopy(stock.eval())
    torchplan.pin(model, "*", "fused")
    assert_like_stock(model, stock, image(side=side))


@torch.no_grad()
def test_a_global_hook_that_is_added_between_two_runs_sees_the_second():
    def add_hook(self, x):
        if self.armed:
            hooks.append(nn.modules.module.register_module_forward_hook(lambda m, x, y: y + 1))
        return x

    middle, hooks, results = Call(add_hook, armed=False), [], []
    model, stock = fused(nn.Sequential(conv(), conv(), middle, conv(), norm()), x := image())
    assert_like_stock(model, stock, x)
    for each in (model, stock):
        each[2].armed = True
        try:
            results.append(each(x))
        finally:
            hooks.pop().remove()
    assert_close(*results)


@torch.no_grad()
def test_weights_that_are_given_in_each_call_make_no_program():
    inner = nn.Sequential(conv(), nn.ReLU(), conv())
    stock = Call(lambda self, x: self.inner(self.first(x).relu()), first=conv(), inner=inner).eval()
    model, x = copy.deepcopy(stock), image()
    torchplan.pin(model, "*", "fused")
    for scale in (1, 1, 1, 2, 2, -1):
        weights = {name: scale * each for name, each in model.named_parameters()}
        assert_close(*(torch.func.functional_call(each, weights, x) for each in (model, stock)))
    assert_close(model(x), stock(x))
