"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import torchplan
from torchplan.candidates import OPERATIONS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/guide.md",
        "docs/precision.md",
        "docs/training.md",
        "docs/adding-a-candidate.md",
    ],
)
def test_the_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)


@pytest.mark.sweep
@pytest.mark.pretrained
@pytest.mark.parametrize(
    "number, package",
    [
        (1, "sentence_transformers"),
        (2, "transformers"),
        (3, "transformers"),
        (4, "ultralytics"),
    ],
)
def test_a_recipe_runs_on_our_kernels(number, package, tmp_path, monkeypatch, native_calls):
    for variable, value in [("OFFLINE", 1), ("AUTOINSTALL", 0), ("CONFIG_DIR", tmp_path)]:
        monkeypatch.setenv(f"YOLO_{variable}", str(value))
    pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    imports, recipe = (blocks("docs/recipes.md", "python")[at] for at in (0, number))
    tuning, _, use = recipe.rstrip().rpartition("\n")
    exec(imports + tuning, names := {})
    native_calls.clear()
    exec(use, names)
    assert native_calls


def test_the_sample_plan_loads(tmp_path):
    (tmp_path / "plan.json").write_text(blocks("docs/plan-format.md", "json")[0])
    assert "winograd.f4.large +batch_norm +relu" in str(torchplan.Plan.load(tmp_path / "plan.json"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = (re.sub(r"[^\w -]", "", it) for it in re.findall(r"^#+ (.*)", text, re.M))
        assert not anchor or anchor in [it.lower().replace(" ", "-") for it in headings]


def test_every_public_name_family_and_field_is_in_the_manual():
    text = "".join(page.read_text() for page in PAGES)
    names = {*torchplan.__all__}
    for operation in OPERATIONS.values():
        names |= {candidate.family for candidate in operation.candidates}
        names |= set(operation.problem_type.__struct_fields__)
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []
