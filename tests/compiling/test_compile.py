"""Choices and pins under torch.compile. Most tests stop short of Inductor, which needs g++."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import Block, Call, Functional, assert_close, conv, gradients, image, pinned, small_cnn
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchplan
from torchplan.candidates import OPERATIONS
from torchplan.native.conv import NativeConv


def compiled(model, **options):
    return torch.compile(model, **{"backend": "aot_eager", "fullgraph": True} | options)


class Counted(torchplan.Candidate):
    """Stock's arithmetic under another name."""

    def __init__(self, op, name="counted"):
        self.name, self.ops, self.directions = name, (op,), OPERATIONS[op].directions
        self.calls = []

    def run(self, problem, *operands):
        self.calls.append(problem.direction)
        return OPERATIONS[problem.op].candidates[0].prepare(problem, problem.layout).run(*operands)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_pins_hold_in_modules_and_in_functional_calls(backend, native_calls):
    (model, stock), x = pinned(small_cnn()), image()
    run = compiled(model, backend=backend)
    with torch.no_grad():
        run(x), native_calls.clear()
        assert_close(run(x), stock(x))
    assert [name[:8] for name in native_calls] == ["winograd"] * 4


def attention(self, x):
    return F.scaled_dot_product_attention(x, x.cos(), x.sin(), is_causal=True)


LAYERS = {
    "conv2d": conv,
    "conv_transpose2d": lambda: nn.ConvTranspose2d(8, 4, 3, 2, output_padding=1),
    "linear": lambda: nn.Linear(12, 5),
    "max_pool2d": lambda: nn.MaxPool2d(3, 2, 1),
    "adaptive_avg_pool2d": lambda: nn.AdaptiveAvgPool2d(5),
    "interpolate": lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"),
    "batch_norm": lambda: nn.BatchNorm2d(8),
    "scaled_dot_product_attention": lambda: Call(attention),
}


@pytest.mark.parametrize("op", LAYERS)
def test_a_pin_holds_in_every_direction(op, registered):
    registered(counted := Counted(op))
    (model, stock), x = pinned(nn.Sequential(LAYERS[op]()), "counted"), image()
    run = compiled(model)
    gradients(run, x), gradients(stock, x), counted.calls.clear()
    assert_close(gradients(run, x), gradients(stock, x))
    assert set(counted.calls) == set(counted.directions) - {"forward"} | set(counted.calls[:1])
    assert_close([*model.buffers(), x], [*stock.buffers(), x])
    with torch.no_grad():
        counted.calls.clear()
        assert_close(run(x), stock(x))
    assert counted.calls[-1] == "forward"


def test_dropout_drops_the_same_elements_in_both_passes():
    def forward(self, q, v):
        return F.scaled_dot_product_attention(q, q, v, dropout_p=0.5)

    model, _ = pinned(Call(forward), "aten.math")
    q, v = torch.randn(1, 1, 6, 4), torch.eye(6)[None, None].requires_grad_()
    run = compiled(model)
    weights = run(q, v)
    assert_close(torch.autograd.grad(weights, v, v.detach())[0], weights.mT)
    assert (weights == 0).any() and not torch.equal(weights, run(q, v))


def test_pins_reach_inside_a_transformer_layer(registered):
    registered(counted := Counted("linear"))
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    (model, stock), x = pinned(layer, "counted"), torch.randn(2, 5, 8)
    run = compiled(model)
    with torch.no_grad():
        run(x), counted.calls.clear()
        assert_close(run(x), stock(x))
    assert len(counted.calls) == 4 and torch.backends.mha.get_fastpath_enabled()


@torch.no_grad()
def test_keywords_that_only_stock_takes_go_to_stock():
    def forward(self, x):
        mean, variance = x.new_zeros(8), x.new_ones(8)
        return torch.batch_norm(x, None, None, mean, variance, False, 0.1, 1, cudnn_enabled=True)

    model, x = Call(forward), image()
    expected = model(x)
    torchplan.pin(model, "*", "aten", op="batch_norm")
    with pytest.warns(torchplan.FallbackWarning, match="unusual arguments"):
        assert_close(compiled(model)(x), expected)


def test_a_recurrent_layer_keeps_its_pin_across_its_graph_break(registered):
    registered(counted := Counted("lstm"))
    model, stock = pinned(
        Call(lambda m, x: m.lstm(x.sin())[0].cos(), lstm=nn.LSTM(4, 4)), "counted"
    )
    x = torch.randn(3, 2, 4)
    assert_close(compiled(model, fullgraph=False)(x), stock(x))
    assert counted.calls


def test_a_graph_break_inside_a_scope(native_calls):
    def forward(self, x):
        x = F.conv2d(self.child(x), self.weight)
        torch._dynamo.graph_break()
        return self.child(F.conv2d(x, self.weight))

    (model, stock), x = pinned(Call(forward, weight=torch.randn(8, 8, 3, 3), child=conv())), image()
    torchplan.pin(model, "child", "direct")
    run = compiled(model, fullgraph=False)
    with torch.no_grad():
        run(x), native_calls.clear()
        assert_close(run(x), stock(x))
    assert [name[:4] for name in native_calls] == ["dire", "wino", "wino", "dire"]
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize("inner", ["function", "module", "condition"])
def test_pins_hold_inside_checkpoints_and_conditions(inner, native_calls):
    def forward(self, x):
        def function(y):
            return F.conv2d(y, self.weight, padding=1).sin()

        if inner == "condition":
            return torch.cond(x.sum() < 1e9, function, lambda y: y.cos(), (x,))
        return checkpoint(function if inner == "function" else self.child, x, use_reentrant=False)

    (model, stock), x = (
        pinned(Call(forward, weight=torch.randn(8, 8, 3, 3) / 8, child=conv())),
        image(),
    )
    assert_close(gradients(compiled(model), x), gradients(stock, x))
    assert native_calls


def test_a_child_pinned_to_stock_is_not_caught_by_its_parent(native_calls):
    def forward(self, x):
        return F.conv2d(self.child(x), self.weight)

    (model, stock), x = pinned(Call(forward, weight=torch.randn(8, 8, 3, 3), child=conv())), image()
    torchplan.pin(model, "child", "torch")
    run = compiled(model)
    run(x), native_calls.clear()
    assert_close(run(x), stock(x))
    assert len(native_calls) == 1


@torch.no_grad()
def test_changing_the_plan_reaches_compiled_code(native_calls):
    model, x = nn.Sequential(conv(), nn.MaxPool2d(2), Functional()).eval(), image()
    run, expected = compiled(model), model(x)

    def kernels():
        run(x), native_calls.clear()
        assert_close(run(x), expected)
        return [name[:4] for name in native_calls]

    assert kernels() == []
    torchplan.pin(model, "0", "winograd")
    assert kernels() == ["wino"]
    torchplan.pin(model, "*", "direct")
    assert kernels() == ["dire", "dire"]
    torchplan.pin(model, "2", "winograd")
    assert kernels() == ["dire", "wino"]
    torchplan.reset(model)
    assert kernels() == []


@torch.no_grad()
def test_like_blocks_share_their_code_and_keep_their_own_pins(native_calls):
    pairs, x = (
        [pinned(Block().eval(), ("winograd", "direct")[n % 2], op="conv") for n in range(12)],
        image(),
    )
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for number, (model, stock) in enumerate(pairs):
        assert_close(compiled(model, backend=backend)(x), stock(x))
        assert native_calls[-1].startswith(("winograd", "direct")[number % 2])
    assert len(graphs) == 1


@torch.no_grad()
def test_packed_weights_are_kept_and_never_stale(monkeypatch):
    (model, _), x, packs, pack = pinned(nn.Sequential(conv()).eval()), image(), [], NativeConv.pack
    monkeypatch.setattr(NativeConv, "pack", lambda *given: packs.append(0) or pack(*given))
    run, layer = compiled(model), model[0]
    changes = [
        lambda: layer.weight.mul_(2),
        lambda: layer.weight.data.neg_(),
        lambda: model.load_state_dict(nn.Sequential(conv()).state_dict(), assign=True),
        lambda: torchplan.refresh(model),
    ]
    run(x)
    for change in changes:
        change(), packs.clear()
        for _ in range(3):
            assert_close(run(x), F.conv2d(x, layer.weight, layer.bias, padding=1))
        assert len(packs) == 1


@torch.no_grad()
def test_sizes_may_be_dynamic(native_calls):
    model, stock = pinned(small_cnn(), "direct")
    run = compiled(model, dynamic=True)
    for x in (image(side=12), image(side=19, batch=3), image(batch=0)):
        native_calls.clear()
        assert_close(run(x), stock(x))
        assert native_calls or not len(x)


def test_a_pin_holds_under_autocast(registered):
    registered(counted := Counted("conv2d"))
    (model, stock), x = pinned(nn.Sequential(conv()), "counted"), image()
    with torch.autocast("cpu"):
        result, expected = compiled(model)(x), stock(x)
    assert result.dtype == expected.dtype and counted.calls
    assert_close(result, expected, 2e-2)


def test_strides_are_stocks():
    model, stock = pinned(nn.Sequential(conv(), nn.MaxPool2d(2)), "aten")
    run = compiled(model)
    for x in (image(), image().contiguous(memory_format=torch.channels_last)):
        assert run(x).stride() == stock(x).stride()


def test_a_pin_that_cannot_run_raises():
    model, _ = pinned(nn.Sequential(Functional()))
    with pytest.raises(torchplan.RuleError, match="float32"):
        compiled(model.double())(image().double())


@torch.no_grad()
def test_on_miss_holds():
    model, x = nn.Sequential(conv()).eval(), image()
    stock = copy.deepcopy(model)
    torchplan.tune(model)
    assert_close(compiled(model)(x), stock(x))
    assert "2x8x12x12" in str(torchplan.plan_of(model))
    torchplan.apply(model, torchplan.plan_of(model), on_miss="error")
    with pytest.raises(torchplan.PlanError, match="on_miss"):
        compiled(model)(image(side=9))


@torch.no_grad()
def test_a_rule_to_flush_denormals_holds():
    model, x = nn.Sequential(conv(bias=False)), torch.full((1, 8, 6, 6), 1e-39)
    assert model(x).any()
    torchplan.require(model, "*", flush_denormals=True)
    assert not compiled(model)(x).any()


def test_torch_func_inside_gets_stock_and_a_warning():
    (model, stock), x = pinned(conv()), image()
    with pytest.warns(torchplan.FallbackWarning, match="torch.func"):
        assert_close(compiled(torch.vmap(lambda x: model(x)))(x[:, None]), stock(x)[:, None])


def exported_graph(strict):
    return lambda model, x: torch.export.export(model, (x,), strict=strict).graph_module.code


def onnx_graph(model, x):
    onnx = pytest.importorskip("onnx")
    torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False)
    graph = onnx.load_from_string(file.getvalue()).graph
    return " ".join(node.op_type for node in graph.node)


@pytest.mark.parametrize(
    "graph_of",
    [
        exported_graph(strict=False),
        exported_graph(strict=True),
        lambda model, x: [
            n.kind() for n in torch.jit.trace(model, x, check_trace=False).inlined_graph.nodes()
        ],
        onnx_graph,
    ],
    ids=["export", "strict export", "trace", "onnx"],
)
def test_plain_exporters_give_the_stock_graph(graph_of):
    (model, stock), x = pinned(small_cnn()), image()
    compiled(model)(x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert graph_of(model, x) == graph_of(stock, x)
    assert any(each.category is torchplan.FallbackWarning for each in caught)


@torch.no_grad()
@pytest.mark.native
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_kernel_that_fuses_in_float32_gets_16_bit_rows_widened(dtype):
    model, stock = pinned(nn.Sequential(nn.Linear(12, 5)).to(dtype).eval(), "gemm.adaptive")
    x = image().to(dtype)
    assert_close(compiled(model)(x), stock(x), 1e-2)
