"""A report as one self-contained page. All text is escaped here, and its script makes no markup."""

import base64
import hashlib
import html
from collections.abc import Callable, Iterator
from importlib import resources

from torchplan.common.text import layer_label, printable
from torchplan.common.units import format_seconds, format_size
from torchplan.nouns.candidate import STOCK
from torchplan.report import notebook, table, tradeoff
from torchplan.report.rows import Findings, Row

_TEXTS = ("layer", "call", "device", "ran")
_NUMBERS = ("before", "after", "gain", "memory")


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _number(value: float | None, shown: Callable[[float], str]) -> str:
    return f'<td class="number" data-value="{value or 0}">{shown(value) if value else ""}</td>'


def _before(row: Row) -> float | None:
    """Stock's time for the row's calls, from the ratio in the race."""
    if row.ran == STOCK:
        return row.total
    gain = table.gain_of(row)
    return gain and gain * row.total


def _story(row: Row) -> Iterator[str]:
    for trial in sorted(row.candidates, key=lambda it: (it.status != "ok", it.seconds or 1e9)):
        style = ' class="chosen"' * (trial.name == row.ran)
        name, summary = _text(trial.name), _text(table.summary_of(trial))
        yield f"<tr{style}><td>{name}</td><td>{summary}</td></tr>"
    facts = {
        "pinned to": row.pin,
        "precision": row.precision,
        "share of the error": row.error_share is not None and f"{row.error_share:.1%}",
        "note": row.note,
        "result": row.held and "stays channels_last",
        "kernels": ", ".join(row.kernels or ()),
    }
    for name, fact in facts.items():
        if fact:
            yield f'<tr><td class="quiet">{name}</td><td>{_text(fact)}</td></tr>'


def _row(number: int, row: Row, longest: float) -> str:
    call = " + ".join([f"{row.op} {row.direction} {row.problem}", *row.fused])
    texts = (layer_label(row.layer), call, row.device, table.what_ran(row))
    times = {"before": _before(row), "after": row.total}
    bars = (
        f'<div class="{name}" style="width:{100 * seconds / longest:.1f}%"></div>'
        for name, seconds in times.items()
        if seconds
    )
    cells = [
        _number(number, str),
        *(f"<td>{_text(each)}</td>" for each in texts),
        *(_number(seconds, format_seconds) for seconds in times.values()),
        _number(table.gain_of(row), "{:.1f}x".format),
        _number(row.memory, format_size),
        f'<td class="bars">{"".join(bars)}</td>',
    ]
    story = f'<td colspan="{len(cells)}"><table>{"".join(_story(row))}</table></td>'
    return (
        f'<tbody><tr class="row" tabindex="0" aria-expanded="false">{"".join(cells)}</tr>'
        f'<tr class="story" hidden>{story}</tr></tbody>\n'
    )


def _layers(rows: list[Row]) -> str:
    def header(name: str) -> str:
        style = ' class="number"' * (name not in _TEXTS)
        order = ' aria-sort="descending"' * (name == "after")
        return f"<th{style}{order}><button>{name}</button></th>"

    longest = max((max(_before(row) or 0, row.total) for row in rows), default=0) or 1
    costly_first = sorted(enumerate(rows, 1), key=lambda pair: -pair[1].total)
    return (
        '<h2>Time for each layer</h2><p><input id="filter" type="search" aria-label="Filter" '
        'placeholder="Filter by layer, operation or candidate">'
        '<span class="key before"></span>stock<span class="key after"></span>now</p>'
        '<p class="quiet">Click a row for its candidates, and a heading to sort. '
        "Stock's time is known where a race has timed it.</p>"
        f'<table id="layers"><thead><tr>{"".join(map(header, ("#", *_TEXTS, *_NUMBERS)))}<th></th>'
        f"</tr></thead>{''.join(_row(*pair, longest) for pair in costly_first)}</table>"
    )


def _memory(findings: Findings) -> str:
    rows, limit = [row for row in findings.rows if row.memory], findings.max_memory
    if not rows:
        return ""
    peak = max(row.memory or 0 for row in rows)
    top, shapes = 1.05 * max(peak, limit or 0), []
    for at, row in enumerate(rows):
        height = 100 * (row.memory or 0) / top
        label = _text(f"{layer_label(row.layer)} {row.direction}: {format_size(row.memory or 0)}")
        box = f'x="{at}" y="{100 - height:.2f}" width="0.85" height="{height:.2f}"'
        shapes.append(f"<rect {box}><title>{label}</title></rect>")
    if limit:
        level = f"{100 - 100 * limit / top:.2f}"
        shapes.append(f'<line x1="0" x2="{len(rows)}" y1="{level}" y2="{level}"/>')
    bound = f"the dashed limit is {format_size(limit)}" if limit else "there is no limit"
    return (
        f"<h2>Memory through the step</h2><p>The peak is {format_size(peak)}, and {bound}. "
        '<span class="quiet">Weights, packed weights, live tensors and workspace, call by call.'
        f'</span></p><svg viewBox="0 0 {len(rows)} 100" preserveAspectRatio="none" role="img" '
        f'aria-label="Memory at each call">{"".join(shapes)}</svg>'
    )


def _devices(rows: list[Row]) -> str:
    def line(device: str) -> str:
        own = [row for row in rows if row.device == device]
        seconds = format_seconds(sum(row.total for row in own))
        return f"<p>{_text(device)}: {len({row.layer for row in own})} layers, {seconds}</p>"

    devices = dict.fromkeys(row.device for row in rows if row.device)
    return "<h2>Devices</h2>" + "".join(map(line, devices)) if devices else ""


def render(findings: Findings) -> str:
    style, script = (
        (resources.files(__package__) / f"page.{kind}").read_text("utf-8") for kind in ("css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    notes = notebook.notes_and_advice(findings)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>torchplan: {_text(findings.model)}</title><style>{style}</style></head><body>\n"
        f'<h1>{_text(table.heading(findings))}</h1><p class="quiet">{_text(findings.machine)}</p>'
        f"{notes}{tradeoff.render(findings.bound)}{_memory(findings)}"
        f"{_devices(findings.rows)}{_layers(findings.rows)}"
        f"<script>{script}</script></body></html>\n"
    )
