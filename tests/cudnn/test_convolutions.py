"""Engines inside models: results, pins, rules, tuning, saving and replaying."""

import copy
import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cudnn_support import DIRECTIONS, able, needs_cudnn
from support import assert_close, candidates, ran, rows, tune_regardless
from torch import nn

import torchplan
from torchplan.candidates import OPERATIONS, candidates_for
from torchplan.native.cudnn import library
from torchplan.planning.constraints import Constraints

pytestmark = needs_cudnn

TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}
NOT_FLOAT32 = ("float16", "bfloat16", "float64")
LAYERS = {
    "1-D": (lambda: nn.Conv1d(8, 16, 4, 2, 3, 2), (3, 8, 21)),
    "2-D": (lambda: nn.Conv2d(8, 16, (3, 2), (2, 1), (1, 2), (1, 3)), (2, 8, 9, 12)),
    "3x3": (lambda: nn.Conv2d(16, 16, 3, padding=1, bias=False), (2, 16, 12, 12)),
    "3-D": (lambda: nn.Conv3d(4, 8, (1, 2, 3), (1, 2, 1), (0, 1, 2)), (2, 4, 3, 6, 5)),
    "grouped": (lambda: nn.Conv2d(8, 12, 3, groups=2), (2, 8, 7, 6)),
    "depthwise": (lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8), (2, 8, 7, 6)),
    "one channel": (lambda: nn.Conv2d(1, 1, 3), (1, 1, 7, 6)),
    "one pixel": (lambda: nn.Conv2d(8, 4, 1), (2, 8, 1, 1)),
    "transposed 1-D": (lambda: nn.ConvTranspose1d(8, 4, 3, 2, 1, 1), (2, 8, 7)),
    "transposed 2-D": (lambda: nn.ConvTranspose2d(8, 6, 3, (2, 3), 1, (1, 2), 2), (2, 8, 5, 4)),
    "transposed 3-D": (lambda: nn.ConvTranspose3d(4, 2, 2, 2, dilation=2), (1, 4, 3, 2, 4)),
}


def build(name, device, dtype="float32"):
    make, shape = LAYERS[name]
    dtype = getattr(torch, dtype)
    return make().to(device, dtype), torch.randn(shape).to(device, dtype)


def passes(model, x):
    """The output and every gradient."""
    x = x.detach().requires_grad_()
    y = model(x)
    seed = (torch.arange(y.numel()).view(y.shape) * 7 % 17 - 8).to(y) / 8
    return [each.cpu() for each in (y, *torch.autograd.grad(y, [x, *model.parameters()], seed))]


def truth(model, x):
    """Take it before the model is pinned."""
    return passes(copy.deepcopy(model).to("cpu", torch.float64), x.to("cpu", torch.float64))


def problem_of(layer, x):
    (operation,) = (each for each in OPERATIONS.values() if type(layer) in each.module_types)
    return operation.shortcut(lambda it, *call: it.problem(*call), layer, x)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "float32") for name in LAYERS), *zip(LAYERS, itertools.cycle(NOT_FLOAT32))],
)
def test_the_family_gives_stocks_answers_and_strides(device, name, dtype):
    layer, x = build(name, device, dtype)
    expected, strides = truth(layer, x), layer(x).stride()
    torchplan.pin(layer, "*", "cudnn")
    assert_close(passes(layer, x), expected, TOLERANCES[dtype])
    assert layer(x).stride() == strides
    assert all(each.startswith("cudnn.e") for each in ran(layer, x.requires_grad_()).values())


def off_by_one(tensor):
    """The same values in the same order, at an address that is not aligned."""
    memory = tensor.new_full((tensor.numel() + 1,), math.nan)
    return memory[1:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float32") for name in LAYERS]
    + [("3x3", dtype) for dtype in ("tf32", "float16", "bfloat16", "float64")]
    + [("depthwise", "float16"), ("transposed 2-D", "bfloat16"), ("3-D", "float16")],
)
def test_every_listed_engine_is_right(device, tf32, name, dtype):
    """Those that cuDNN notes as less exact are only kept from being far off."""
    tf32(dtype == "tf32")
    tolerance = TOLERANCES.get(dtype, 3e-3)
    layer, x = build(name, device, dtype.replace("tf32", "float32"))
    expected, y = truth(layer, x), layer(x).detach()
    grad = (torch.arange(y.numel()).view(y.shape) * 7 % 17 - 8).to(y) / 8
    weight, bias = layer.weight.detach(), None if layer.bias is None else layer.bias.detach()
    calls = [(x, weight, bias), (grad, weight, x), (grad, weight, x)]
    for direction, operands, answer in zip(DIRECTIONS, calls, expected, strict=False):
        problem = problem_of(layer, x).towards(direction)
        listed = able(problem)
        assert {each.layout for each in listed} == {"contiguous", "channels_last"}
        for engine in listed if device == "cuda" else listed[:2] + listed[-2:]:
            run = engine.prepare(problem, engine.layout).run
            loose = {"FFT", "Winograd", "sums in lower precision"} & set(engine.notes(problem))
            first = run(*operands)
            assert_close(first.cpu(), answer, tolerance * (10 if loose else 1))
            again = run(*(None if each is None else off_by_one(each) for each in operands))
            assert_close(again.cpu(), answer, tolerance * (10 if loose else 1))
            assert torch.equal(first, again) or not engine.is_deterministic(problem), engine


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.transpose(2, 3).contiguous().transpose(2, 3),
        lambda x: x[:1].expand_as(x),
        off_by_one,
    ],
)
def test_operands_may_have_any_strides(device, arrange):
    layer, x = build("3x3", device)
    x = arrange(x)
    expected, strides = truth(layer, x), layer(x).stride()
    torchplan.pin(layer, "*", "cudnn")
    assert_close(passes(layer, x), expected)
    assert layer(x).stride() == strides


def test_second_derivatives(device):
    layer, x = build("transposed 1-D", device, "float64")
    torchplan.pin(layer, "*", "cudnn")
    torchplan.require(layer, "*", deterministic=True)
    assert torch.autograd.gradgradcheck(layer, x.requires_grad_(), fast_mode=True)


def test_under_autocast_the_engine_is_one_for_the_narrow_type(device):
    layer, x = build("3x3", device)
    expected = truth(layer, x)
    torchplan.pin(layer, "*", "cudnn")
    with torch.autocast(device, torch.bfloat16):
        assert_close(passes(layer, x), expected, TOLERANCES["bfloat16"])
        (row,) = rows(layer, x, backward=False)
    assert "bfloat16" in row["problem"] and row["ran"].startswith("cudnn.e")


def test_threads_run_one_model_at_once(device):
    layer, x = build("3x3", device)
    inputs = [x + shift for shift in range(8)]
    expected = [truth(layer, each) for each in inputs]
    torchplan.pin(layer, "*", "cudnn")
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda each: passes(layer, each), inputs)), expected)


def tuned(device, **options):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 4, 2, 2)).to(device)
    x = torch.randn(2, 8, 6, 6, device=device)
    stock = copy.deepcopy(model)
    torchplan.pin(model, "*", "cudnn")
    tune_regardless(model, x.requires_grad_(), **options)
    return model, stock, x


def entries_of(document):
    """The choices in a plan file, wherever it keeps them."""
    if isinstance(document, dict) and "candidate" in document and "input" in json.dumps(document):
        yield document
    elif isinstance(document, dict | list):
        for part in document.values() if isinstance(document, dict) else document:
            yield from entries_of(part)


def test_tuning_keeps_to_the_rules_and_the_report_shows_each_engine(device):
    model, stock, x = tuned(device, deterministic=True, max_workspace=2000)
    assert_close(passes(model, x), truth(stock, x))
    found = rows(model, x)
    assert len(found) == 6
    for row in found:
        engines = [each for name, each in candidates(row).items() if name.startswith("cudnn.e")]
        timed = [each for each in engines if each["seconds"]]
        assert len(timed) > 1 and row["ran"] in {each["name"] for each in timed}
        assert all(each["workspace"] <= 2000 and each["deterministic"] for each in timed)
        assert any("over the limit" in reason for each in engines for reason in each["reasons"])


def test_a_saved_plan_is_replayed_with_no_search(device, tmp_path, no_search):
    model, stock, x = tuned(device, deterministic=True)
    expected, chosen = passes(model, x), ran(model, x)
    torchplan.plan_of(model).save(tmp_path / "plan.json")
    with no_search():
        torchplan.apply(stock, tmp_path / "plan.json")
        assert all(map(torch.equal, passes(stock, x), expected))
    assert ran(stock, x) == chosen


def test_a_saved_engine_that_is_refused_is_reported_and_alone_decided_anew(
    device, tmp_path, monkeypatch
):
    model, stock, x = tuned(device)
    expected, chosen, path = truth(stock, x), ran(model, x), tmp_path / "plan.json"
    torchplan.plan_of(model).save(path)
    document = json.loads(path.read_text())
    next(entries_of(document["layers"]["2"]))["candidate"] = "cudnn.e9999.k2=4"
    path.write_text(json.dumps(document))
    monkeypatch.setenv("TORCHPLAN_CACHE", str(tmp_path))  # another cuDNN has no timings yet
    with pytest.raises(torchplan.PlanError, match="refuses it"):
        torchplan.apply(stock, path, on_miss="error")
    with pytest.warns(torchplan.FallbackWarning, match=r"1 of .*e9999.k2=4 in layer '2' \(cuDNN"):
        torchplan.apply(stock, path, on_miss="tune")
    assert_close(passes(stock, x), expected)
    now = rows(stock, x)
    raced = [row for row in now if sum(it["error"] is not None for it in row["candidates"]) > 1]
    assert [row["layer"] for row in raced] == ["2"]
    assert all(
        chosen[row["layer"], row["direction"]] == row["ran"] for row in now if row not in raced
    )


def test_each_direction_launches_the_engine_that_it_is_pinned_to(stand_in):
    layer, x = build("3x3", "cpu")
    pins = {"forward": "cudnn.e1", "grad_input": "cudnn.e0.cl", "grad_weight": "cudnn.e20"}
    torchplan.pin(layer, "*", **pins)
    passes(layer, x)
    stand_in.conv.launches.clear()
    passes(layer, x)
    assert [each.engine for each in stand_in.conv.launches] == [1, 0, 20]
    found = rows(layer, x.requires_grad_())
    assert {row["direction"]: row["ran"] for row in found} == pins
    assert "not deterministic" in found[-1]["note"]


def test_knobs_reach_cudnn_and_aligned_operands_are_not_copied(stand_in):
    layer, x = build("3x3", "cpu")
    problem = problem_of(layer, x)
    (engine,) = candidates_for(problem, "cudnn.e28.k2=3.k3=0")
    result = engine.prepare(problem, "contiguous").run(x, layer.weight.detach(), None)
    (launch,) = stand_in.conv.launches
    assert (launch.engine, sorted(launch.knobs.values())) == (28, [0, 3])
    assert launch.addresses == [each.data_ptr() for each in (x, layer.weight, result)]


def test_a_launch_refuses_other_operands_and_more_workspace_than_it_declared(stand_in, monkeypatch):
    layer, x = build("3x3", "cpu")
    problem, weight = problem_of(layer, x), layer.weight.detach()
    (engine,) = candidates_for(problem, "cudnn.e2")
    run = engine.prepare(problem, "contiguous").run
    for operands in ((x[:1], weight, None), (x.double(), weight.double(), None)):
        with pytest.raises(torchplan.Error, match="An engine for"):
            run(*operands)
    less = engine.facts(problem)._replace(workspace=1)
    monkeypatch.setattr(engine, "facts", lambda _: less)
    with pytest.raises(torchplan.Error, match="1 B was planned"):
        engine.prepare(problem, "contiguous")
    assert not stand_in.conv.launches


FAULTS = {
    "wrong values": lambda answer: answer.flip(-1),
    "no values": lambda answer: None,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_engine_is_caught_before_its_first_use(stand_in, fault):
    stand_in.conv.fault = lambda it, answer: FAULTS[fault](answer) if it.engine == 1 else answer
    layer, x = build("3x3", "cpu")
    torchplan.pin(layer.eval(), "*", "cudnn")
    tune_regardless(layer, x)
    (row,) = rows(layer, x)
    assert (
        candidates(row)["cudnn.e1"]["status"] == "wrong" and candidates(row)["cudnn.e0"]["seconds"]
    )
    torchplan.reset(layer)
    torchplan.pin(layer, "*", forward="cudnn.e1")
    with pytest.raises(torchplan.RuleError, match=r"is off by|not finite"):
        layer(x)


def test_running_out_of_memory_drops_that_engine_alone(stand_in, monkeypatch):
    new_empty = torch.Tensor.new_empty

    def scarce(like, size, *more, **options):
        if options.get("dtype") == torch.uint8 and size > 10_000:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return new_empty(like, size, *more, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", scarce)
    layer, x = build("3x3", "cpu")
    expected = layer(x)
    torchplan.pin(layer.eval(), "*", "cudnn")
    tune_regardless(layer, x)
    (row,) = rows(layer, x)
    assert candidates(row)["cudnn.e2"]["reasons"] == ["raised OutOfMemoryError: CUDA out of memory"]
    assert_close(layer(x), expected)
    assert 0 < max(each.workspace for each in stand_in.conv.launches) <= 10_000


def test_an_engine_stops_computing_in_tf32_once_that_is_turned_off(stand_in, tf32):
    tf32(True)
    layer, x = build("3x3", "cpu")
    problem, expected = problem_of(layer, x), layer(x)
    engine = next(each for each in able(problem) if "tensor cores (TF32)" in each.notes(problem))
    run = engine.prepare(problem, "contiguous").run
    run(x, layer.weight.detach(), None)
    tf32(False)
    with pytest.warns(torchplan.FallbackWarning, match="TF32 was turned off"):
        assert torch.equal(run(x, layer.weight, None), expected)
    assert len(stand_in.conv.launches) == 1


def test_output_padding_that_cudnn_cannot_express_is_refused_and_not_miscomputed(stand_in):
    layer, x = nn.ConvTranspose2d(4, 4, 3, 1, 0, 2, dilation=3), torch.randn(1, 4, 5, 5)
    for direction in DIRECTIONS:
        problem = problem_of(layer, x).towards(direction)
        (member,) = candidates_for(problem, "cudnn")
        assert (
            f"cuDNN {library.version()} refuses" in Constraints().screen(member, problem).reasons[0]
        )
