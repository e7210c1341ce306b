"""The C++ package, built as docs/cpp.md says, and driven through driver.cpp."""

import json
import lzma
import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import (
    RELEASED,
    assert_close,
    conv,
    holding,
    image,
    tune_regardless,
    why_the_package_cannot_run,
)
from support import Call as Model
from torch import nn

import torchplan
from torchplan.candidates import OPERATIONS, candidates_for
from torchplan.compiling import call_export, schemas
from torchplan.compiling.call import Call, Norm, Stage, encoded_options
from torchplan.compiling.directions import operands_of
from torchplan.native import extension
from torchplan.nouns.rules import DEFAULT_TOLERANCE

PADDED = ((1, 1), (1, 1), (1, 1), False, (0, 0), 1)  # as torch.convolution takes them

# What cuDNN needs to know of a GPU to build engines for it.
H100 = """
{"deviceVer":900, "deviceName":"H100", "multiProcessorCount":132, "smCountOrigin":0,
"warpSize":32, "maxSharedMemoryPerBlock":49152, "maxSharedMemoryPerBlockOptin":232448,
"oversizedSharedMemoryPerBlock":0, "reservedSharedMemoryPerBlock":1024,
"maxRegistersPerSM":65536, "regsPerBlock":65536, "maxCtasPerSM":32, "maxThreadsPerBlock":1024,
"maxThreadsPerSM":2048, "totalGlobalMem":85000000000, "smClockRateKHz":1980000,
"memClockRateKHz":2619000, "l2CacheSize":52428800, "maxBlockSize":[1024, 1024, 64],
"maxGridSize":[2147483647, 65535, 65535], "supportCoopLaunch":1, "pciDeviceId":0,
"isTccDriver":0, "cudaDeviceId":0, "driverVer":13000}
"""


@pytest.fixture
def built(building):
    return building.result()


@pytest.fixture
def cpp(built, tmp_path):
    """Each job's result, or the text of its error."""

    def run(*jobs, **environment):
        files = (tmp_path / "jobs.pt", tmp_path / "results.pt")
        torch.save(jobs, files[0])
        done = subprocess.run(
            [built / "driver", *files], env=os.environ | environment, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        run.warnings = done.stderr
        return torch.load(files[1], weights_only=False)

    return run


def saved(plan, folder, edit=lambda tree: None):
    plan.save(path := folder / f"plan-{len(list(folder.iterdir()))}.json")
    edit(tree := json.loads(path.read_text()))
    path.write_text(json.dumps(tree))
    return str(path)


def convolving(plan, layer, module, x, tracked=False):
    operands = [each.detach().clone().requires_grad_(tracked) for each in (x, *module.parameters())]
    return "convolve", plan, layer, *operands, PADDED


@pytest.mark.parametrize("isa", list(extension.kernel_sets))
def test_a_package_runs_on_any_instruction_set(cpp, package, isa):
    inputs = (package.x, package.x.contiguous(memory_format=torch.channels_last), image(8, 30, 1))
    results = cpp(
        *[("package", str(package.path), (x,)) for x in inputs], TORCHPLAN_ISA=isa.upper()
    )
    assert_close(results, tuple(map(package.stock, inputs)))


def test_a_package_of_sequences(cpp, sequences):
    calls = [sequences.inputs(*sizes) for sizes in ((1, 6), (3, 1), (4, 50))]
    jobs = [("package", str(sequences.path), (*args, kwargs["mask"])) for args, kwargs in calls]
    *results, report = cpp(*jobs, ("choices", str(sequences.path)))
    for result, (args, kwargs) in zip(results, calls, strict=True):
        assert_close(result, sequences.stock(*args, **kwargs)["scores"], 1e-3)
    assert report.startswith("lstm: lstm") and report.splitlines()[0].endswith(": gemm.cell")


def test_the_released_package_runs(cpp, tmp_path):
    if reason := why_the_package_cannot_run():
        pytest.skip(reason)
    (path := tmp_path / "old.pt2").write_bytes(
        lzma.decompress((RELEASED / "model.pt2.xz").read_bytes())
    )
    saved = torch.load(RELEASED / "stock.pt")
    assert_close(cpp(("package", str(path), (saved["x"],)))[0], saved["y"])


def test_threads_share_a_package_and_a_plan(cpp, package):
    inputs = tuple(image(8, 8 + 2 * at, 1 + at % 3) for at in range(6))
    layer = conv()
    weight = layer.weight.detach()
    ((packaged, planned),) = cpp(("threads", str(package.path), inputs, weight, PADDED))
    assert_close(packaged, tuple(map(package.stock, inputs)))
    assert_close(planned, tuple(F.conv2d(x, weight, padding=1) for x in inputs))


@pytest.mark.skipif("TORCHPLAN_SANITIZE" in os.environ, reason="a sanitizer has its own heap")
def test_unloading_a_package_frees_its_packed_weights(cpp, package):
    ((loaded, left),) = cpp(("unload", str(package.path)))
    assert left < loaded / 10


def test_faults_in_a_package_are_errors(cpp, package, spoilt):
    paths = [*spoilt.values(), spoilt["cut"] + ".none"]
    jobs = [("package", path, (package.x,)) for path in paths]
    errors = cpp(*jobs, ("package", str(package.path), (package.x[:, :4],)))
    causes = [
        "damaged",
        "cut short",
        "later torchplan",
        "lacks: avx4096",
        "cannot be read",
        "exported for a float32",
    ]
    for error, cause in zip(errors, causes, strict=True):
        assert cause in error + cpp.warnings


MODULES = [
    (nn.Conv1d(6, 5, 3, padding=1), (2, 6, 19)),
    (nn.Conv2d(6, 3, 3, padding=(1, 2)), (2, 6, 11, 13)),
    (nn.Conv2d(6, 4, (2, 3), 2, 1, 2, 2, bias=False), (2, 6, 11, 13)),
    (nn.Conv2d(6, 5, 5, padding=2), (2, 6, 11, 13)),
    (nn.Conv2d(6, 5, 3, 2, 1), (2, 6, 11, 13)),
    (nn.Conv2d(3, 5, 7, 2, 3), (2, 3, 21, 13)),
    (nn.Conv2d(32, 64, 1), (2, 32, 3, 5)),
    (nn.Conv2d(6, 6, 3, 2, 1, groups=6), (2, 6, 11, 13)),
    (nn.Conv2d(6, 6, 3, padding=1, groups=6).bfloat16(), (2, 6, 11, 13)),
    (nn.Conv2d(6, 5, 3).bfloat16(), (2, 6, 11, 13)),
    (nn.Conv3d(6, 5, 3, padding=1), (2, 6, 4, 7, 9)),
    (nn.Conv3d(6, 5, 2, 2, 1), (1, 6, 5, 7, 9)),
    (nn.ConvTranspose1d(6, 5, 4, 2, 1), (2, 6, 9)),
    (nn.ConvTranspose2d(6, 5, 3, padding=1), (2, 6, 7, 9)),
    (nn.ConvTranspose2d(6, 6, 3, groups=6, dilation=2), (2, 6, 7, 9)),
    (nn.ConvTranspose2d(6, 6, 3, 2, 1, 1, groups=6), (2, 6, 7, 9)),
    (nn.ConvTranspose3d(6, 5, 3, 2, 1, 1), (1, 6, 3, 4, 5)),
    (nn.Linear(12, 20), (2, 5, 12)),
    (nn.Linear(12, 20).bfloat16(), (7, 12)),
    (nn.MaxPool2d(3, 2, 1, ceil_mode=True), (2, 6, 12, 22)),
    (nn.AvgPool2d(3, 2, 1, count_include_pad=False), (2, 6, 11, 13)),
    (nn.AdaptiveAvgPool2d(3), (2, 6, 12, 9)),
]


def carried_calls(module, shape):
    """The module's call on each candidate that export would carry by name."""
    (operation,) = (it for it in OPERATIONS.values() if type(module) in it.module_types)
    x = torch.randn(shape, dtype=next(module.parameters(), torch.ones(1)).dtype)
    operands, options = operation.shortcut(lambda _, *call: call, module, x)
    problem = operation.problem(operands, options)
    for candidate in candidates_for(problem):
        blank = Call(operation.name, encoded_options(options))
        if not any(candidate.refusals(problem)) and (
            call := call_export.named_for_cpp(blank, candidate, problem)
        ):
            yield call, [None if it is None else it.detach() for it in (*operands, None, None)[:3]]


def test_every_candidate_that_export_carries_is_there_and_right(cpp):
    cases = [case for module in MODULES for case in carried_calls(*module)]
    cases += [(call.but(schedule=None), it) for call, it in cases if call.schedule]
    results = cpp(*[("chain", (x,), w, b, None, call.text()) for call, (x, w, b) in cases])
    for (call, tensors), result in zip(cases, results, strict=True):
        assert isinstance(result, torch.Tensor), (call, result)
        wide = [None if it is None else it.double() for it in tensors]
        expected = call.operation.stock(operands_of(call, *wide), call.decoded_options())
        usual = 1e-4 if result.dtype is torch.float32 else 2e-2
        assert_close(
            result, expected, max(usual, DEFAULT_TOLERANCE.get(call.candidate.partition(".")[0], 0))
        )
        assert result.is_contiguous()
    assert len({call.candidate for call, _ in cases}) > 25


def test_chains_agree_with_python(cpp):
    norms = (Norm(("mean", "variance", "weight", "bias"), 1e-3), Norm(("weight",)))
    endings = [("relu",), ("hardtanh", -0.5, 2.0), ("leaky_relu", 0.2), ("hardswish",), ("silu",)]
    endings += [("gelu",), ("gelu_tanh",), ("",)]
    tensors = (image(5), image(3), *(torch.rand(size) + 0.5 for size in [8] * 5 + [6] * 5))
    operands, jobs = (torch.randn(6, 8, 3, 3), torch.randn(6), image(6)), []
    for candidate in ("winograd.f4.small", "direct.pixels", "onednn.prepacked", "torch"):
        for ending in endings:
            stages = {"before": Stage(norms, *ending), "after": Stage(norms, *ending)}
            call = Call("conv2d", (*PADDED[:3], 1), candidate=candidate, held=True, **stages)
            jobs.append(("chain", tensors, *operands, call.text()))
    for job, result in zip(jobs, cpp(*jobs), strict=True):
        assert_close(result, schemas.chain(list(tensors), *operands, None, job[-1]))
    text = jobs[0][-1]
    wrong = [
        (tensors[:4], *operands, text),
        (tensors, operands[0][:, :4], *operands[1:], text),
        (tensors, *operands[:2], image(6, 5), text),
        (tensors, *operands, text[:-5]),
        (tensors, *operands, text.replace('"format":1', '"format":99')),
        (tensors, *operands, text.replace("winograd.f4.small", "fft.large")),
    ]
    assert all(isinstance(it, str) for it in cpp(*[("chain", *job) for job in wrong]))


def test_a_plan_runs_its_choice_and_tunes_what_it_lacks(cpp, tmp_path):
    model, x = nn.ModuleDict({"caf\N{LATIN SMALL LETTER E WITH ACUTE}": conv()}).eval(), image()
    ((name, layer),) = model.items()
    torchplan.pin(model, "*", "winograd.f2.small")
    tune_regardless(model, lambda m: m[name](x))
    plan = torchplan.pin(model, "*", "auto")

    def choose(candidate, **settings):
        def edit(tree):
            tree["layers"][name]["choices"][0]["candidate"] = candidate
            tree["settings"] |= settings
            tree["placement"] = tree["layers"][name]["later"] = {"a": [1e-3, None, "\n"]}

        return saved(plan, tmp_path, edit)

    native = {"rules": {"exclude": ["torch", "onednn", "aten", "nnpack", "winograd"]}}
    results = cpp(
        convolving(choose("winograd.f2.small"), name, layer, x),
        convolving(choose("winograd.f2.small", on_miss="stock"), name, layer, x[:1]),
        convolving(choose("winograd.f2.small", **native), "other", layer, x),
        convolving(choose("fft.large", **native), name, layer, x),
        convolving(choose("torch", on_miss="error"), "other", layer, x),
        convolving(choose("torch"), name, nn.Conv2d(8, 4, 3), x),
    )
    assert [ran[:6] for ran, _ in results[1:4]] == ["torch", "direct", "direct"]
    assert results[0][0] == "winograd.f2.small" and "fft.large" in cpp.warnings
    for _, result in results[:4]:
        assert_close(result, layer(x[: len(result)]))
    assert "on_miss" in results[4] and "another model" in results[5]


def test_pins_and_gradients(cpp, tmp_path):
    layer, x = conv(), image()

    def pinned(*given, **keywords):
        return saved(torchplan.pin(conv(), "*", *given, **keywords), tmp_path)

    forward, everywhere, lacking, (first, doubled, negated) = cpp(
        convolving(pinned(forward="winograd.f4"), "", layer, x, tracked=True),
        convolving(pinned("winograd"), "", layer, x, tracked=True),
        convolving(pinned("fft"), "", layer, x),
        ("rewrite", pinned("direct"), x, layer.weight.detach(), PADDED),
    )
    operands = (x.requires_grad_(), *layer.parameters())
    expected = layer(x)
    assert forward[0].startswith("winograd.f4")
    assert_close(forward[1:], (expected, torch.autograd.grad(expected.square().sum(), operands)))
    assert "binds a convolution's gradients" in everywhere and "The pin 'fft' cannot run" in lacking
    unbiased = F.conv2d(x, layer.weight, padding=1)
    assert_close((first, doubled, negated), (unbiased, 2 * unbiased, -2 * unbiased))


def test_a_fused_pin_is_ignored_and_exclusions_reach_through_upcast(cpp, tmp_path):
    layer, x = conv(), image()
    fused = saved(torchplan.pin(conv(), "*", "fused"), tmp_path)
    barred = ["torch", "onednn", "aten", "nnpack", "winograd", "direct"]
    narrow = saved(
        torchplan.pin(conv(), "*", "auto"),
        tmp_path,
        lambda tree: tree["settings"].update(rules={"exclude": barred}),
    )
    ran, refused = cpp(
        convolving(fused, "", layer, x), convolving(narrow, "", conv().bfloat16(), x.bfloat16())
    )
    assert_close(ran[1], layer(x))
    assert "winograd is excluded" in refused


def test_a_twin_on_avx2_runs_as_its_original(cpp, tmp_path):
    layer, x = conv(), image()
    model = holding(conv(), x, candidate="direct.channels")[0]
    path = Path(saved(torchplan.pin(model, "*", "auto"), tmp_path))
    path.write_text(path.read_text().replace("direct.channels", "avx2.direct.channels"))
    (ran,) = cpp(convolving(str(path), "", layer, x))
    assert ran[0] == "direct.channels"
    assert_close(ran[1], layer(x))


@pytest.mark.parametrize(
    ("channels", "check", "pruned"),
    [(48, "full", False), (24, "sample", False), (48, "sample", True)],
)
def test_weights_are_read_in_full_if_asked_or_small_and_pruned_ones_where_they_count(
    cpp, tmp_path, channels, check, pruned
):
    plan = torchplan.pin(conv(channels), "*", "direct")
    path = saved(plan, tmp_path, lambda tree: tree["settings"].update(weight_check=check))
    x, weight = image(channels), conv(channels).weight.detach()
    weight *= torch.rand(weight.shape) > 0.9 * pruned
    at = 2 * weight[0].numel() + int(weight[2].abs().argmax()) if pruned else 1000
    (result,) = cpp(("poke", path, x, weight, PADDED, at))
    weight.view(-1)[at] = 50
    assert_close(result, F.conv2d(x, weight, padding=1))


def test_excluding_a_library_of_another_device_leaves_stock(cpp, tmp_path):
    layer, x = conv().eval(), image()
    torchplan.tune(layer, x, budget=0, on_miss="error")
    (ran,) = cpp(
        convolving(saved(torchplan.require(layer, "*", exclude="cudnn"), tmp_path), "", layer, x)
    )
    assert ran[0] == "torch"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_plan_in_a_wide_encoding_names_the_cause(cpp, tmp_path, encoding):
    path = Path(saved(torchplan.pin(conv(), "*", "direct"), tmp_path))
    path.write_text(path.read_text(), encoding)
    assert "save it as UTF-8" in cpp(convolving(str(path), "", conv(), image()))[0]


def test_modules_of_every_kind(cpp):
    (pairs,) = cpp(("modules",))
    assert_close(*zip(*pairs, strict=True))


RECURRENT = [
    lambda: nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True),
    lambda: nn.LSTM(5, 6, proj_size=3),
    lambda: nn.GRU(5, 6, 2, bias=False),
    lambda: nn.RNN(5, 6, nonlinearity="relu"),
]


def recurring(plan, module, x, pin=None):
    cell = ["LSTM", "GRU", "RNN_TANH", "RNN_RELU"].index(module.mode)
    options = (cell, module.num_layers, module.bias, module.bidirectional, module.batch_first)
    return "recur", plan, pin, x, tuple(it.detach() for it in module.parameters()), options


@torch.no_grad()
@pytest.mark.parametrize("make", RECURRENT)
def test_recurrent_layers_follow_the_plan_at_any_length(cpp, tmp_path, make):
    module, x = make().eval(), torch.randn(4, 3, 5)
    torchplan.pin(module, "*", choice := "aten.native" if module.proj_size else "gemm.cell")
    tune_regardless(module, x)
    plan = saved(torchplan.pin(module, "*", "auto"), tmp_path)
    torchplan.reset(module)
    inputs = [x, torch.randn(1, 1, 5), torch.randn(40, 7, 5)]
    pins = ["aten.native", "gemm.cell", "cudnn.persistent"]
    jobs = [recurring(plan, module, it) for it in inputs] + [
        recurring(None, module, x, it) for it in pins
    ]
    *results, refused = cpp(*jobs)
    if module.proj_size:
        assert "needs proj_size 0" in results.pop()
    for (report, *actual), it, name in zip(
        results, [*inputs, x, x], [choice] * 3 + pins, strict=False
    ):
        assert f": {name} (" in report
        assert_close(actual, torch.utils._pytree.tree_leaves(module(it)))
    assert ["planned" in it[0] for it in results[:3]] == [True] * 3
    assert "needs a CUDA device" in refused


@torch.no_grad()
def test_linear_layers_and_attention_follow_the_plan(cpp, tmp_path):
    def forward(m, x):
        return F.scaled_dot_product_attention(y := F.linear(x, m.weight), y, y, is_causal=True)

    model, x = Model(forward, weight=torch.randn(8, 8)).eval(), torch.randn(2, 4, 9, 8)
    torchplan.pin(model, "*", "gemm.columns"), torchplan.pin(model, "*", "aten.math")
    tune_regardless(model, x)
    plan, longer = saved(torchplan.pin(model, "*", "auto"), tmp_path), torch.randn(1, 4, 33, 8)
    (product, attended) = cpp(
        ("linear", plan, None, longer, model.weight.detach(), None),
        ("attend", plan, None, longer, longer, longer, None, True),
    )
    assert product[0].endswith("gemm.columns (planned)\n") and attended[0].endswith(
        "aten.math (planned)\n"
    )
    assert_close(product[1], F.linear(longer, model.weight))
    assert_close(
        attended[1], F.scaled_dot_product_attention(longer, longer, longer, is_causal=True)
    )


def test_every_attention_candidate_takes_masks_and_groups(cpp):
    q, k, v = (
        torch.randn(2, 5, 4, 8).transpose(1, 2),
        torch.randn(2, 2, 7, 8),
        torch.randn(2, 2, 7, 8),
    )
    masks = [
        None,
        torch.rand(5, 7) > 0.2,
        torch.randn(2, 1, 1, 7),
        torch.randn(7, 5).T,
        torch.randn(5, 1),
    ]
    cases = [(name, it) for name in ("torch", "simd", "aten.flash", "aten.math") for it in masks]
    *results, unfit = cpp(
        *(("attend", None, name, q, k, v, mask, False) for name, mask in cases),
        ("attend", None, "simd", q, k, v[:, :, 1:], None, False),
    )
    for (name, mask), result in zip(cases, results, strict=True):
        assert f": {name}" in result[0], result
        assert_close(result[1], F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True))
    assert "No call has these sizes" in unfit


def test_pins_and_memory_limits_without_python(cpp):
    x, weight = torch.randn(5, 64), torch.randn(64, 64)
    pinned, tight, impossible, unknown, tracked = cpp(
        ("linear", None, " GEMM.rows", x, weight, None),
        ("linear", None, None, x, weight, 100),
        ("linear", None, "gemm", x, weight, 100),
        ("linear", None, "gem", x, weight, None),
        ("linear", None, "gemm", x, weight.clone().requires_grad_(), None),
    )
    assert pinned[0].endswith("gemm.rows (pinned)\n") and ": torch (" in tight[0]
    assert_close([pinned[1], tight[1]], [x @ weight.T] * 2)
    assert "the memory limit leaves 100" in impossible and "no candidate 'gem'" in unknown
    assert "with gradients" in tracked


def test_the_lstm_example_times_both(built):
    done = subprocess.run(
        [built / "lstm", "5", "2", "16"], capture_output=True, text=True, check=True
    )
    assert "(tuned)" in done.stdout and float(done.stdout.split()[-1]) < 1e-5


def test_a_damaged_plan_is_an_error(cpp, tmp_path):
    good = Path(saved(tune_regardless(conv().eval(), image()), tmp_path)).read_text()
    texts = [good[:end] for end in range(0, len(good), 37)]
    texts += ["[" * 10**5, "[]", good + "x", '{"a": 1, "a": 1}', '{"a": "\\u12"}', '{"a": 1e999}']
    texts += [good.replace('"version": 1', '"version": 3'), good.replace("[8, 8, 3, 3]", '"big"')]
    paths = [str(tmp_path), str(tmp_path / "none")]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.json").write_text(text)
        paths.append(str(tmp_path / f"{number}.json"))
    errors = cpp(*[convolving(path, "", conv(), image()) for path in paths])
    assert all(error.startswith("Cannot load the plan") for error in errors)


@pytest.mark.skipif(not torch.backends.cudnn.is_available(), reason="needs a build with cuDNN")
def test_cudnn_engines_are_rebuilt_from_their_names(cpp):
    operands, flipped = (image(), torch.randn(8, 8, 3, 3)), (*PADDED[:3], True, *PADDED[4:])
    names = ["cudnn.e0", "cudnn.e0.cl", "cudnn.e9999", "cudnn.e0.k2=77777"]
    malformed = ["cudnn.e", "cudnn.e1.k3=1.k2=1", "cudnn.e1.k2", "cudnn.e1.cl.k2=1", "cudnn.plain"]
    jobs = [("engine", name, *operands, PADDED, H100) for name in names + malformed]
    results = cpp(("engine", "cudnn.e0", *operands, flipped, H100), *jobs)
    assert [each[1:] for each in results[:3]] == [(True, False, 0)] * 2 + [(True, True, 0)]
    assert all("holds only for" in error for error in results[3:5])
    assert results[5:] == (None,) * len(malformed)


@pytest.mark.skipif(not torch.backends.cudnn.is_available(), reason="needs a build with cuDNN")
def test_cudnn_engines_that_pytorch_blocks_are_refused(cpp, monkeypatch, tmp_path):
    rules = [{"operation": "ConvFwd", "engine": 1}, {"operation": "ConvBwdData", "engine": 0}]
    (tmp_path / "errata.json").write_text(json.dumps({"rules": rules}))
    monkeypatch.setenv("CUDNN_ERRATA_JSON_FILE", str(tmp_path / "errata.json"))
    operands = (image(), torch.randn(8, 8, 3, 3), PADDED)
    newer = json.dumps(json.loads(H100) | {"deviceVer": 1200})
    jobs = [("cudnn.e0", H100), ("cudnn.e1", H100), ("cudnn.e58", H100), ("cudnn.e58", newer)]
    results = cpp(*(("engine", name, *operands, card) for name, card in jobs))
    recent = torch.backends.cudnn.version() >= 9_23_00
    assert ["PyTorch blocks" in str(it) for it in results] == [False, True, False, recent]


def test_the_examples_link_no_python(built):
    for program in ("classify", "handwritten", "lstm"):
        linked = subprocess.run(["ldd", built / program], capture_output=True, text=True).stdout
        names = [line.split()[0] for line in linked.splitlines()]
        assert "libtorchplan.so" in names and not any("python" in name for name in names)


@pytest.mark.pretrained
def test_the_manuals_commands_classify_as_eager_does(built, manual, shell):
    import timm

    printed = shell("\n".join(manual["sh"][1:]))
    x, scores = (
        torch.frombuffer(bytearray((shell.folder / name).read_bytes()), dtype=torch.float32)
        for name in ("image.f32", "scores.f32")
    )
    with torch.no_grad():
        expected = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()(
            x.view(1, 3, 224, 224)
        )
    assert_close(scores, expected[0])
    assert 281 <= scores.argmax() <= 285  # the house cats
    assert f"class {scores.argmax()}:" in printed and "added ran" in printed
    (choice,) = json.loads((shell.folder / "plan.json").read_text())["layers"]["layer1.0.conv1"][
        "choices"
    ]
    assert f"layer1.0.conv1 ran {choice['candidate']}," in printed
