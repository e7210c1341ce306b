"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import chart
import manual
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
        "docs/behaviour.md",
        "docs/precision.md",
        "docs/adding-a-candidate.md",
    ],
)
def test_the_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)


def tasks():
    for section in manual.sections((ROOT / "docs/guide.md").read_text())[1:]:
        title = section.partition("\n")[0].removeprefix("## ")
        loads = re.search("from_pretrained|SentenceTransformer", section)
        yield pytest.param(section, id=title, marks=[pytest.mark.pretrained] * bool(loads))
        if "cuda" in section:
            yield pytest.param(section, id=f"{title}, on a card", marks=pytest.mark.gpu)


@pytest.mark.parametrize("section", list(tasks()))
def test_each_task_of_the_guide_runs_by_itself(section, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with manual.by_itself() as names:
        for language, code, shown in manual.EXAMPLE.findall(section):
            printed = manual.output_of(language, code, names)
            assert bool(printed) == bool(shown) or "cuda" in code
            assert ("difference" in printed) == ("difference" in shown)


def test_the_guides_cpp_is_from_the_example_that_is_built():
    program = (ROOT / "cpp/examples/classify.cpp").read_text()
    assert all(line in program for line in blocks("docs/guide.md", "cpp")[0].splitlines())


def test_the_chart_has_the_figures_of_the_tables():
    drawn = (ROOT / "docs/speed.svg").read_text()
    for command, _, column in chart.PANELS:
        machine, ratios = chart.gains(command, column)
        labels = [machine, *ratios, *(f"{it:.2f}x" for it in ratios.values())]
        assert ratios and [it for it in labels if f">{it}<" not in drawn] == []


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
