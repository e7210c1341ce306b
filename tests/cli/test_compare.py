import json
import math

import pytest
import torch
from support import conv, image

from torchplan.comparing import comparison
from torchplan.comparing.peers import PEERS, Peer
from torchplan.comparing.task import Task, difference, outputs_of
from torchplan.nouns.example import Call

MODEL = "from torch import nn\nmake = lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())\n"


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(comparison, "_TURN", 0)


@pytest.mark.parametrize("train", ["", "--train"])
def test_the_command(command, tmp_path, train):
    (tmp_path / "net.py").write_text(MODEL)
    line = (
        f"compare net.py:make -i 1x3x8x8 --rounds 1 {train} --peers channels_last,ONNXRuntime-fused"
    )
    status, out, _ = command(f"{line} --json")
    found = json.loads(out)["runtimes"]
    assert status == 0 and found.pop("onnxruntime-fused")["status"] == "does not apply"
    assert [*found] == ["torchplan", "eager", "channels_last"]
    assert all(it["seconds"] > 0 and it["difference"] < 1e-4 for it in found.values())
    assert "onnxruntime-fused: does not apply (it " in command(line)[1]


def test_bad_usage(command):
    status, _, err = command("compare example:unet --peers openvinno")
    assert status == 2 and "Did you mean 'openvino'?" in err
    assert command("compare example:unet --plan plan.json --max-error 0.1")[0] == 2


def test_peers_that_are_absent_wrong_or_broken_are_told_apart():
    model, x = conv().eval(), image()
    peers = {
        "absent": Peer(None, packages=("no_such_package",)),
        "wrong": Peer(lambda task, _: lambda: [(1.5 * model(x)).numpy()]),
        "broken": Peer(lambda *_: 1 / 0),
    }
    found = comparison.compare(Task(model, Call((x,))), model, peers, 1)
    assert found["absent"].reason == "pip install no_such_package"
    assert found["wrong"].difference == pytest.approx(0.5) and found["wrong"].seconds
    assert found["broken"].reason.startswith("ZeroDivisionError")


def test_tokens_must_be_equal():
    assert difference(outputs_of([50000, 2]), outputs_of([50001, 2])) == math.inf
    assert difference([torch.ones(3)], [torch.ones(4)]) == math.inf


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["compile", "onnxruntime", "openvino", "ncnn"])
def test_each_runtime_gives_eagers_answers(name):
    if missing := PEERS[name].missing():
        pytest.skip(f"needs {missing}")
    task = Task(conv().eval(), Call((image(),)))
    with torch._inductor.config.patch(freezing=False):
        found = comparison.compare(task, task.model, {name: PEERS[name]}, 1)[name]
    assert found.status == "ok" and found.difference < 1e-4


def test_a_peer_with_its_own_generator_is_not_called_wrong_for_its_masks():
    peer = Peer(lambda task, _: lambda: task.model(x), has_own_generator=True)
    for rate, expected in ((0.5, None), (0.0, 0.0)):
        model, x = torch.nn.Sequential(conv(), torch.nn.Dropout(rate)), image()
        found = comparison.compare(Task(model, Call((x,)), trains=True), model, {"it": peer}, 1)
        assert found["it"].difference == expected and found["torchplan"].difference == 0
