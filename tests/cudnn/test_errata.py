"""Engines that PyTorch blocks as broken never run."""

import json
import mmap
import re
from pathlib import Path

import pytest
import torch
from cudnn_support import able, conv_problem, engines_for, needs_cudnn

import torchplan
from torchplan.candidates import candidates_for
from torchplan.native.cudnn import errata, library

pytestmark = [needs_cudnn, pytest.mark.usefixtures("h100")]


def volume(direction, **changes):
    sizes = {"input": (2, 64, 8, 28, 28), "weight": (64, 64, 3, 3, 3), "dtype": "float16"}
    steps = dict.fromkeys(("stride", "padding", "dilation"), (1, 1, 1))
    return conv_problem(direction, **{"op": "conv3d"} | sizes | steps | changes)


def test_our_lists_have_every_rule_inside_the_installed_torch():
    with (Path(torch.__file__).parent / "lib/libtorch_cuda.so").open("rb") as file:
        image = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    theirs, at = set(), 0
    while (at := image.find(b'"rule_id"', at + 1)) > 0:
        rule = json.loads(b"{" + image[at : image.find(b"}", at) + 1])
        theirs.add((rule["operation"], rule["engine"], rule["cudnn_version_start"]))
    assert theirs
    assert theirs <= {(it.operation, it.engine, it.cudnn_version_start) for it in errata.BUILT_IN}
    source = (Path(__file__).parents[2] / "cpp/src/cudnn.cpp").read_text()
    in_cpp = {(a, int(b), int(c)) for a, b, c in re.findall(r'{"(Conv\w+)", (\d+), (\d+)', source)}
    assert {it for it in theirs if it[0] != "ConvBwdFilter"} <= in_cpp  # which has no training


def test_a_blocked_engine_is_listed_with_its_reason_and_is_never_able():
    problem = volume("grad_input")
    blocked = [it for it in engines_for(problem) if it.config.engine == 23]
    assert blocked and all("wrong numbers in 3-D" in next(it.refusals(problem)) for it in blocked)
    assert able(problem) and all(it.config.engine != 23 for it in able(problem))


def test_a_transposed_layer_meets_the_rules_of_the_input_gradient():
    problem = volume("forward", op="conv_transpose3d", output_padding=(0, 0, 0))
    (pinned,) = candidates_for(problem, "cudnn.e23")
    assert "PyTorch blocks it" in next(pinned.refusals(problem))


@pytest.mark.parametrize(
    ("result", "engine", "rank", "capability", "version", "blocked"),
    [
        ("y", 58, 2, (12, 0), 9_24_00, True),
        ("y", 58, 2, (12, 0), 9_22_09, False),
        ("y", 58, 2, (9, 0), 9_24_00, False),
        ("w", 63, 2, (12, 0), 9_23_00, True),
        ("y", 5, 2, (8, 6), 9_23_01, True),
        ("y", 5, 2, (8, 6), 9_24_00, False),
        ("y", 23, 3, (8, 0), 9_14_00, True),
        ("x", 23, 2, (8, 0), 9_14_00, False),
    ],
)
def test_rules_hold_for_their_versions_cards_and_ranks(
    monkeypatch, result, engine, rank, capability, version, blocked
):
    monkeypatch.setattr(library, "version_number", lambda: version)
    assert bool(errata.fault(result, engine, rank, capability)) == blocked


def test_the_users_file_is_followed(monkeypatch, tmp_path):
    problem, path = conv_problem(), tmp_path / "errata.json"
    first = able(problem)[0].config.engine
    rule = {"rule_id": "mine", "operation": "ConvFwd", "engine": first, "knob": ["k2=1"]}
    path.write_text(json.dumps({"version": 1, "rules": [rule]}), "utf-8-sig")
    monkeypatch.setenv(errata.FILE, str(path))
    assert first not in {it.config.engine for it in able(problem)}
    (path := tmp_path / "broken.json").write_text("{")
    monkeypatch.setenv(errata.FILE, str(path))
    with pytest.raises(torchplan.UsageError, match="not an errata file"):
        able(problem)
