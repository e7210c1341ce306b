"""explain --gpu-profile, and backends --save-gpu-profile."""

import json
import re

import pytest
import torch
from cudnn_support import needs_cudnn
from torch import nn

import torchplan
from torchplan.attaching import installation
from torchplan.explaining.dry_run import sites_of
from torchplan.native.cudnn import gpu, library, profiles
from torchplan.nouns.choice import Choice

pytestmark = needs_cudnn

MODELS = """
import torch
import torch.nn.functional as F
from torch import nn

def cnn():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.ConvTranspose2d(16, 8, 2, 2))

def last():
    return cnn().to(memory_format=torch.channels_last)

def lstm():
    return nn.LSTM(16, 160)

def none():
    return nn.Linear(4, 4)

class Peeking(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 3, 3))

    def forward(self, x):
        return F.conv1d(x, self.weight, padding="same") if x.abs().sum() > 0 else x
"""


@pytest.fixture
def run(tmp_path, command):
    (tmp_path / "models.py").write_text(MODELS)
    return command


def rows_of(run, arguments):
    code, out, err = run(f"explain {arguments} --gpu-profile h100 --json")
    assert code == 0, err
    return json.loads(out)["rows"]


def test_the_table_shows_engines_and_says_that_nothing_was_timed(run):
    command = "explain models.py:cnn --input 8x3x32x32 --gpu-profile H100"
    code, out, _ = run(command)
    assert code == 0 and "nothing was timed" in out and max(map(len, out.splitlines())) <= 80
    assert re.search(r"\* +[\d.]+ \w*B  cudnn\.e\d", out) and "2: conv_transpose2d forward" in out
    whole = run(f"{command} --layer 2")[1]
    assert "0: conv2d" not in whole and whole.count("cudnn.e") > out.count("cudnn.e")


def test_the_json_has_the_fields_of_a_report_and_any_size_is_free(run):
    rows = rows_of(run, "models.py:cnn -i 512x3x1024x1024 --train --autocast bfloat16")
    assert [(row["layer"], row["direction"]) for row in rows] == [
        *(("0", direction) for direction in ("forward", "grad_weight")),
        *(("2", direction) for direction in ("forward", "grad_input", "grad_weight")),
    ]
    for row in rows:
        assert row["ran"] is None and "bfloat16 cuda" in row["problem"]
        assert row["stock"] in {each["name"] for each in row["candidates"]}
        for each in row["candidates"]:
            assert (each["status"], each["reasons"], each["seconds"]) == ("ok", [], None)
            assert each["workspace"] >= 0


def test_the_layout_is_the_models(run):
    assert not rows_of(run, "models.py:cnn -i 8x3x32x32")[1]["stock"].endswith(".cl")
    assert rows_of(run, "models.py:last -i 8x3x32x32")[1]["stock"].endswith(".cl")


def test_a_model_that_reads_its_values_and_makes_functional_calls(run):
    (row,) = rows_of(run, "models.py:Peeking -i 2x3x20")
    assert (row["layer"], row["op"]) == ("", "conv1d") and row["candidates"]


def test_a_recurrent_layer_gets_stocks_algorithm(run):
    (row,) = rows_of(run, "models.py:lstm -i 4x2x16 --train")
    assert row["stock"] == "cudnn.persistent_small" and "Backward, " in row["note"]
    assert "no convolution or" in run("explain models.py:none -i 2x4 --gpu-profile a100")[1]


def test_a_plans_rules_are_applied(run):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.ConvTranspose2d(16, 8, 2, 2))
    torchplan.require(model, "2", max_workspace=0).save("plan.json")
    free, bound = rows_of(run, "models.py:cnn -i 8x3x32x32 --plan plan.json")
    assert {each["status"] for each in free["candidates"]} == {"ok"}
    assert {(it["status"], it["workspace"] > 0) for it in bound["candidates"]} == {
        ("ok", False),
        ("barred", True),
    }


@pytest.mark.filterwarnings("always::torchplan.errors.FallbackWarning")
def test_a_plans_engines_are_shown_and_those_that_cudnn_refuses_are_reported(run):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.ConvTranspose2d(16, 8, 2, 2))
    sites = sites_of(model.eval(), lambda it: it(torch.ones(1, 3, 8, 8)))
    with installation.editing(model) as layers:
        for (name, problem), engine in zip(sites, ("cudnn.e0", "cudnn.e9999"), strict=True):
            layers[name].plan.choices[problem] = Choice(engine)
    torchplan.plan_of(model).save("plan.json")
    _, out, err = run("explain models.py:cnn -i 1x3x8x8 --plan plan.json --gpu-profile h100 --json")
    assert [row["planned"] for row in json.loads(out)["rows"]] == ["cudnn.e0", None]
    assert "cudnn.e9999 in layer '2'" in err


def test_a_profile_can_be_a_file(run, tmp_path):
    text = profiles.load("a100").profile.replace("A100", "Ours")
    (tmp_path / "ours.json").write_text(text, encoding="utf-8-sig")
    assert profiles.load("ours.json")[:3] == ("Ours", (8, 0), 108)
    assert "of the Ours" in run("explain models.py:cnn -i 1x3x8x8 --gpu-profile ours.json")[1]
    assert gpu.current_model() is None or not gpu.current_model().profile


@pytest.mark.parametrize(
    ("arguments", "content", "complaint"),
    [
        ("--gpu-profile h10", None, "Did you mean 'h100'"),
        ("--gpu-profile .", None, "There is no GPU profile"),
        ("--gpu-profile it.json", b"\xff\x00", "is not a GPU profile"),
        ("--gpu-profile it.json", b'{"version": 1}', "deviceName"),
        (
            "--gpu-profile it.json",
            b'{"deviceName": "x", "deviceVer": 900, "multiProcessorCount": 1}',
            "that cuDNN 9",
        ),
        ("--gpu-profile h100 --kernels", None, "--kernels needs a run"),
        ("--autocast float16", None, "goes with --gpu-profile"),
        ("--gpu-profile h100 --layer nope", None, "No layer that matches 'nope'"),
        ("--gpu-profile h100 -i 2x2", None, "The model rejects its input"),
    ],
)
def test_bad_input(run, tmp_path, arguments, content, complaint):
    (tmp_path / "it.json").write_bytes(content or b"")
    code, out, err = run(f"explain models.py:cnn -i 1x3x8x8 {arguments}")
    assert code and not out and complaint in err


def test_a_build_without_cudnn_says_what_to_install(run, monkeypatch):
    monkeypatch.setattr(library, "missing", "this torch is built without cuDNN")
    assert "Install a CUDA build" in run("explain example:unet --gpu-profile h100")[2]


def test_recording_needs_a_card_and_a_place_to_write(run, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    code, _, err = run("backends --save-gpu-profile card.json")
    assert code == 2 and "no CUDA device" in err and not (tmp_path / "card.json").exists()
    monkeypatch.setattr(profiles, "record", lambda: profiles.load("h100").profile)
    assert "Cannot write" in run("backends --save-gpu-profile no/card.json")[2]
    assert run("backends --save-gpu-profile card.json")[0] == 0
    assert profiles.load("card.json").name == "H100"


@pytest.mark.gpu
def test_a_real_card_is_recorded(run):
    assert run("backends --save-gpu-profile card.json")[0] == 0
    assert profiles.load("card.json")[1:3] == gpu.current_model()[1:3]
    assert "cudnn.e" in run("explain models.py:cnn -i 8x3x32x32 --gpu-profile card.json")[1]
