"""What release 0.1.0 wrote must open in every later release. make.py says how it was made."""

import json
import lzma
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import Block, assert_close, rows, why_the_package_cannot_run
from torch import nn

import torchplan

HERE = Path(__file__).parent

# By layer: the candidate, and the calls that it takes in.
TUNED = {
    "0": ("direct.pixels", ["batch_norm", "relu"]),
    "3": ("simd.windows", []),
    "4.conv1": ("winograd.f2.small", ["batch_norm", "relu"]),
    "4.conv2": ("winograd.f4.large", ["add", "relu"]),
    "5": ("depthwise", ["hardswish"]),
    "7": ("direct.channels", ["relu6"]),
    "9": ("simd.windows", []),
    "11": ("gemm.rows", []),
}
PINNED = {"4.conv1": "winograd.f2.large", "4.conv2": "winograd.f2.large", "11": "gemm.columns"}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def stock():
    """The model without a plan, an input, and what it gave for that."""
    stem = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    neck = [nn.Conv2d(16, 16, 3, groups=16), nn.Hardswish(), nn.Conv2d(16, 32, 1), nn.ReLU6()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    model, saved = nn.Sequential(*stem, Block(16), *neck, *head), torch.load(HERE / "stock.pt")
    model.load_state_dict(saved.pop("weights"))
    return SimpleNamespace(model=model.eval(), **saved)


def assert_follows(model, name, folder):
    """Its plan says all that the file does. Later releases may add fields."""

    def within(old, new):
        if isinstance(old, dict):
            return all(key in new and within(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return len(old) == len(new) and all(map(within, old, new))
        return old == new

    torchplan.plan_of(model).save(folder / name)
    old, new = (json.loads((each / name).read_text()) for each in (HERE, folder))
    del old["machine"], old["version"]
    assert within(old, new), new


def opened(source, stock):
    if source.endswith(".pt"):
        return torch.load(HERE / source, weights_only=False)
    torchplan.apply(stock.model, HERE / source)
    return stock.model


@pytest.mark.parametrize("source", ["plan.json", "tuned.pt"])
def test_a_tuned_model_runs_its_candidates_and_fuses(source, stock, tmp_path):
    model = opened(source, stock)
    assert_follows(model, "plan.json", tmp_path)
    assert_close(model.state_dict(), stock.model.state_dict(), 0)
    for _ in range(3):
        assert_close(model(stock.x), stock.y)
    found = {row["layer"]: row for row in rows(model, stock.x) if row["layer"] in TUNED}
    assert {name: (row["ran"], row["fused"]) for name, row in found.items()} == TUNED
    assert all(row["held"] for row in found.values() if row["op"] == "conv2d")


@pytest.mark.parametrize("source", ["placed.json", "placed.pt"])
def test_a_placed_model_keeps_its_pins_rules_and_devices(source, stock, tmp_path):
    model = opened(source, stock)
    assert_follows(model, "placed.json", tmp_path)
    assert torchplan.plan_of(model).device_of("4.conv1") == "cpu"
    assert_close(model(stock.x), stock.y)
    assert {row["layer"]: row["ran"] for row in rows(model, stock.x) if row["pin"]} == PINNED


@pytest.mark.parametrize("source", ["tuned.pt", "placed.pt"])
def test_a_pickled_model_can_be_pickled_again_and_reset(source, stock, tmp_path):
    torch.save(opened(source, stock), tmp_path / source)
    model = torch.load(tmp_path / source, weights_only=False)
    assert_close(model(stock.x), stock.y)
    torchplan.reset(model)
    assert torch.equal(model(stock.x), stock.model(stock.x))


@pytest.mark.filterwarnings("error::torchplan.StoreWarning")
def test_the_timing_store_opens_whole_and_takes_more(stock, cache_folder, command):
    """Timings hold for one build of the kernels, so these are kept and not used."""

    def count():
        status, text, _ = command("cache show --json")
        assert not status
        return json.loads(text)["timings"]

    cache_folder.mkdir()
    path = shutil.copy(HERE / "timings.sqlite", cache_folder)
    with closing(sqlite3.connect(path)) as database:
        stored = sum(len(json.loads(it)) for (it,) in database.execute("SELECT seconds FROM races"))
    assert count() == stored > 0
    torchplan.tune(stock.model[-1], torch.randn(3, 32))
    assert count() > stored
    with closing(sqlite3.connect(path)) as database:
        conditions = database.execute("SELECT conditions FROM races WHERE conditions LIKE '%fuse%'")
        assert len({tuple(json.loads(it)) for (it,) in conditions}) == 1  # new keys match old ones


def test_the_package_runs(stock, tmp_path):
    if reason := why_the_package_cannot_run():
        pytest.skip(reason)
    path, whole = tmp_path / "model.pt2", lzma.decompress((HERE / "model.pt2.xz").read_bytes())
    path.write_bytes(whole)
    run = torch._inductor.aoti_load_package(path)
    tuned = opened("plan.json", stock)
    for x in (stock.x, torch.randn_like(stock.x)):
        assert_close(run(x), tuned(x))
    assert_close(run(stock.x), stock.y)

    path.write_bytes(whole.replace(b"winograd.f2.small", b"winograd.f4.small"))
    with pytest.raises(torchplan.PlanError, match="damaged"):
        torch._inductor.aoti_load_package(path)
