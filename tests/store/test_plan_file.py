import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Call, assert_close, conv, holding, image, ran, small_cnn
from torch import nn

import torchplan
from torchplan.planning import bench
from torchplan.store import plan_file

VERSION_1 = Path(__file__).with_name("version_1.json")


def every_kind():
    """The model that version_1.json was made for."""

    def forward(self, x):
        x = self.up(self.norm(self.pool(self.conv(x))))
        sequence = self.linear(self.lstm(x.flatten(2).mT)[0])
        return nn.functional.scaled_dot_product_attention(sequence, sequence, sequence)

    parts = {"conv": conv(), "pool": nn.MaxPool2d(2), "norm": nn.BatchNorm2d(8)}
    parts |= {"up": nn.Upsample(scale_factor=2), "lstm": nn.LSTM(8, 6), "linear": nn.Linear(6, 4)}
    return Call(forward, **parts)


def test_a_version_1_file_opens_whole_and_runs(tmp_path):
    plan, model = torchplan.Plan.load(VERSION_1), every_kind().eval()
    plan.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == VERSION_1.read_text()
    x = image()
    expected = model(x)
    # The attention problem names the backend of stock PyTorch, which is another in torch 2.11.
    torchplan.apply(model, plan, on_miss="error" if torch.__version__ >= "2.14" else "stock")
    with torch.no_grad():
        assert_close(model(x), expected)
    assert ran(model, x)["conv", "forward"].startswith("winograd.f2")
    assert torchplan.plan_of(model).device_of("lstm") == "cpu"


@torch.no_grad()
def test_a_saved_plan_gives_the_same_bits_and_times_nothing(tmp_path, monkeypatch):
    x = image()
    model, fresh = holding(small_cnn(), x, candidate="winograd")
    plan = torchplan.require(model, "3", tolerance=1e-5, exclude="nnpack")
    plan.save(tmp_path / "plan.json")
    monkeypatch.setattr(bench.Bench, "time", None)
    assert torchplan.apply(fresh, str(tmp_path / "plan.json")) == plan
    assert torch.equal(fresh(x), model(x))


def test_pins_in_force_survive_apply():
    model, plan = small_cnn(), torchplan.tune(small_cnn(), image())
    torchplan.pin(model, "0", "nnpack")
    torchplan.apply(model, plan)
    assert ran(model, image())["0", "forward"] == "nnpack"


def reversed_keys(tree):
    if isinstance(tree, dict):
        return {key: reversed_keys(value) for key, value in reversed(tree.items())}
    return [reversed_keys(each) for each in tree] if isinstance(tree, list) else tree


RESAVED = {
    "other case in problems": lambda text: (
        text.replace(': "cpu"', ': " CPU"').replace('"float32"', '"Float32"').encode()
    ),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "other order": lambda text: json.dumps(reversed_keys(json.loads(text))).encode(),
    "case and spaces": lambda text: text.replace('"winograd.f2', '" Winograd.F2').encode(),
}


@pytest.mark.parametrize("way", RESAVED)
def test_files_as_people_save_them(way, tmp_path):
    (tmp_path / "plan.json").write_bytes(RESAVED[way](VERSION_1.read_text()))
    resaved, clean = map(torchplan.Plan.load, (tmp_path / "plan.json", VERSION_1))
    assert resaved == clean and str(resaved) == str(clean)


def replacing(old, new):
    return lambda text: text.replace(old, new, 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:400], r"line \d+, column \d+ is not JSON"),
        (lambda text: "[1, 2]", "not a torchplan plan"),
        (lambda text: "[" * 10**6, "nested deeper than the limit of 16"),
        (lambda text: "[" * 30 + "]" * 30, "nested deeper than the limit of 16"),
        (lambda text: text + " " * plan_file.MOST_BYTES, "larger than the limit of 32.0 MiB"),
        (replacing('  "format"', '<<<<<<< HEAD\n  "format"'), "line 3.*merge conflict"),
        (replacing('"version": 1', '"version": 3'), "format version 3.*Upgrade"),
        (replacing('"version": 1', '"version": 1, "version": 1'), "'version' appears twice"),
        (replacing('"device": "cpu"', '"device": "cpu:0"'), "'cpu:0' is not a kind of device"),
        (replacing('"float32"', '"float"'), "dtype: 'float' is none of float16, "),
        (replacing('"hold"', '"held"'), r"layers\['conv'\].choices\[\d\]: .*unknown field `held`"),
        (
            replacing('"op": "conv2d"', '"op": "conv2"'),
            "no operation 'conv2'. Did you mean 'conv2d'",
        ),
        (
            replacing('"stride": [1, 1]', '"stride": [0, 1]'),
            r"choices\[0\].problem: no conv2d call",
        ),
        (replacing('"stride": [1, 1]', '"stride": "fast"'), r"problem.stride: expected `array`"),
        (replacing('miss": "nearest"', 'miss": "near"'), "settings.on_miss: invalid"),
        (replacing('"add", "relu"', '"add", "add"'), r"fuse: only batch_norm, scale and"),
        (replacing('["cpu"]', '["cuda 0!"]'), "at placement: 'cuda0!' is not a device"),
        (replacing('"": "cpu"', '"conv": "cpu"'), "placement.layers: the model itself"),
        (replacing('"": "cpu"', '"": "cuda:0"'), "'cuda:0' is not in placement.devices"),
    ],
)
def test_a_damaged_file_gets_the_place_and_the_cause(damage, message, tmp_path):
    (tmp_path / "plan.json").write_text(damage(VERSION_1.read_text()))
    with pytest.raises(torchplan.PlanError, match=message):
        torchplan.Plan.load(tmp_path / "plan.json")


@settings(max_examples=300)
@given(data=st.data())
def test_any_edit_either_loads_or_is_refused_in_our_own_words(tmp_path, data):
    tree = node = json.loads(VERSION_1.read_text())
    while True:
        key = data.draw(
            st.sampled_from(sorted(node) if isinstance(node, dict) else range(len(node)))
        )
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 9))):
            break
        node = node[key]
    node[key] = data.draw(
        st.sampled_from([None, -1, 0, 2**70, 1.5, "", "\ud800", [], [0], [3] * 9, {}, True])
    )
    (tmp_path / "plan.json").write_text(json.dumps(tree))
    try:
        plan = torchplan.Plan.load(tmp_path / "plan.json")
    except torchplan.PlanError as error:
        assert "plan.json" in str(error)
    else:
        assert "Plan for" in str(plan)


def test_a_misspelt_candidate_is_named_at_apply(tmp_path):
    (tmp_path / "plan.json").write_text(VERSION_1.read_text().replace("winograd", "winogard"))
    with pytest.raises(torchplan.PlanError, match=r"layer 'conv'.*Did you mean 'winograd"):
        torchplan.apply(every_kind(), tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: nn.Sequential(conv()), "it has a layer '1', and this model has none"),
        (
            lambda: nn.Sequential(conv(), conv(4)),
            "8x8x3x3 weight there, and a Conv2d with a 4x4x3x3",
        ),
        (lambda: nn.Sequential(conv(), nn.ReLU()), "and a ReLU here"),
        (lambda: nn.Sequential(conv(), conv(), conv()), "do not have the same layers"),
    ],
)
def test_a_plan_for_another_model(other, message):
    plan, model = torchplan.tune(nn.Sequential(conv(), conv()).eval(), image()), other()
    with pytest.raises(torchplan.PlanError, match=f"made for another model.*{message}"):
        torchplan.apply(model, plan)
    assert vars(model).keys() == vars(other()).keys()


def test_paths_that_cannot_be_used(tmp_path):
    plan = torchplan.Plan.load(VERSION_1)
    for path in (tmp_path / "absent" / "plan.json", tmp_path):
        with pytest.raises(torchplan.PlanError, match="Cannot read"):
            torchplan.Plan.load(path)
        with pytest.raises(torchplan.PlanError, match="Cannot write"):
            plan.save(path)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "plan.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(torchplan.PlanError, match="No space left"):
        torchplan.Plan.load(VERSION_1).save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
