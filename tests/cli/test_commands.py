import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import python

import torchplan
from torchplan.cli.inputs import parse_input
from torchplan.common.units import parse_size

MODEL = """
from torch import nn
print("a word from the model's file")
def make():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3))
def number():
    return 3
def broken():
    raise OSError("no weights")
"""


@pytest.fixture
def run(tmp_path, command):
    (tmp_path / "my_model.py").write_text(MODEL)
    return command


def test_tune_prints_a_table_and_a_last_line_and_saves_the_plan(run):
    status, out, err = run("tune example:unet --input 1x3x16x16 -o plan.json")
    assert status == 0 and "Tuning" in err and "Tuning" not in out and "conv_transpose2d" in out
    time = r"[\d.]+ (us|ms|s)"
    last = (
        rf"{time} -> {time} \(.*\), tuning {time}, memory \+[\d.]+ \w+, difference \d\.\de[-+]\d+"
        rf", first call {time}"
    )
    assert re.fullmatch(last, out.splitlines()[-1])
    status, out, _ = run("explain example:unet --input 1x3x16x16 --plan plan.json --layer head")
    assert status == 0 and "needs a 3x3 filter, got 1x1" in out


@pytest.mark.parametrize("name", ["my_model.py:make", "my_model:make"])
@pytest.mark.parametrize("train", ["", "--train"])
def test_json_is_all_that_goes_to_stdout(run, name, train):
    status, out, _ = run(f"tune {name} --input 2x3x8x8 --json {train}")
    data = json.loads(out)
    assert status == 0 and data["outcome"]["difference"] < 1e-4
    assert any(row["direction"] == "grad_weight" for row in data["rows"]) == bool(train)


@pytest.mark.parametrize(
    ("arguments", "op"),
    [
        ("torchvision:squeezenet1_1 --input 1x3x32x32", "max_pool2d"),
        ("timm:test_resnet", "batch_norm"),
        pytest.param("timm:resnet18.a1_in1k -i 1x3x32x32", "linear", marks=pytest.mark.pretrained),
        pytest.param(
            "hf:openai/whisper-tiny --input 1x80x3000", "conv1d", marks=pytest.mark.pretrained
        ),
    ],
)
def test_every_kind_of_model_name(run, arguments, op):
    status, out, _ = run(f"explain {arguments} --json")
    assert status == 0 and op in {row["op"] for row in json.loads(out)["rows"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet18", "does not name a model"),
        ("torchvision:resnet19", "Did you mean 'resnet1"),
        ("torchvisoin:resnet18", "Did you mean 'torchvision'"),
        ("timm:nothing_at_all", "timm has no model"),
        ("example:vgg", "example:unet"),
        ("absent.py:make", "no Python file"),
        ("my_model.py:mak", "Did you mean 'make'"),
        ("my_model.py:number", "not a torch.nn.Module"),
        ("my_model.py:broken", "OSError: no weights"),
        ("my_model.py:make", "Give the shape"),
        ("example:unet --input 1x3xbig", "is not a shape"),
        ("example:unet --input 1x3x99999x99999", "from 1 to 2^33 elements"),
        ("example:unet --input 1x3x8x8:flaot32", "Did you mean 'float32'"),
        ("example:unet --input 1x5x8x8", "to have 3 channels, but got 5"),
        ("example:unet --max-workspace lots", "such as '256MiB'"),
        ("example:unet -o absent/plan.json", "there is no folder"),
    ],
)
def test_bad_input_gets_one_message(run, tmp_path, arguments, message):
    (tmp_path / "plan.json").write_text("old")
    status, out, err = run(f"tune -o plan.json {arguments}")
    assert status != 0 and out == "" and err.count("Error: ") >= 1 and message in err
    assert "Traceback" not in err and (tmp_path / "plan.json").read_text() == "old"


def test_backends(run):
    assert "winograd.f4.large" in run("backends")[1]
    libraries = {each["name"]: each for each in json.loads(run("backends --json")[1])["libraries"]}
    assert libraries["torchplan"]["available"] and libraries["aten"]["available"]


def test_the_module_runs_and_help_needs_no_torch():
    done = subprocess.run(
        [sys.executable, "-m", "torchplan", "--version"], capture_output=True, text=True
    )
    assert torchplan.__version__ in done.stdout
    assert python("import sys, torchplan.cli; print('torch' in sys.modules)").strip() == "False"


@pytest.mark.parametrize(
    "text", ["1x3x8", "1X3X8", " 1 x 3 x 8 ", "1,3,8", "(1, 3, 8)", "[1,3,8,]", "1\xd73\xd78"]
)
def test_shapes_as_people_type_them(text):
    assert parse_input(text) == (None, (1, 3, 8), None)


def test_a_named_and_typed_input():
    assert parse_input("input_ids=1x8:torch.INT64") == ("input_ids", (1, 8), "int64")


@pytest.mark.parametrize(
    ("text", "size"), [("256MiB", 256 << 20), (" 1.5 gb", 1_500_000_000), ("7", 7)]
)
def test_sizes(text, size):
    assert parse_size(text, "size") == size


@settings(max_examples=300)
@given(st.text("0123456789xX,.:=-() MiB\n\xb2e", max_size=12))
def test_parsers_accept_or_refuse_in_our_own_words(text):
    for parse in (lambda: min(parse_input(text).shape) - 1, lambda: parse_size(text, "size")):
        try:
            assert parse() >= 0
        except torchplan.UsageError as error:
            assert str(error)


TUNE = "tune my_model.py:make --input 1x3x16x16"


def test_a_second_tune_is_remembered_and_a_miss_is_explained(run):
    assert "never timed" in run(f"{TUNE} -o a.json")[1]
    out = run(f"{TUNE} -o b.json")[1]
    assert "remembered" in out and "Timed" not in out
    assert Path("a.json").read_text() == Path("b.json").read_text()
    threads = torch.get_num_threads()
    try:
        out = run(f"{TUNE} --threads {threads + 1}")[1]
    finally:
        torch.set_num_threads(threads)
    assert f"timed only with threads {threads} (now {threads + 1})" in out


def test_show_and_diff(run):
    run(f"{TUNE} -o a.json")
    assert "conv2d forward 1x3x16x16" in run("show a.json")[1]
    assert json.loads(run("show a.json --json")[1]) == json.loads(Path("a.json").read_text())
    assert run("diff a.json a.json --exit-code")[:2] == (0, "The plans are the same.\n")
    plan = json.loads(Path("a.json").read_text())
    plan["layers"]["3"]["choices"][0]["candidate"] = "nnpack.x"
    plan["layers"]["3"]["pins"] = [{"candidate": "aten"}]
    plan["machine"]["threads"] = 77
    Path("b.json").write_text(json.dumps(plan))
    status, out, _ = run("diff a.json b.json")
    assert status == 0 and run("diff a.json b.json --exit-code")[0] == 1
    assert len(out.splitlines()) == 3 and "-> 77" in out and "3: pins: (none) ->" in out
    assert re.search(r"3: conv2d forward 1x8x14x14 .* -> nnpack.x", out)


def test_check(run):
    run(f"{TUNE} -o a.json")
    for fitting in ("a.json", "my_model.py:make a.json", "a.json my_model.py:make -i 1x3x16x16"):
        assert run(f"check {fitting}")[0] == 0
    text = Path("a.json").read_text()
    Path("old.json").write_text(text.replace(torch.__version__, "2.3.0"))
    tree = json.loads(text)
    first = next(name for name, layer in tree["layers"].items() if layer.get("choices"))
    del tree["layers"][first]
    Path("gap.json").write_text(json.dumps(tree))
    for arguments, cause in {
        "gap.json my_model.py:make -i 1x3x16x16": f"in layer {first!r}",
        "a.json example:unet": "made for another model",
        "a.json my_model.py:make -i 1x3x20x20": "no choice for conv2d forward 1x3x20x20",
        "old.json": "tuned with torch 2.3.0",
    }.items():
        status, out, _ = run(f"check {arguments}")
        assert status == 1 and cause in out


def test_cache_shows_exports_clears_and_merges(run):
    def count():
        return json.loads(run("cache --json")[1])["timings"]

    assert count() == 0
    run(TUNE)
    stored = count()
    assert stored > 10 and f"{stored} timings" in run("cache")[1]
    assert f"Wrote {stored} timings" in run("cache export saved.db")[1]
    assert run("cache clear")[0] == 0 and count() == 0
    assert f"Added {stored} timings" in run("cache merge saved.db")[1]
    assert "Added 0 timings" in run("cache merge saved.db")[1]
    for bad, cause in {"my_model.py": "not a database", "absent.db": "no timing store"}.items():
        status, _, err = run(f"cache merge {bad}")
        assert status == 1 and cause in err and count() == stored
    assert "remembered" in run(TUNE)[1]


def test_show_has_the_times_that_the_store_has(run):
    run(f"{TUNE} -o a.json")
    table = run("show a.json")[1]
    assert re.search(
        r"^0 .* conv2d .* [\d.]+ [um]s +[\d.]+ [um]s$", table.replace("0  ", "0 x "), re.M
    )
    run("cache clear")
    assert "has no times for this plan" in run("show a.json")[1]


def test_threads_may_be_a_goal(run):
    before = torch.get_num_threads()
    status, out, _ = run(f"{TUNE} --threads Latency --json")
    torch.set_num_threads(before)
    assert status == 0 and before in {it["threads"] for it in json.loads(out)["outcome"]["threads"]}
    assert run(f"{TUNE} --threads fast")[0] == 2
