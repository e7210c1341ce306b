"""What only a card can show: streams, graphs, memory, several GPUs, and full sizes.

The tests in tests/cudnn that take the `device` fixture run on a card as well.
"""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from cudnn_support import CASES, CONV_CASES, DIRECTIONS, able, conv_problem, problems_of
from support import Call, assert_close, candidates, ran, rows, tune_regardless
from torch import nn

import torchplan
from torchplan.candidates import OPERATIONS
from torchplan.native.cudnn import gpu, profiles
from torchplan.selftest.checks import CHECKS, Skip

pytestmark = pytest.mark.gpu

MIB = 1 << 20
TOLERANCES = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}


@pytest.fixture(autouse=True)
def exact_and_tidy(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    yield
    torch.cuda.empty_cache()


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


@contextlib.contextmanager
def peak():
    """A list that gets the most bytes that the block added."""
    found, before = [], torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    yield found
    found.append(torch.cuda.max_memory_allocated() - before)


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_of_the_self_test(name):
    reasons = []
    for _, check in (parts := [*CHECKS[name]("cuda:0")]):
        try:
            check()
        except Skip as reason:
            reasons.append(str(reason))
    if len(reasons) == len(parts):
        pytest.skip(reasons[0])


def operands_of(problem):
    shapes = (problem.input, problem.weight, problem.output)
    x, weight, grad = (torch.randn(shape, device="cuda") for shape in shapes)
    return (x, weight, None) if problem.direction == "forward" else (grad, weight, x)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_at_full_size_each_engine_is_right_repeatable_and_within_its_workspace(
    direction, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    problem = conv_problem(direction)
    operands = operands_of(problem)
    error_of = OPERATIONS["conv2d"].judge(problem, operands)
    for engine in able(problem):
        run = engine.prepare(problem, engine.layout).run
        with peak() as added:
            result = run(*operands)
        # The allocator may hand out a block that is up to 1 MiB larger than each of four requests.
        assert added[0] <= engine.workspace(problem) + result.nbytes + 4 * MIB, engine
        assert error_of(result) < 3e-3 and not result.isnan().any(), engine
        if engine.is_deterministic(problem):
            assert all(torch.equal(run(*operands), result) for _ in range(3)), engine
        del result


def test_a_workspace_limit_bounds_the_peak_of_a_tuned_layer():
    layer, x = nn.Conv2d(64, 64, 3, padding=1).cuda().eval(), torch.randn(32, 64, 56, 56).cuda()
    torchplan.pin(layer, "*", "cudnn")
    tune_regardless(layer, x, max_workspace=MIB)
    with torch.no_grad():
        layer(x)
        with peak() as added:
            y = layer(x)
    assert added[0] <= y.nbytes + 3 * MIB


def test_an_engine_that_runs_out_of_memory_is_dropped():
    layer, x = nn.Conv2d(64, 64, 5, padding=2).cuda().eval(), torch.randn(16, 64, 56, 56).cuda()
    torchplan.pin(layer, "*", "cudnn")
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 200 * MIB  # the unfolded input alone takes 306 MiB
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        tune_regardless(layer, x, max_workspace="8GiB")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    (row,) = rows(layer, x)
    assert row["ran"].startswith("cudnn.e")
    assert any("OutOfMemory" in reason for it in row["candidates"] for reason in it["reasons"])


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_recorded_profile_says_of_an_engine_what_the_card_does(direction, tmp_path):
    def listing():
        return {it.name: (it.workspace(problem), it.notes(problem)) for it in able(problem)}

    problem = conv_problem(direction, dtype="float16", layout="channels_last")
    (tmp_path / "card.json").write_text(profiles.record())
    live = listing()
    with gpu.pretending(profiles.load(str(tmp_path / "card.json"))):
        recorded = listing()
    shared = live.keys() & recorded.keys()
    assert len(shared) > len(recorded) / 2
    assert {name: live[name] for name in shared} == {name: recorded[name] for name in shared}


@pytest.mark.parametrize("name", CONV_CASES)
def test_a_reported_case_runs_on_an_engine_and_its_far_corner_is_right(name):
    case = CASES[name]
    (problem, *_) = problems_of(case)
    if torch.cuda.mem_get_info()[0] < 6 * problem.bytes_of(problem.input, problem.output):
        pytest.skip("needs more GPU memory")
    layer, x = case.build("cuda")
    wide = copy.deepcopy(layer).to("cpu", torch.float64)
    torchplan.pin(layer, "*", "cudnn")
    torchplan.require(layer, "*", max_workspace="8GiB", deterministic=case.fault == "determinism")
    with torch.set_grad_enabled(case.training):
        y = layer(x)
    if case.training:
        y.backward(torch.ones_like(y))
        assert x.grad.isfinite().all()
    # A corner that starts on a step of the filter gives the same last outputs as the whole.
    sides = zip(x.shape[2:], problem.filter, problem.stride, problem.dilation, strict=True)
    starts = (max(n - k * gap - 4 * stride, 0) // stride * stride for n, k, stride, gap in sides)
    corner = x.detach()[(slice(-1, None), slice(None), *(slice(start, None) for start in starts))]
    last = (-1, slice(None), *[-1] * problem.rank)
    assert_close(y.detach()[last].cpu(), wide(corner.cpu().double())[last], TOLERANCES[case.dtype])


@pytest.mark.parametrize(
    ("layer", "shape", "rivals"),
    [
        (nn.Conv2d(16, 16, 3, groups=16), (4, 16, 20, 20), ["aten.depthwise", "cudnn"]),
        (nn.Conv2d(16, 16, 3), (4, 16, 20, 20), ["aten.im2col", "cudnn"]),
        (nn.BatchNorm2d(16), (4, 16, 20, 20), ["aten.plain", "aten.channels_last", "cudnn"]),
        (nn.BatchNorm1d(16), (2000, 16), ["aten.plain", "cudnn"]),
        (Recurrent(16, 32), (10, 4, 16), ["aten.native", "cudnn", "cudnn.standard"]),
    ],
)
def test_the_rivals_of_cudnn_run_and_agree(layer, shape, rivals):
    x = torch.randn(shape)
    expected = copy.deepcopy(layer).double()(x.double())
    for rival in rivals:
        model = copy.deepcopy(layer).cuda()
        torchplan.pin(model, "*", rival)
        assert_close(model(x.cuda()).cpu(), expected)
        assert ran(model, x.cuda())["", "forward"].startswith(rival)


@pytest.mark.parametrize("backend", ["aten.math", "aten.flash", "aten.efficient", "cudnn"])
def test_each_attention_backend_runs_and_agrees(backend):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")
    model = Call(lambda _, *given: F.scaled_dot_product_attention(*given, is_causal=True))
    inputs = tuple(torch.randn(2, 4, 128, 64, device="cuda").half() for _ in range(3))
    expected = model(*(each.cpu().double() for each in inputs))
    torchplan.pin(model, "*", backend, op="attention")
    assert_close(model(*inputs).cpu(), expected, TOLERANCES["float16"])
    both = rows(model, tuple(each.requires_grad_() for each in inputs))
    assert [row["ran"] for row in both] == [backend] * 2
    assert all(candidates(row)[backend]["status"] == "ok" for row in both)


@pytest.mark.filterwarnings("ignore:.*contiguous chunk")
def test_weights_that_torch_has_flattened_are_not_copied():
    layer, x = Recurrent(1024, 1024).cuda().eval(), torch.randn(1, 1, 1024, device="cuda")
    weights = sum(each.nbytes for each in layer.parameters())
    torchplan.pin(layer, "*", "cudnn.standard")
    (row,) = rows(layer, x)
    with torch.no_grad():
        layer(x)
        with peak() as added:
            layer(x)
    assert added[0] < candidates(row)["cudnn.standard"]["workspace"] - weights // 2
    assert "flatten" not in row["note"]
    layer.weight_hh_l0.data = layer.weight_hh_l0.data.clone()
    assert "flatten_parameters" in rows(layer, x)[0]["note"]
