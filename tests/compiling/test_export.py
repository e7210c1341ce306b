"""torchplan.export, and its packages in Python."""

import gc
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from support import Block, Call, assert_close, conv, holding, image, pinned, python, tune_regardless
from torch import nn

import torchplan
from torchplan.cli.export import export as command
from torchplan.compiling import call_sites, packaging, programs
from torchplan.native import extension
from torchplan.native.conv import NativeConv
from torchplan.verbs import load

PLAINEST = list(extension.kernel_sets)[-1]


def operators_in(path):
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("wrapper.json"))
        return [each["node"] for each in json.loads(archive.read(name))["nodes"]]


def calls_in(path):
    named = [it for it in operators_in(path) if it["target"].endswith(("chain", "joint"))]
    return [json.loads(node["inputs"][-1]["arg"]["as_string"]) for node in named]


class Mine(torchplan.Candidate):
    name, ops = "mine", ("conv2d",)

    def run(self, problem, x, weight, bias):
        return F.conv2d(x, weight, bias, problem.stride, problem.padding)


def test_a_package_holds_programs_and_the_choices_that_are_in_none(package):
    assert [call["candidate"] for call in calls_in(package.path)] == ["onednn.prepacked"]
    assert sum(it["target"].endswith("program") for it in operators_in(package.path)) == 2
    families = sorted(it.candidate.partition(".")[0] for it in package.result.carried)
    assert families == [*["direct"] * 3, "gemm", "onednn", "simd", "winograd", "winograd"]
    assert package.result.difference < 1e-4 and not package.result.dropped


@torch.no_grad()
def test_it_takes_other_batches_and_sides(package):
    run = torchplan.load_package(package.path)
    for shape in ((1, 8, 12, 12), (5, 8, 6, 40), (1, 8, 130, 18), (33, 8, 8, 8)):
        x = torch.randn(shape)
        assert_close(run(x), package.stock(x))
    assert "Ax8xBxC" in package.result.takes and "B == (2*(B // 2))" in package.result.takes
    with pytest.raises(RuntimeError, match="got a float32 input of the sizes 2x8x13x12"):
        run(torch.randn(2, 8, 13, 12))


@torch.no_grad()
def test_recurrent_layers_attention_and_keywords_at_any_length(sequences):
    carried = [call["candidate"] for call in calls_in(sequences.path)]
    assert carried == ["gemm.cell", "gemm.cell", "torch", "int16.gemm", "simd.attention"]
    for run in (torchplan.load_package, torch._inductor.aoti_load_package):
        run = run(str(sequences.path))
        for sizes in ((1, 6), (3, 1), (1, 1), (4, 50)):
            args, kwargs = sequences.inputs(*sizes)
            assert_close(run(*args, **kwargs), sequences.stock(*args, **kwargs), 1e-3)
    with pytest.raises(RuntimeError, match="exported for"):
        run(*args, mask=kwargs["mask"][:, 1:])
    with pytest.raises(torchplan.UsageError, match="as its example had them"):
        torchplan.load_package(sequences.path)(*args)


def test_loading_packs_the_weights_and_unloading_frees_them(package, monkeypatch):
    def kept():
        gc.collect()
        return sum(type(it) is programs._Loaded for it in gc.get_objects()), len(call_sites._packed)

    before = kept()
    cold = torchplan.load_package(package.path, warm_up=False)
    assert kept() == before
    run = torchplan.load_package(package.path)
    assert kept() == (before[0] + 2, before[1] + 1)
    with monkeypatch.context() as patch:
        patch.setattr(programs._Loaded, "_prepare", None)
        assert_close(run(package.x), package.y)
    assert_close(cold(package.x), package.y)
    del run, cold
    assert kept() == before


def test_threads_share_a_package(package):
    run, inputs = (
        torchplan.load_package(package.path, runners=3),
        [image(batch=n) for n in range(1, 7)],
    )
    with ThreadPoolExecutor(3) as pool, torch.no_grad():
        assert_close([*pool.map(run, inputs * 4)], [*map(package.stock, inputs)] * 4)


def test_loading_imports_no_compiler_and_names_every_fault(sequences, spoilt, tmp_path):
    code = """
import sys, torchplan
torchplan.load_package(sys.argv[1])
print(sorted({"torch._dynamo", "torch._inductor", "sympy"} & sys.modules.keys()))
"""
    assert python(code, sequences.path) == "[]\n"
    causes = ["damaged", "cut short", "later torchplan", "avx4096", "no such file"]
    for path, cause in zip([*spoilt.values(), tmp_path / "none"], causes, strict=True):
        with pytest.raises(torchplan.PlanError, match=cause):
            torchplan.load_package(path)


def test_a_kernel_that_is_wrong_on_this_processor_is_refused(monkeypatch):
    run = NativeConv.run
    monkeypatch.setattr(NativeConv, "run", lambda *given: run(*given) * 1.01)
    call = {
        "op": "conv2d",
        "options": [[1, 1], [2, 2], [1, 1], 1],
        "candidate": "winograd.f6.shared",
    }
    with pytest.raises(torchplan.RuleError, match="off by"):
        torch.ops.torchplan.chain(
            [image()], torch.randn(7, 8, 3, 3), None, None, None, json.dumps(call)
        )


def exported(model, example, monkeypatch, tmp_path, **options):
    """Stops short of AOTInductor, and gives the graph that it would have built."""
    graphs = []

    def build(program, path, metadata):
        graphs.append(program.module(check_guards=False))
        path.touch()

    monkeypatch.setattr(packaging, "build", build)
    monkeypatch.setattr(load, "load_package", lambda *_, **__: graphs[0])
    return torchplan.export(model, example, tmp_path / "model.pt2", **options), graphs[0]


@torch.no_grad()
def test_a_size_of_one_is_refused_where_the_model_treats_it_otherwise(monkeypatch, tmp_path):
    model = Call(lambda m, x: m.conv(x) * (2 if len(x) > 1 else 3), conv=conv())
    model, stock = holding(model, image())
    result, run = exported(model, 0 * image(), monkeypatch, tmp_path, dynamic=[0])
    assert result.takes.endswith("A >= 2")
    assert_close(run(x := image(batch=5)), stock(x))
    with pytest.raises(torchplan.UsageError, match="A >= 2"):
        run(image(batch=1))
    with pytest.raises(torchplan.ExampleError, match="treats a size of 1 otherwise"):
        exported(model, image(batch=1), monkeypatch, tmp_path, dynamic=[0])


@torch.no_grad()
@pytest.mark.parametrize("captured", [True, False])
def test_state_that_a_call_changes_is_no_constant(captured, monkeypatch, tmp_path):
    def forward(m, x):
        y = (m.block(x) + m.state).relu()
        m.state = y * 0.5
        m.block.norm.running_mean.add_(1)
        return y

    model = Call(forward, block=Block())
    model.register_buffer("state", torch.zeros(2, 8, 12, 12))
    model, stock = holding(model, x := image())
    if not captured:
        model.block.register_forward_hook(lambda *_: None)
    result, run = exported(model, x, monkeypatch, tmp_path)
    assert result.difference < 1e-4
    for _ in range(3):
        assert_close(run(x), stock(x))


@torch.no_grad()
def test_what_the_compiler_assumes_is_checked_too(tmp_path):
    def forward(m, x, more, factor):
        y = m.conv(x) + more["a"] - more["b"]
        return factor * F.adaptive_avg_pool2d(y, 3), F.adaptive_max_pool2d(
            y.transpose(0, 2), (3, 4)
        )

    model, stock = pinned(Call(forward, conv=conv()).eval(), "onednn.prepacked")
    more = {"a": torch.randn(()), "b": torch.randn(())}
    result = torchplan.export(model, (image(side=13), more, 2.0), tmp_path / "a.pt2", dynamic=True)
    run, swapped = torchplan.load_package(result.path), dict(reversed(more.items()))
    assert "2x8xAx13" in result.takes
    x = torch.randn(2, 8, 20, 13)
    assert_close(run(x, swapped, 2.0), stock(x, more, 2.0))
    with pytest.raises(RuntimeError, match="exported for"):
        run(image(side=20), more, 2.0)
    with pytest.raises(torchplan.UsageError, match=r"arguments \['2.0'\]"):
        run(x, more, 5.0)


@torch.no_grad()
@pytest.mark.sweep
def test_so_it_is_where_an_operator_does_or_only_some_such_inputs_are(monkeypatch, tmp_path):
    def forward(m, x):
        return -m.conv(x) if x.shape[0] == 1 and x.shape[3] > 16 else m.conv(x)

    model, _ = holding(Call(lambda m, x: m.conv(x).squeeze(), conv=conv()), image())
    assert "A >= 2" in torchplan.export(model, image(), tmp_path / "a.pt2", dynamic=[0]).takes
    model, _ = holding(Call(forward, conv=conv()), image())
    assert "A >= 2" in exported(model, image(), monkeypatch, tmp_path, dynamic=[0, 3])[0].takes


@torch.no_grad()
def test_a_branch_on_a_size_becomes_a_condition(monkeypatch, tmp_path):
    model = Call(lambda m, x: m.conv(x) if x.shape[3] < 20 else -m.conv(x), conv=conv())
    model, stock = holding(model, image())
    result, run = exported(model, image(), monkeypatch, tmp_path, dynamic=True)
    assert "C <= 19" in result.takes
    assert_close(run(x := image(side=19, batch=1)), stock(x))
    with pytest.raises(RuntimeError, match="<= 19"):
        run(image(side=20))


@torch.no_grad()
def test_a_call_that_needs_fixed_sizes_leaves_the_program(monkeypatch, tmp_path):
    layers = (
        conv(),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        conv(),
        nn.AdaptiveAvgPool2d(3),
    )
    model, stock = holding(nn.Sequential(*layers), image())
    _, run = exported(model, image(), monkeypatch, tmp_path, dynamic=True)
    for side in (7, 12, 31):
        assert_close(run(x := image(side=side)), stock(x))


@torch.no_grad()
@pytest.mark.parametrize("candidate", ["gemm.adaptive", "int8.gemm"])
def test_an_encoder_is_one_program_for_every_batch_and_length(candidate, monkeypatch, tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    model = transformers.BertModel(transformers.BertConfig(**sizes, num_hidden_layers=2)).eval()
    model, _ = pinned(model, "fused")
    torchplan.pin(model, "*", candidate)

    def tokens(*shape):
        return {"input_ids": torch.randint(99, shape), "attention_mask": torch.ones(shape).triu()}

    result, run = exported(model, tokens(1, 7), monkeypatch, tmp_path, dynamic=[0, 1])
    assert [it.candidate for it in result.carried].count(candidate) == 13
    for inputs in (tokens(1, 7), tokens(3, 40), tokens(2, 2)):
        assert_close(run(**inputs).to_tuple(), model(**inputs).to_tuple())


@pytest.mark.parametrize(
    ("dynamic", "complaint"),
    [
        ([4], "axis 4 of 'input', which has 4"),
        ({"x": [0]}, "names 'x', and the example has tensors in 'input'"),
        ("batch", "must be True, a list"),
        (0, "must be True, a list"),
        ([1], "fixes the size of axis 1"),
    ],
)
def test_bad_axes_write_nothing(dynamic, complaint, tmp_path):
    with pytest.raises(torchplan.Error, match=complaint):
        torchplan.export(conv(), image(), tmp_path / "a.pt2", dynamic=dynamic)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("imports", "isa"),
    [("torchplan, torch", ""), ("torch._inductor.package, torchplan", PLAINEST)],
)
def test_it_loads_after_a_bare_import_on_any_instruction_set(
    package, spoilt, tmp_path, imports, isa
):
    torch.save((package.x, package.y), tmp_path / "io.pt")
    code = f"""
import sys, {imports}
x, y = torch.load(sys.argv[2])
print(float((torch._inductor.aoti_load_package(sys.argv[1])(x) - y).abs().max() / y.abs().max()))
for path in sys.argv[3:]:
    try:
        torch._inductor.aoti_load_package(path)
    except (torchplan.Error, RuntimeError) as error:
        print(type(error).__name__, repr(str(error)))
"""
    printed = python(code, package.path, tmp_path / "io.pt", *spoilt.values(), TORCHPLAN_ISA=isa)
    error, damaged, cut, later, foreign = printed.splitlines()
    assert float(error) < 1e-4
    assert damaged.startswith("PlanError") and "damaged" in damaged
    assert cut.startswith("RuntimeError")
    assert later.startswith("PlanError") and "later torchplan" in later
    assert foreign.startswith("PlanError") and "avx4096" in foreign


def test_the_hook_imports_nothing_heavy():
    code = "import sys, torchplan.compiling.autoload; print('torch' in sys.modules)"
    assert python(code) == "False\n"


def test_it_takes_any_strides_and_no_other_input(package, capfd):
    run = torch._inductor.aoti_load_package(package.path)
    assert_close(run(package.x.contiguous(memory_format=torch.channels_last)), package.y)
    for wrong in (package.x[:, :4], package.x[0], package.x.double()):
        with pytest.raises(RuntimeError) as caught:
            run(wrong)
        logged = capfd.readouterr().err if torch.__version__ < "2.14" else ""
        assert "exported for a float32 input of the sizes Ax8xBxC" in f"{caught.value}{logged}"


def test_what_is_not_carried_is_listed_and_the_model_is_left_alone(registered, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.mine, self.fft, self.norm = conv(), conv(), nn.BatchNorm2d(8)

        def forward(self, x, total):
            y = self.norm(self.fft(self.mine(x)))
            total.add_(y)
            return {"y": F.scaled_dot_product_attention(y, y, y)}

    registered(Mine())
    (model, stock), x = pinned(Model().eval(), "mine", "mine"), image()
    tune_regardless(model, (x, image()))
    for layer, candidate in {"": "aten.flash", "mine": "auto", "fft": "fft"}.items():
        torchplan.pin(model, layer, candidate, op="conv" if layer else "attention")
    plan, total = torchplan.plan_of(model.train()), torch.zeros_like(x)
    with pytest.warns(torchplan.FallbackWarning, match=r"mine for conv2d .* written in Python"):
        result = torchplan.export(model, {"x": x, "total": total}, tmp_path / "model.pt2")
    assert {"fft", "aten"} <= {it.candidate.partition(".")[0] for it in result.carried}
    assert torchplan.plan_of(model) == plan and not total.any() and not model._forward_pre_hooks
    assert_close(list(model.state_dict().values()), list(stock.state_dict().values()))
    totals = (total.clone(), total.clone())
    loaded = torch._inductor.aoti_load_package(result.path)
    assert_close(loaded(x=x, total=totals[0]), stock.train()(x, totals[1]))
    assert_close(*totals)


def test_a_pin_or_a_rule_that_cannot_be_carried_is_an_error(registered, tmp_path):
    registered(Mine())
    (model, _), path = pinned(nn.Sequential(conv()).eval(), "mine"), tmp_path / "model.pt2"
    path.write_text("earlier")
    with pytest.raises(torchplan.RuleError, match=r"pin 'mine' cannot be exported.*layer '0'"):
        torchplan.export(model, image(), path)
    tune_regardless(model, image())
    torchplan.pin(model, "*", "auto")
    torchplan.require(model, "*", exclude="torch")
    with pytest.raises(torchplan.RuleError, match="rules leave nothing"):
        torchplan.export(model, image(), path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("model", "example", "name", "complaint"),
    [
        (conv(), lambda m: m(m(image())), "a.pt2", "makes 2"),
        (conv(), 7, "a.pt2", "Got int"),
        (conv(), image(3), "a.pt2", "rejects the example"),
        (conv(), image(), "none/a.pt2", "folder does not exist"),
        (conv(), image(), "", "is a folder"),
        (print, image(), "a.pt2", "must be a torch.nn.Module"),
        (Call(lambda m, x: x if x.sum() > 0 else -x), image(), "a.pt2", "cannot trace"),
    ],
)
def test_bad_arguments_write_nothing(model, example, name, complaint, tmp_path):
    with pytest.raises(torchplan.Error, match=complaint):
        torchplan.export(model, example, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_missing_compiler_is_named(tmp_path):
    with (
        torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "c++"),)}),
        pytest.raises(torchplan.Error, match=r"needs a C\+\+ compiler"),
    ):
        torchplan.export(conv(), image(), tmp_path / "a.pt2")
    packaging.check_tools()


@pytest.mark.sweep
def test_the_command(tmp_path):
    factory = tmp_path / "net.py"
    factory.write_text("import torch\ndef make(): return torch.nn.Conv2d(8, 8, 3)")
    torchplan.pin(nn.Conv2d(8, 8, 3), "*", "winograd").save(tmp_path / "plan.json")
    arguments = [
        f"{factory}:make",
        "-i",
        "1x8x9x9",
        "--plan",
        str(tmp_path / "plan.json"),
        "--dynamic",
        "0,2",
        "--json",
    ]
    done = CliRunner().invoke(command, [*arguments, "-o", str(tmp_path / "net.pt2")])
    assert done.exit_code == 0, done.exception
    assert "Ax8xBx9" in json.loads(done.stdout)["takes"]
    (carried,) = json.loads(done.stdout)["carried"]
    assert [call["candidate"] for call in calls_in(tmp_path / "net.pt2")] == [carried["candidate"]]
    refused = CliRunner().invoke(command, [*arguments, "-o", str(tmp_path / "none" / "net.pt2")])
    assert isinstance(refused.exception, torchplan.UsageError)


def test_the_manuals_python_runs(manual, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in manual["python"]:
        exec(code, {})
    assert operators_in("model.pt2")
