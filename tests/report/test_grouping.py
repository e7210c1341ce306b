"""Equal layers and lengths share a line in `explain`, `show` and `diff`."""

import fnmatch
import json
import re

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from support import conv, image, tune_regardless
from torch import nn

import torchplan
from torchplan.cli.plans import diff
from torchplan.common.grouping import Names, spanned
from torchplan.common.units import format_seconds

LENGTHS = (3, 9, 20)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("q_proj", "o_proj")})

    def forward(self, x):
        return self.self_attn["o_proj"](self.self_attn["q_proj"](x))


def stack(depth=30):
    inner = nn.ModuleDict({"layers": nn.Sequential(*(Block() for _ in range(depth)))})
    return nn.ModuleDict({"model": inner}).eval()


def at_each_length(model):
    return [model["model"]["layers"](torch.ones(1, length, 8)) for length in LENGTHS]


def lines_with(text, word):
    return [line for line in str(text).splitlines() if word in line]


def pinned_layers(model):
    return {row["layer"] for row in rows_of(torchplan.explain(model, at_each_length)) if row["pin"]}


def rows_of(report):
    return report.to_dict()["rows"]


def test_a_deep_model_at_many_lengths_has_one_line_for_each_kind_of_layer():
    report = torchplan.explain(stack(), at_each_length)
    rows = [row for row in rows_of(report) if row["layer"].endswith("q_proj")]
    assert len(rows) == 30 * len(LENGTHS) and "sizeless" not in rows[0]
    (line,) = lines_with(report, "q_proj")
    total = format_seconds(sum(row["calls"] * row["seconds"] for row in rows))
    assert f" {total}  model.layers.*.self_attn.q_proj " in line
    assert len(lines_with(report, "linear forward 1x(3-20)x8 ->8, 30 layers, 3 sizes")) == 2
    assert "model.layers.*.self_attn.q_proj" in report._repr_html_()
    everything = report.table(all_rows=True)
    assert all(len(lines_with(everything, f"1x{n}x8 ->8, 30 layers")) == 2 for n in LENGTHS)


def test_a_printed_name_pins_its_own_layers_and_no_others():
    model = stack(12)
    torchplan.pin(model, "model.layers.4.self_attn.q_proj", "torch")
    report = torchplan.explain(model, at_each_length)
    (line,) = lines_with(report, "[")
    torchplan.pin(fresh := stack(12), re.findall(r"model\.[^\s,]+", line), "torch")
    assert pinned_layers(fresh) == {
        f"model.layers.{at}.self_attn.q_proj" for at in range(12) if at != 4
    }


def test_a_part_of_a_report_does_not_name_more_than_its_layers():
    part = torchplan.explain(stack(12), at_each_length).layer("model.layers.1?.*.q_proj")
    assert "model.layers.1[01].self_attn.q_proj" in str(part)
    assert re.search(r"At 1x(3|9|20)x8 ->8:", str(part))


def test_layers_whose_weights_differ_stay_apart():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8))
    table = str(torchplan.explain(model.eval(), torch.ones(2, 4)))
    assert len(lines_with(table, "linear forward")) == 2


def test_one_layers_calls_stay_apart_if_more_than_their_size_differs():
    def twice(model):
        for length, width in ((4, 8), (5, 16)):
            query = torch.ones(1, 2, length, 8)
            model(query, query, torch.ones(1, 2, length, width))

    class Attending(nn.Module):
        def forward(self, *operands):
            return nn.functional.scaled_dot_product_attention(*operands)

    table = str(torchplan.explain(Attending().eval(), twice))
    assert len(lines_with(table, "attention forward")) == 2


def test_a_long_name_is_whole():
    name = "a_rather_long_name_for_a_part_of_the_model" * 2
    report = torchplan.explain(nn.ModuleDict({name: conv()}).eval(), lambda it: it[name](image()))
    (line,) = (line for line in str(report).splitlines() if len(line) > 80)
    assert line.endswith(f"  {name}")


@pytest.fixture
def saved(tmp_path):
    """A plan in which every choice is stock's, as a file and as its JSON."""
    model = stack(12)
    tune_regardless(model, at_each_length).save(path := tmp_path / "old.json")
    tree = json.loads(path.read_text())
    for layer in tree["layers"].values():
        for choice in layer.get("choices", ()):
            choice["candidate"] = "torch"
    path.write_text(json.dumps(tree))
    return path, tree


def test_show_and_diff_merge_only_equal_choices(saved, tmp_path):
    old, tree = saved
    (line,) = lines_with(torchplan.Plan.load(old), "q_proj")
    assert re.match(r"model\.layers\.\*\.self_attn\.q_proj .*1x\(3-20\)x8 ->8, 12 layers", line)

    for at in (10, 11):
        for choice in tree["layers"][f"model.layers.{at}.self_attn.q_proj"]["choices"]:
            choice["candidate"] = "torch" if choice["problem"]["input"][1] == 3 else "onednn"
    (new := tmp_path / "new.json").write_text(json.dumps(tree))
    same, changed = (f"model.layers.{it}.self_attn.q_proj" for it in ("[0-9]", "1[01]"))
    assert [" ".join(it.split()) for it in lines_with(torchplan.Plan.load(new), "q_proj")] == [
        f"{same} linear forward 1x(3-20)x8 ->8, 10 layers, 3 sizes torch",
        f"{changed} linear forward 1x3x8 ->8, 2 layers torch",
        f"{changed} linear forward 1x(9-20)x8 ->8, 2 layers, 2 sizes onednn",
    ]
    files = [str(old), str(new)]
    assert CliRunner().invoke(diff, files).output == (
        f"{changed}: linear forward 1x(9-20)x8 ->8, 2 layers, 2 sizes: torch -> onednn\n"
    )
    changes = json.loads(CliRunner().invoke(diff, [*files, "--json"]).output)
    assert [list(change) for change in changes] == [["layer", "what", "old", "new"]] * 4


def test_pins_keep_their_order_in_each_layer():
    model = nn.Sequential(conv(), conv())
    for layer, first in (("0", "aten"), ("1", "winograd")):
        torchplan.pin(model, layer, first)
        torchplan.pin(model, layer, "direct")
    pins = [line.split()[::2] for line in lines_with(torchplan.plan_of(model), " pin ")]
    assert pins == [["0", "aten"], ["0", "direct"], ["1", "winograd"], ["1", "direct"]]


def test_a_span_compares_numbers_and_not_text():
    assert spanned(["1x9x8 over 100", "1x10x8 over 99"]) == "1x(9-10)x8 over (99-100)"


@given(st.sets(st.tuples(st.integers(0, 2), st.integers(0, 12)), min_size=2, max_size=30))
def test_globs_match_their_group_alone(picked):
    every = [f"a[b]{i}.{j}.{end}" for i in range(3) for j in range(13) for end in ("fc", "in.fc")]
    group = [f"a[b]{i}.{j}.fc" for i, j in sorted(picked)]
    label = Names(every).label(group)
    if " and " in label:
        assert label == f"{group[0]} and {len(group) - 1} more"
    else:
        found = [[it] if it in every else fnmatch.filter(every, it) for it in label.split(", ")]
        assert sorted(name for names in found for name in names) == sorted(group)


def test_several_printed_names_can_be_pasted_as_one_string():
    torchplan.pin(
        model := stack(12), "model.layers.[01].*.q_proj, model.layers.11.*.q_proj", "torch"
    )
    assert pinned_layers(model) == {f"model.layers.{at}.self_attn.q_proj" for at in (0, 1, 11)}
