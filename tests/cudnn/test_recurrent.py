"""cuDNN's recurrent algorithms inside models, and what is said of stock PyTorch's."""

import copy

import pytest
import torch
from cudnn_support import needs_cudnn
from support import assert_close, candidates, rows
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import torchplan
from torchplan.candidates.rnn.cudnn import NAMES
from torchplan.candidates.rnn.problem import RnnProblem
from torchplan.candidates.rnn.stock_algorithm import stock_algorithm
from torchplan.common.trees import tensors_in
from torchplan.native.cudnn.gpu import Model

pytestmark = [needs_cudnn, pytest.mark.filterwarnings("ignore:.*(oneDNN|contiguous chunk)")]

LAYERS = {
    "lstm": lambda: nn.LSTM(6, 8),
    "deep lstm": lambda: nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True),
    "projecting lstm": lambda: nn.LSTM(6, 8, 2, bidirectional=True, proj_size=4),
    "unbiased lstm": lambda: nn.LSTM(6, 8, 2, bias=False, proj_size=4),
    "gru": lambda: nn.GRU(6, 8, 2),
    "tanh": lambda: nn.RNN(6, 8, bidirectional=True, bias=False),
    "relu": lambda: nn.RNN(6, 8, 2, nonlinearity="relu", batch_first=True),
}


def passes(layer, x, arrange=lambda x: x):
    """The outputs and every gradient, from a first state that is not zero."""
    like = next(layer.parameters())
    x = x.to(like).requires_grad_()
    with torch.no_grad():
        shapes = [each.shape for each in tensors_in(layer(arrange(x))[1])]
    states = [torch.arange(s.numel()).view(s).sin().to(like).requires_grad_() for s in shapes]
    y, last = layer(arrange(x), tuple(states) if len(states) == 2 else states[0])
    outputs = [y.data if isinstance(y, PackedSequence) else y, *tensors_in(last)]
    seeds = [torch.arange(each.numel()).view(each.shape).cos().to(like) for each in outputs]
    gradients = torch.autograd.grad(outputs, [x, *states, *layer.parameters()], seeds)
    return [each.cpu() for each in (*outputs, *gradients)]


def pinned(layer, device, name="cudnn.standard", dtype=torch.float32):
    """The layer, pinned, and a float64 copy of it on the CPU."""
    layer = layer.to(device, dtype)
    wide = copy.deepcopy(layer).to("cpu", torch.float64)
    torchplan.pin(layer, "*", name)
    return layer, wide


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-10)])
@pytest.mark.parametrize("name", LAYERS)
def test_the_standard_algorithm_gives_stocks_answers(device, name, dtype, tolerance):
    (layer, wide), x = pinned(LAYERS[name](), device, dtype=dtype), torch.randn(5, 3, 6)
    assert_close(passes(layer, x), passes(wide, x), tolerance)
    with torch.no_grad():
        assert_close(layer(x.to(device, dtype))[0].cpu(), wide(x.double())[0], tolerance)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("name", NAMES.values())
def test_each_algorithm_is_right_and_repeatable_or_says_that_it_cannot_run(device, name, kind):
    x = torch.randn(6, 8, 32)
    try:
        layer, wide = pinned(kind(32, 32), device, name)
        first = passes(layer, x)
    except torchplan.RuleError as error:
        if device == "cpu" or name == "cudnn.standard" or "not supported" not in str(error):
            raise
        pytest.skip(str(error))
    assert_close(first, passes(wide, x))
    assert all(map(torch.equal, first, passes(layer, x)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 3e-3), (torch.bfloat16, 2e-2)])
def test_sixteen_bits(device, dtype, tolerance):
    (layer, wide), x = pinned(nn.LSTM(8, 8), device, dtype=dtype), torch.randn(4, 8, 8).to(dtype)
    with torch.no_grad():
        assert_close(layer(x.to(device))[0].cpu(), wide(x.double())[0], tolerance)


def test_eval_mode_has_a_backward_pass(device):
    (layer, wide), x = pinned(nn.LSTM(1, 1).eval(), device), torch.randn(1, 1, 1)
    assert_close(passes(layer, x), passes(wide, x))


def test_a_graph_that_is_kept_gives_the_same_gradients_twice(device):
    layer, _ = pinned(nn.GRU(6, 8), device)
    loss = layer(torch.randn(5, 3, 6, device=device))[0].square().sum()
    first = torch.autograd.grad(loss, list(layer.parameters()), retain_graph=True)
    assert_close(torch.autograd.grad(loss, list(layer.parameters())), first)


def test_packed_sequences_must_be_of_one_length(device):
    (layer, wide), x = pinned(nn.LSTM(6, 8, batch_first=True), device), torch.randn(3, 5, 6)
    even = lambda x: pack_sequence(list(x))  # noqa: E731
    assert_close(passes(layer, x, even), passes(wide, x, even))
    with pytest.raises(torchplan.RuleError, match="different lengths"):
        layer(pack_sequence([x[0], x[1, :2]]).to(device))


def test_dropout_comes_from_torchs_generator(device):
    def dropped(seed):
        torch.manual_seed(seed)
        return layer(x.to(device))[0]

    make = lambda p: nn.LSTM(6, 8, 3, dropout=p, bidirectional=True)  # noqa: E731
    (layer, _), x = pinned(make(0.5), device), torch.randn(5, 3, 6)
    assert torch.equal(dropped(1), dropped(1)) and not torch.equal(dropped(1), dropped(2))
    layer, wide = pinned(make(1.0), device)
    for actual, expected in zip(passes(layer, x), passes(wide, x), strict=True):
        torch.testing.assert_close(actual.double(), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("algorithm", "name"), NAMES.items())
def test_the_algorithm_and_the_arithmetic_reach_cudnn(stand_in, tf32, algorithm, name):
    (layer, _), x = pinned(nn.LSTM(6, 8), "cpu", name), torch.randn(5, 3, 6)
    layer(x)
    tf32(True)
    layer(x)
    exact, rounding = stand_in.rnn.launches[-2:]
    assert (exact.algo, exact.mathType, rounding.algo, rounding.mathType) == (
        algorithm,
        3,
        algorithm,
        0,
    )


def flatten(layer):
    """As flatten_parameters does on CUDA: the matrices, then the biases, in one buffer."""
    weights = sorted(layer.parameters(), key=lambda each: -each.dim())
    memory = torch.zeros(sum(map(torch.numel, weights)) + 64)
    start = -memory.data_ptr() % 256 // 4
    for weight in weights:
        weight.data = memory[start : start + weight.numel()].view(weight.shape).copy_(weight.data)
        start += weight.numel()


def test_flat_weights_are_read_where_they_lie_and_others_get_a_warning(stand_in):
    (layer, wide), x = pinned(nn.LSTM(6, 8, 2), "cpu"), torch.randn(5, 3, 6)
    assert "call flatten_parameters()" in rows(layer, x)[0]["note"]
    assert stand_in.rnn.launches[-1].weights != layer.weight_ih_l0.data_ptr()
    flatten(layer)
    assert_close(passes(layer, x), passes(wide, x))
    assert stand_in.rnn.launches[-1].weights == layer.weight_ih_l0.data_ptr()
    assert "flatten" not in rows(layer, x)[0]["note"]
    for each in (layer, wide):  # one that has moved out must not be read from its old place
        each.bias_hh_l1.data = each.bias_hh_l1.data + 1
    assert_close(passes(layer, x), passes(wide, x))


def test_the_report_says_which_algorithm_stock_takes_in_each_pass(device):
    layer, x = nn.LSTM(4, 160).to(device), torch.randn(2, 2, 4, device=device)
    forward, backward = rows(layer, x)
    assert "cudnn.persistent_small because the hidden size is at most 192" in forward["note"]
    assert "cudnn.standard because the hidden size is over 128" in backward["note"]
    assert candidates(backward).keys() >= {"aten.native", *NAMES.values()}
    assert candidates(backward)["cudnn.standard"]["workspace"] > 4 * 4 * 160 * 160


def test_the_workspace_is_bounded_by_the_rules(stand_in):
    layer, _ = pinned(nn.GRU(6, 8), "cpu")
    needed = 4 * sum(map(torch.numel, layer.parameters())) + stand_in.rnn.WORKSPACE
    torchplan.require(layer, "*", max_workspace=needed)
    with torch.no_grad():
        layer(torch.randn(5, 3, 6))
    with pytest.raises(torchplan.RuleError, match="over the limit"):  # now with the reserve
        layer(torch.randn(5, 3, 6))


H100, V100, A40 = Model("H100", (9, 0), 132), Model("V100", (7, 0), 80), Model("A40", (8, 6), 84)


@pytest.mark.parametrize(
    ("model", "changes", "name", "reason"),
    [
        (H100, {}, "persistent", "one float16 layer"),
        (H100, {"hidden": 192}, "persistent_small", "at most 192"),
        (H100, {"op": "rnn", "hidden": 384}, "persistent_small", "at most 384"),
        (H100, {"hidden": 64, "dtype": "float64"}, "standard", "float64"),
        (H100, {"hidden": 64, "projection": 8}, "standard", "projection"),
        (H100, {"hidden": 64, "packed": 2, "input": (8, 128)}, "standard", "packed"),
        (H100, {"dtype": "float32"}, "standard", "only for float16"),
        (H100, {"layers": 2}, "standard", "one layer"),
        (H100, {"hidden": 520}, "standard", "steps of 128"),
        (H100, {"op": "gru"}, "standard", "an LSTM or"),
        (H100, {"input": (50, 12, 128)}, "standard", "steps of 8"),
        (H100, {"op": "rnn", "hidden": 896, "input": (50, 96, 128)}, "standard", "under 96"),
        (A40, {}, "standard", "another GPU than the A40"),
        (V100, {}, "persistent", "one float16 layer"),
        (V100, {"input": (19, 64, 128)}, "standard", "longer sequences"),
        (V100, {"input": (50, 80, 128)}, "standard", "another batch size"),
    ],
)
def test_stocks_rule(model, changes, name, reason):
    fields = {"op": "lstm", "dtype": "float16", "input": (50, 64, 128), "hidden": 512} | changes
    problem = RnnProblem(direction="forward", device="cuda", **fields)
    chosen, why = stock_algorithm(problem, model, backward=False)
    assert chosen == f"cudnn.{name}" and reason in why
