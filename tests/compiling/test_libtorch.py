"""The C++ package, built as docs/cpp.md says, and driven through driver.cpp."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, conv, holding, image, tune_regardless
from torch import nn

import torchplan
from torchplan.candidates import OPERATIONS, candidates_for
from torchplan.compiling import carrying, schemas
from torchplan.compiling.call import Call, Norm, Stage, encoded_options
from torchplan.compiling.directions import operands_of
from torchplan.native import extension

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
    inputs = (package.x, package.x.contiguous(memory_format=torch.channels_last))
    results = cpp(
        *[("package", str(package.path), (x,)) for x in inputs], TORCHPLAN_ISA=isa.upper()
    )
    assert_close(results, (package.y, package.y))


def test_faults_in_a_package_are_errors(cpp, package, spoilt):
    paths = [*spoilt.values(), spoilt["cut"] + ".none"]
    jobs = [("package", path, (package.x,)) for path in paths]
    errors = cpp(*jobs, ("package", str(package.path), (package.x[:1],)))
    causes = ["damaged", "cut short", "lacks: avx4096", "cannot be read", "exported for a float32"]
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
            call := carrying.named_for_cpp(blank, candidate, problem)
        ):
            yield call, [None if it is None else it.detach() for it in (*operands, None, None)[:3]]


def test_every_candidate_that_export_carries_is_there_and_right(cpp):
    cases = [case for module in MODULES for case in carried_calls(*module)]
    cases += [(call.but(kernel="", schedule=None), it) for call, it in cases if call.kernel]
    results = cpp(*[("chain", (x,), w, b, None, call.text()) for call, (x, w, b) in cases])
    for (call, tensors), result in zip(cases, results, strict=True):
        assert isinstance(result, torch.Tensor), (call, result)
        wide = [None if it is None else it.double() for it in tensors]
        expected = call.operation.stock(operands_of(call, *wide), call.decoded_options())
        assert_close(result, expected, 1e-4 if result.dtype is torch.float32 else 2e-2)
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
def test_weights_are_read_in_full_if_asked_small_or_pruned(cpp, tmp_path, channels, check, pruned):
    plan = torchplan.pin(conv(channels), "*", "direct")
    path = saved(plan, tmp_path, lambda tree: tree["settings"].update(weight_check=check))
    x, weight = image(channels), conv(channels).weight.detach()
    weight *= torch.rand(weight.shape) > 0.9 * pruned
    (result,) = cpp(("poke", path, x, weight, PADDED, 1000))
    weight.view(-1)[1000] = 50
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
    for program in ("classify", "handwritten"):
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
