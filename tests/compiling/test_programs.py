"""Under torch.compile, a model that runs as a graph runs the same programs as it does eagerly."""

import copy
import gc
import weakref

import pytest
import torch
from random_models import outcome, random_model
from support import Block, Call, assert_close, conv, gradients, holding, image, pinned
from torch import nn

import torchplan
from torchplan.cli.unet import UNet
from torchplan.graph.program import Program
from torchplan.native import private, private_compiler


@pytest.fixture
def ran(monkeypatch):
    """For each program that runs, the calls that its instructions are for."""
    seen, run = [], Program.run

    def recording(self, *arguments, **keywords):
        seen.append([work.name for instruction in self.work for work in instruction])
        return run(self, *arguments, **keywords)

    monkeypatch.setattr(Program, "run", recording)

    def of(function, *inputs, **keywords):
        with torch.no_grad():
            function(*inputs, **keywords), seen.clear()
            function(*inputs, **keywords)
        return list(seen)

    return of


def norm(channels=8):
    layer = nn.BatchNorm2d(channels)
    for vector in (layer.weight.data, layer.bias.data, layer.running_mean, layer.running_var):
        vector.uniform_(0.5, 2)
    return layer


def compiled(model, **options):
    return torch.compile(model, **{"backend": "aot_eager", "fullgraph": True} | options)


@torch.no_grad()
def check(model, stock, x, **options):
    run = compiled(model, **options)
    result, expected = run(x), stock(x)
    assert_close(result, expected)
    strides = (torch.utils._pytree.tree_map(torch.Tensor.stride, it) for it in (result, expected))
    assert next(strides) == next(strides)
    return run


@pytest.mark.parametrize(
    ("backend", "freezing"), [("inductor", False), ("inductor", True), ("eager", False)]
)
def test_a_block_is_the_eager_program(ran, backend, freezing):
    def forward(m, x):
        x = m.stem(x)
        y = m.norm2(m.conv2(m.norm1(m.conv1(x)).relu_()))
        y += x
        return m.head(y.relu_())

    parts = {name: conv() for name in ("stem", "conv1", "conv2", "head")}
    model, stock = holding(Call(forward, **parts, norm1=norm(), norm2=norm()), x := image())
    with torch._inductor.config.patch(freezing=freezing):
        run = check(model, stock, x, backend=backend)
        (program,) = ran(run, x)
    assert [program] == ran(model, x) and set(program) <= {"conv2d", "copy"}


def test_the_graph_has_one_operator_and_no_weights():
    graphs = []
    backend = torch._dynamo.backends.common.aot_autograd(
        fw_compiler=lambda it, _: graphs.append(it.graph) or it
    )
    check(*holding(nn.Sequential(conv(), norm(), Block()), x := image()), x, backend=backend)
    (graph,) = graphs
    assert len(graph.find_nodes(op="placeholder")) == 2
    assert [it.target for it in graph.nodes if "torchplan" in str(it.target)] == [
        torch.ops.torchplan.program.default
    ]


def test_results_that_others_use_stay_as_they_are(ran):
    def forward(m, x):
        a = m.first(x)
        b = m.norm(a)
        c = m.second(b.relu().sin())
        d = m.third(c * m.rows)  # as long as the channels, but along another axis
        return a.view(len(a), -1), b, c, d + d, m.third(d) + m.rows

    parts = {"first": conv(), "second": conv(), "third": conv(), "norm": norm()}
    model, stock = holding(Call(forward, **parts, rows=torch.randn(8, 1)), x := image(side=8))
    assert len(ran(check(model, stock, x), x)) == 2


def test_a_unet_of_any_size(ran):
    model, stock = holding(UNet((8, 16)), image(3, 16))
    for x in (image(3, 16), image(3, 24, batch=3)):
        assert len(ran(check(model, stock, x, dynamic=True), x)) == 1


def test_an_encoder_at_any_length(ran):
    import transformers

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    model = transformers.BertModel(transformers.BertConfig(**sizes, num_hidden_layers=2)).eval()
    model, stock = pinned(model, "fused")
    torchplan.pin(model, "*", "gemm.adaptive")
    run = compiled(model)
    for shape in ((2, 5), (3, 9), (2, 17)):
        inputs = {"input_ids": torch.randint(99, shape), "attention_mask": torch.ones(shape).triu()}
        with torch.no_grad():
            assert_close(run(**inputs).to_tuple(), stock(**inputs).to_tuple())
    assert sum(it.count("linear") for it in ran(run, **inputs)) == 13


@pytest.mark.parametrize("seed", range(6))
def test_random_models(seed):
    model, stock = holding(random_model(seed), x := image(side=8))
    with torch.no_grad():
        actual, expected = outcome(compiled(model, fullgraph=False), x), outcome(stock, x)
    assert_close(actual[0], expected[0])
    assert actual[1:] == expected[1:]


def test_two_models_in_one_function(ran):
    (one, first), (two, second) = (
        holding(nn.Sequential(conv(), norm()), image()) for _ in range(2)
    )
    run = check(
        lambda x: two(one(x)).sin() + one(x),
        lambda x: second(first(x)).sin() + first(x),
        x := image(),
    )
    assert len(ran(run, x)) == 3


def test_like_models_share_their_code_and_keep_their_own_weights_and_pins(native_calls):
    graphs, x = [], image()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    candidates = ("direct", "winograd", "direct")
    pairs = [holding(nn.Sequential(conv(), norm(), conv()), x, candidate=it) for it in candidates]
    for candidate, (model, stock) in zip(candidates, pairs, strict=True):
        check(model, stock, x, backend=backend)
        assert native_calls[-1].startswith(candidate)
    assert len(graphs) == 1


def test_a_pin_on_fusion_holds_untuned(ran):
    model, stock = pinned(nn.Sequential(conv(), norm(), nn.ReLU(), conv()).eval(), "fused")
    torchplan.pin(model, "*", "direct")
    assert len(ran(check(model, stock, x := image()), x)) == 1


def test_excluding_fusion_from_a_batch_norm_holds(ran):
    model, stock = holding(nn.Sequential(conv(), norm(), nn.ReLU(), conv()), x := image())
    run = check(model, stock, x)
    assert len(ran(run, x)) == 1
    torchplan.require(model, "1", exclude="fused")
    assert len(ran(check(model, stock, x), x)) == 2


CHANGES = {
    "statistics": lambda m: m[1].running_var.mul_(3),
    "data": lambda m: m[0].weight.data.neg_(),
    "parameter": lambda m: setattr(m[0], "weight", nn.Parameter(m[0].weight * 2)),
    "attribute": lambda m: setattr(m[0], "padding", (0, 0)),
    "epsilon": lambda m: setattr(m[1], "eps", 0.5),
    "child": lambda m: m.__setitem__(2, nn.Sigmoid()),
    "another child": lambda m: m.append(nn.Tanh()),
    "training": lambda m: m[1].train(),
    "hook": lambda m: m[2].register_forward_hook(lambda _, __, y: -y),
    "forward": lambda m: setattr(m[2], "forward", torch.cos),
    "class": lambda m: setattr(m[2], "__class__", nn.SiLU),
    "bias": lambda m: setattr(m[0], "bias", None),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_compiled_model_follows_a_change(name):
    model, stock = holding(nn.Sequential(conv(), norm(), nn.ReLU(), conv()), x := image())
    run = check(model, stock, x)
    with torch.no_grad():
        before = stock(x)
        CHANGES[name](model), CHANGES[name](stock)
        assert_close(run(x), after := stock(x))
    assert before.shape != after.shape or not torch.allclose(before, after)


@torch.no_grad()
def test_an_argument_that_is_a_part_of_the_model_may_be_another_next_time():
    parts = {"conv": conv(), "one": nn.Tanh(), "other": nn.Sigmoid()}
    parts |= {"a": torch.randn(8, 1, 1), "b": torch.randn(8, 1, 1)}
    model = Call(lambda m, x, last, factor: last(m.conv(x).relu()) * factor, **parts)
    model, stock = holding(model, lambda m: m(image(), nn.ReLU(), 2.0))
    run, x = compiled(model), image()
    for names in (("one", "a"), ("other", "a"), ("other", "b")):
        results = [it(x, *map(m.__getattr__, names)) for it, m in ((run, model), (stock, stock))]
        assert_close(*results)


@torch.no_grad()
def test_a_program_sees_statistics_that_the_same_graph_has_updated(ran):
    def step(m, x):
        m[1].train()(5 * x + 3)
        return m.eval()(x)

    model, stock = holding(nn.Sequential(conv(), norm(), conv()), x := image())
    assert_close(compiled(step)(model, x), step(stock, x))


def test_a_compiled_model_can_be_copied_and_is_freed():
    model, stock = holding(nn.Sequential(conv(), norm(), conv()), x := image())
    check(model, stock, x)
    check(copy.deepcopy(model), stock, x)
    weight = weakref.ref(model[0].weight)
    del model
    torch.compiler.reset(), gc.collect()
    assert weight() is None


def test_without_a_graph_results_still_stay_channels_last():
    model, stock = holding(nn.Sequential(conv(), nn.ReLU(), conv()), x := image())
    model[1].register_forward_hook(lambda *_: None)
    check(model, stock, x)


def test_training(native_calls):
    layers = (conv(bias=False), norm(), nn.ReLU(), nn.MaxPool2d(2), conv())
    (model, stock), x = pinned(nn.Sequential(*layers), "direct", op="conv"), image()
    torchplan.pin(model, ["1", "3"], "aten.channels_last")
    assert_close(gradients(torch.compile(model, fullgraph=True), x), gradients(stock, x))
    assert_close(list(model.buffers()), list(stock.buffers()))
    assert native_calls


def test_the_private_entry_points_are_there():
    assert private_compiler.package_compiler() and private_compiler.package_loader()
    assert private_compiler.cpp_compiler() and private_compiler.vector_flags() is not None
    assert private_compiler.inductor_options({"pattern_matcher": 1, "none": 2}) == {
        "pattern_matcher": 1
    }
    assert private_compiler.runs_without_values(torch.sin, [image()])
    assert not private_compiler.runs_without_values(torch.Tensor.data_ptr, [image()])
    assert private_compiler.quick_package_loader()
    assert private.absent == []


def test_without_them_nothing_is_fused_or_traced(monkeypatch):
    monkeypatch.setattr(private, "find", lambda path, fallback=None: fallback)
    assert not private_compiler.wrap_backend(print)
    assert not private_compiler.runs_without_values(torch.sin, [image()])
    assert private_compiler.inductor_options({"pattern_matcher": True}) == {}
    with pytest.raises(torchplan.Error, match="no AOTInductor"):
        torchplan.export(conv(), image(), "never.pt2")
