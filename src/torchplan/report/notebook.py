"""A report as an HTML table, for notebooks."""

from html import escape

from torchplan.common.grouping import Names
from torchplan.common.text import layer_label, printable
from torchplan.common.units import format_seconds
from torchplan.report import table
from torchplan.report.rows import Findings

_COLUMNS = ("share", "time", "layers", "problem", "ran", "gain")


def _line(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f'<{tag} style="text-align:left">{c}</{tag}>' for c in cells) + "</tr>"


def _unfolding(summary: str, lines: list[str]) -> str:
    if not lines:
        return escape(summary)
    return (
        f"<details><summary>{escape(summary)}</summary>{'<br>'.join(map(escape, lines))}</details>"
    )


def _group(group: table.Group, names: Names) -> str:
    row, layers = table.costliest(group), list(dict.fromkeys(each.layer for each in group))
    story = [f"{trial.name}: {table.summary_of(trial)}" for trial in row.candidates]
    if any(each.problem != row.problem for each in group):
        story.insert(0, f"At {row.problem}:")
    cells = [
        f"{sum(each.share or 0 for each in group):.1%}",
        format_seconds(sum(each.total for each in group)),
        _unfolding(names.label(layers), [*map(layer_label, layers)] if layers[1:] else []),
        escape(table.call_of(group)),
        _unfolding(table.what_ran(row), story + (row.kernels or [])),
        table.gain(group),
    ]
    return _line("td", cells)


def notes_and_advice(findings: Findings) -> str:
    notes = "".join(f"<p>{escape(printable(note))}</p>" for note in table.footnotes(findings))
    items = "".join(
        f"<li>{it.gain:.2f}x, {it.basis}. {escape(it.what)} <code>{escape(it.line)}</code></li>"
        for it in findings.advice
    )
    return notes + f"<p>What could gain most:</p><ul>{items}</ul>" * bool(items)


def render(findings: Findings, names: Names) -> str:
    caption = escape(f"{table.heading(findings)} ({findings.machine})")
    body = "".join(_group(group, names) for group in table.grouped(findings.rows))
    notes = notes_and_advice(findings)
    return f"<table><caption>{caption}</caption>{_line('th', [*_COLUMNS])}{body}</table>{notes}"
