"""What PyTorch does on a GPU, as far as that can be shown without one."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from cudnn_support import conv_problem
from support import Call, assert_close, conv, image, tune_regardless
from torch import nn

import torchplan
from torchplan.candidates import OPERATIONS, candidates_for
from torchplan.candidates.attention import backends
from torchplan.candidates.attention import operation as attention_operation
from torchplan.candidates.attention.problem import AttentionProblem
from torchplan.candidates.pool.problem import PoolProblem
from torchplan.native import private
from torchplan.nouns import machine
from torchplan.nouns.timing import Conditions, Trial
from torchplan.placement import devices
from torchplan.planning.bench import Bench
from torchplan.planning.constraints import Constraints
from torchplan.tuning.first_pass import FirstPass


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def precision():
    """A function that sets one of torch's `fp32_precision` flags until the test ends."""
    before = []

    def lower(flags, value):
        before.append((flags, flags.fp32_precision))
        flags.fp32_precision = value

    yield lower
    for flags, value in reversed(before):
        flags.fp32_precision = value


@pytest.mark.parametrize(
    ("layer", "shape", "operator"),
    [
        (nn.Upsample(scale_factor=2, mode="bilinear"), (2, 3, 5, 6), "upsample_bilinear2d"),
        (nn.Upsample((4, 7, 9), mode="trilinear"), (2, 3, 3, 4, 5), "upsample_trilinear3d"),
        (nn.MaxPool3d(3, 2, 1), (2, 3, 5, 6, 7), "max_pool3d_with_indices"),
    ],
)
def test_tuning_calls_no_gradient_operator_that_raises_under_the_flag(
    layer, shape, operator, deterministic, monkeypatch
):
    raising = mock.Mock(side_effect=RuntimeError("does not have a deterministic implementation"))
    monkeypatch.setitem(private.gradient_operators, operator, raising)
    stock = Call(lambda m, x: m.layer(x * m.scale), layer=layer, scale=nn.Parameter(torch.ones(())))
    model, x = copy.deepcopy(stock.train()), torch.randn(shape, requires_grad=True)
    torchplan.pin(model, "layer", "aten.channels_last")
    tune_regardless(model, x)
    assert_close(*(torch.autograd.grad(it(x).square().sum(), x) for it in (model, stock)))
    assert not raising.called


def test_recurrent_layers_are_cast_to_float16_whatever_autocast_asks(monkeypatch):
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda _: torch.bfloat16)
    assert OPERATIONS["lstm"].autocast_dtype("cuda") is torch.float16
    assert OPERATIONS["lstm"].autocast_dtype("cpu") is torch.bfloat16


@pytest.mark.parametrize("name", ["aten.im2col", "gemm.patches", "fft.large"])
def test_matrix_products_do_not_bring_tf32_into_a_convolution(name, precision):
    precision(torch.backends.cuda.matmul, "tf32")
    precision(torch.backends.cudnn.conv, "ieee")
    problem = conv_problem()
    (candidate,) = candidates_for(problem, name)
    assert any("TF32" in it for it in candidate.refusals(problem))
    precision(torch.backends.cudnn.conv, "tf32")
    assert not any("TF32" in it for it in candidate.refusals(problem))


def test_the_separable_gradient_escapes_a_lower_precision_of_products(precision, monkeypatch):
    stock = nn.Sequential(conv(), nn.Upsample(scale_factor=3, mode="bicubic"))
    model, x = copy.deepcopy(stock), image().requires_grad_()
    torchplan.pin(model, "1", grad_input="gemm.separable")
    expected = torch.autograd.grad(stock(x).square().sum(), x)
    precision(torch.backends.mkldnn.matmul, "bf16")

    def coarse(left, right):
        narrow = left.dtype is torch.float32
        return torch.matmul(left.bfloat16().float() if narrow else left, right)

    monkeypatch.setattr(torch.Tensor, "__matmul__", coarse)
    assert_close(torch.autograd.grad(model(x).square().sum(), x), expected)


def test_on_a_gpu_no_packed_weights_are_kept_and_watched():
    trials = [
        Constraints().screen(*candidates_for(problem, "fft.large"), problem)
        for problem in (conv_problem(), conv_problem(device="cpu"))
    ]
    assert trials[0].packed == 0 < trials[1].packed


def attention(direction="forward"):
    sizes = {"input": (1, 2, 5, 8), "key": (1, 2, 5, 8), "value_size": 8, "dtype": "float16"}
    return AttentionProblem(
        op="scaled_dot_product_attention", direction=direction, device="cuda", **sizes
    )


@pytest.mark.parametrize("backend", [backends.Flash(), backends.Efficient()])
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_attention_that_pytorch_does_not_allow_goes_to_stock(backend):
    """It allows none of these on tensors of the CPU."""
    tensors = [torch.randn(1, 2, 5, 8) for _ in range(3)]
    with pytest.warns(torchplan.FallbackWarning, match=f"does not let {backend.name}"):
        result = backend.run(attention(), *tensors, None, 0.0, None)
    assert torch.equal(result, F.scaled_dot_product_attention(*tensors))


def test_pytorch_is_told_the_rate_of_dropout(monkeypatch):
    monkeypatch.setitem(backends._CAN_USE, "cudnn", lambda it: it.dropout * 16 % 1 == 0)
    monkeypatch.setattr(backends.Cudnn, "attend", lambda _, __, tensors, *rest: tensors[0])
    tensors = [torch.randn(1, 2, 5, 8) for _ in range(3)]
    assert backends.Cudnn().run(attention(), *tensors, None, 0.125, None).equal(tensors[0])
    with pytest.warns(torchplan.FallbackWarning, match="does not let cudnn"):
        assert not backends.Cudnn().run(attention(), *tensors, None, 0.1, None).equal(tensors[0])


def test_attentions_gradients_repeat_where_the_flag_insists(request):
    def repeating():
        fused = (backends.Flash(), backends.Efficient(), backends.Cudnn())
        return [it.name for it in fused if it.is_deterministic(attention("backward"))]

    assert repeating() == []
    request.getfixturevalue("deterministic")
    assert repeating() == ["aten.flash", "aten.efficient"]
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert repeating() == []


@pytest.mark.parametrize(("share", "free"), [(1.0, 650), (0.25, 150), (0.05, 0)])
def test_free_memory_is_within_the_share_of_the_process(share, free):
    answers = {"mem_get_info": (500, 1000), "memory_reserved": 250, "memory_allocated": 100}
    answers["get_per_process_memory_fraction"] = share
    with mock.patch.multiple(
        torch.cuda, **{k: mock.Mock(return_value=v) for k, v in answers.items()}
    ):
        assert machine.free_on_card(torch.device("cuda", 0)) == free


def test_the_best_card_is_found_without_a_context_on_each(monkeypatch):
    monkeypatch.setattr(
        devices, "_accelerators", lambda: [torch.device("cuda", n) for n in range(3)]
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(total_memory=9))
    monkeypatch.setattr(torch.cuda, "device_memory_used", lambda card: [5, 2, 7][card.index])
    monkeypatch.setattr(torch.cuda, "mem_get_info", None)
    assert torchplan.best_device() == torch.device("cuda", 1)


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_attention_that_pytorch_does_not_allow_is_refused_in_a_race(monkeypatch):
    monkeypatch.setitem(backends._CAN_USE, "cudnn", lambda it: it.dropout == 0)
    operands = (*(torch.randn(1, 2, 5, 8) for _ in range(3)), None, 0.1, None)
    Bench(attention(), Conditions(), operands, Constraints()).check(
        backends.Cudnn(), trial := Trial("")
    )
    assert trial.status == "unsupported"


@pytest.mark.parametrize("mask", [None, torch.rand(3, 1, 9, 7) > 0.2, torch.randn(9, 7)])
def test_the_gradients_of_large_attention_are_judged_on_two_heads(mask, monkeypatch):
    monkeypatch.setattr(attention_operation, "_MANY_SCORES", 0)
    operation, shapes = (
        OPERATIONS["scaled_dot_product_attention"],
        [(3, 4, 9, 8), *[(3, 2, 7, 8)] * 2],
    )
    operands = (*(torch.randn(it, requires_grad=True) for it in shapes), mask, 0.0, None)
    problem = operation.problem(operands, (False, True, False)).towards("backward")
    error_of = operation.judge(problem, operands)
    results = operation.exercise(problem, lambda *it: backends.call(it, False, True), operands)
    assert error_of(results) < 1e-5
    results[1][1][-1, -1, 3] += 1
    assert error_of(results) > 1e-2


def test_a_layer_that_is_too_large_for_float64_stays_on_stock(monkeypatch):
    def judge(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(type(OPERATIONS["conv2d"]), "judge", judge)
    assert tune_regardless(conv().eval(), image()).outcome.kept_stock


def test_a_check_that_is_remembered_does_not_look_at_the_operands(monkeypatch):
    model = Call(lambda _, *given: F.scaled_dot_product_attention(*given))
    torchplan.pin(model, "*", "aten.math")
    query, key = torch.randn(1, 2, 1, 8), torch.randn(1, 2, 9, 8)
    model(query, key[:, :, :8], key[:, :, :8])
    monkeypatch.setattr("torchplan.planning.bench._telling", None)
    assert_close(model(query, key, key), F.scaled_dot_product_attention(query, key, key))


def test_the_first_pass_keeps_the_backward_pass_on_its_own_thread():
    with FirstPass(holding=True).lookout():
        assert not torch.autograd.is_multithreading_enabled()
    assert torch.autograd.is_multithreading_enabled()


def test_no_race_makes_thousands_of_launches():
    problem = conv_problem(input=(64, 256, 14, 14), weight=(256, 256, 3, 3))
    (small,) = candidates_for(problem, "chunked.small")
    with mock.patch("torchplan.candidates.conv.stock.Stock.workspace", return_value=70 << 20):
        assert "launches" in small.hopeless(problem, "contiguous")


@pytest.mark.parametrize(("stride", "repeats"), [(2, True), (1, False)])
def test_windows_that_lie_apart_have_a_gradient_that_repeats(stride, repeats, request):
    sizes = {"kernel": (2,) * 3, "stride": (stride,) * 3, "padding": (0,) * 3, "dilation": (1,) * 3}
    call = {"op": "max_pool3d", "direction": "grad_input", "device": "cuda", "dtype": "float32"}
    problem = PoolProblem(**call, input=(1, 2, 4, 4, 4), **sizes)
    (stock,) = candidates_for(problem, "torch")
    assert stock.is_deterministic(problem) == repeats
    request.getfixturevalue("deterministic")
    assert stock.is_deterministic(problem)
