"""A report as text, 80 columns wide unless a name needs more."""

import textwrap
from collections.abc import Iterator

from torchplan.common import grouping
from torchplan.common.grouping import Names, Traits
from torchplan.common.text import counted, printable, some
from torchplan.common.units import format_seconds, format_size
from torchplan.nouns.candidate import STOCK, belongs
from torchplan.nouns.timing import UNASKED, Trial
from torchplan.report.rows import Advice, Findings, Row

WIDTH = 80
_MOST_GROUPS = 30
_FEW_GROUPS = 4  # up to which each gets its whole story
_INDENT = " " * 17
_UNDER_NAME = " " * 28
_NAME_AND_RAN = 56  # columns between the time and the gain
_MOST_FOR_RAN = 26

Group = list[Row]


def grouped(rows: list[Row], each_size: bool = False) -> list[Group]:
    """Equal layers and sizes together, the costly first."""

    def traits(row: Row) -> Traits:
        call = (row.op, row.direction, row.sizeless, row.problem * each_size)
        choice = (row.ran, row.backend, row.pin, row.fused, row.note)
        return Traits(row.layer, (call, choice), row.problem)

    return sorted(grouping.grouped(rows, traits), key=lambda it: -sum(row.total for row in it))


def costliest(group: Group) -> Row:
    return max(group, key=lambda row: row.total)


def call_of(group: Group) -> str:
    """With the range of its sizes, and how many layers, sizes and calls there are."""
    row, sizes = group[0], [each.problem for each in group]
    calls, direction = sum(each.calls for each in group), row.direction * (row.ran != "python")
    facts = [
        " + ".join([f"{row.op} {direction} {grouping.spanned(sizes)}".rstrip(), *row.fused]),
        grouping.counted((each.layer for each in group), sizes),
        f"{calls} calls" if calls > len(group) else "",
        f"pinned to {row.pin}" if row.pin else "",
        _share_of_error(group),
        row.note,
    ]
    return ", ".join(filter(None, facts))


def _share_of_error(group: Group) -> str:
    shares = {row.layer: row.error_share for row in group if row.error_share is not None}
    share = sum(shares.values())
    return (f"{share:.0%}" if share >= 0.01 else "under 1%") + " of the error" if shares else ""


def what_ran(row: Row) -> str:
    return f"{STOCK} ({row.backend})" if row.backend != row.ran else row.ran


def gain_of(row: Row) -> float | None:
    """Over stock PyTorch, in the race that tuning held."""
    seconds = {trial.name: trial.seconds for trial in row.candidates}
    stock, own = seconds.get(STOCK), seconds.get(row.ran)
    return stock / own if stock and own and row.ran != STOCK else None


def gain(group: Group) -> str:
    """Of the rows that a race has timed, each weighted by its time."""
    known = [(ratio, row.total or 1e-12) for row in group if (ratio := gain_of(row))]
    total = sum(seconds for _, seconds in known)
    return f"{sum(ratio * seconds for ratio, seconds in known) / total:.1f}x" if known else ""


def summary_of(trial: Trial) -> str:
    if trial.status != "ok":
        return f"{trial.status}: {'; '.join(trial.reasons)}"
    facts = [
        format_seconds(trial.seconds) if trial.seconds else "could run",
        f"workspace {format_size(trial.workspace)}" if trial.workspace else "",
        f"error {trial.error:.0e}" if trial.error else "",
        *trial.notes,
        "not deterministic" if trial.deterministic is False else "",
    ]
    return ", ".join(dict.fromkeys(filter(None, facts)))


def _wrapped(text: str, first: str = "", rest: str = "  ") -> list[str]:
    return textwrap.wrap(
        printable(text), WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def _line(share: str, time: str, name: str, ran: str, gain: str, width: int) -> Iterator[str]:
    """`width` is for the name. Names are whole, to be copied into a pin, so this may be two."""
    start, middle = f"{share:>6} {time:>8}  ", f"{name:<{width}} {ran}"
    if len(middle) > _NAME_AND_RAN:
        middle = f"{name} {ran}"
    if len(middle) > _NAME_AND_RAN:
        yield start + name
        start, middle = _INDENT, " " * min(width + 1, _NAME_AND_RAN - len(ran)) + ran
    yield f"{start}{middle:<{_NAME_AND_RAN}} {gain:>6}".rstrip()


def _summary(group: Group, names: Names, width: int) -> Iterator[str]:
    timed = any(row.seconds is not None for row in group)
    share = f"{sum(row.share or 0 for row in group):.1%}" if timed else "-"
    seconds = format_seconds(sum(row.total for row in group)) if timed else "-"
    name = names.label(row.layer for row in group)
    yield from _line(share, seconds, name, printable(what_ran(group[0])), gain(group), width)
    yield from _wrapped(call_of(group), _INDENT, _INDENT + "  ")
    for kernel in dict.fromkeys(kernel for row in group for kernel in row.kernels or ()):
        yield from _wrapped(kernel, f"{_INDENT}> ", _INDENT + "    ")


def _shared_name(trial: Trial, row: Row) -> str:
    """That of its widest family whose members all fare alike."""
    words = trial.name.split(".")[: 2 if trial.status == "ok" else None]  # engines stay whole
    for family in (".".join(words[:count]) for count in range(1, len(words))):
        kin = [it for it in row.candidates if belongs(it.name, family)]
        if kin[1:] and len({*map(summary_of, kin)}) == 1 and not belongs(row.ran, family):
            return f"{family}.*"
    return trial.name


def _story(group: Group) -> Iterator[str]:
    """Every candidate, with the variants that fare alike on one line."""
    row, lines = costliest(group), []
    if any(each.problem != row.problem for each in group):
        yield from _wrapped(f"At {row.problem}:", "     ", "       ")
    for trial in sorted(
        row.candidates, key=lambda t: (t.status != "ok", t.seconds or float("inf"))
    ):
        if trial.reasons == [UNASKED]:
            continue
        lines.append((_shared_name(trial, row), summary_of(trial)))
    for name, text in dict.fromkeys(lines):
        label = f"   {'*' if name == row.ran else ' '} {printable(name):<22} "
        if len(label) > len(_UNDER_NAME):  # whole, to be copied into a pin
            yield label.rstrip()
            label = _UNDER_NAME
        yield from _wrapped(text, label, " " * len(label))
    if row.held:
        yield "     The result stays channels_last for the layers that follow."


def _rows(rows: list[Row], names: Names, everything: bool, stories: bool) -> Iterator[str]:
    groups = grouped(rows, each_size=everything)
    shown = groups if everything or stories else groups[:_MOST_GROUPS]
    longest = max(len(what_ran(group[0])) for group in shown)
    width = _NAME_AND_RAN - 1 - min(longest, _MOST_FOR_RAN)
    yield from _line("share", "time", "layer", "ran", "gain", width)
    for group in shown:
        yield from _summary(group, names, width)
        if stories or len(groups) <= _FEW_GROUPS:
            yield from _story(group)
    if rest := [row for group in groups[len(shown) :] for row in group]:
        share, seconds = sum(row.share or 0 for row in rest), sum(row.total for row in rest)
        hint = f"{len(rest)} more rows (--all, or table(all_rows=True))"
        yield f"{share:>6.1%} {format_seconds(seconds):>8}  {hint}"


def _graphs(findings: Findings) -> Iterator[str]:
    """Graphs that fare alike share a line."""
    alike: dict[str, list[str]] = {}
    for graph in findings.graphs:
        calls = counted(graph.native_calls, "native call")
        counts = f"{calls} of {counted(graph.instructions, 'instruction')}"
        story = (
            f"Not one graph ({graph.uncaptured})" if graph.uncaptured else f"One graph, in {counts}"
        )
        alike.setdefault(story, []).append(graph.layer)
    yield from (f"{story}: {some(names)}." for story, names in alike.items())
    outside = [call for graph in findings.graphs for call in graph.torch_calls]
    for reason in dict.fromkeys(call.reason for call in outside):
        ops = ", ".join(dict.fromkeys(call.op for call in outside if call.reason == reason))
        names = list(dict.fromkeys(call.layer for call in outside if call.reason == reason))
        yield f"Left to torch inside a graph, because {reason}: {ops}, in {some(names)}."


def footnotes(findings: Findings) -> Iterator[str]:
    yield from _graphs(findings)
    for reason in dict.fromkeys(each.reason for each in findings.fallbacks):
        cases = [each for each in findings.fallbacks if each.reason == reason]
        names = some([each.layer for each in cases])
        calls = counted(sum(each.count for each in cases), "call")
        yield f"Fell back to stock PyTorch for {reason}: {calls}, in {names}."
    if findings.determinism_asked:
        cost = sum(row.calls * (row.determinism_cost or 0) for row in findings.rows)
        yield f"Determinism costs {format_seconds(cost)} of each pass."
        for call, device in dict.fromkeys((u.call, u.device) for u in findings.nondeterministic):
            layers = [
                u.layer for u in findings.nondeterministic if (u.call, u.device) == (call, device)
            ]
            yield f"Not covered: {call} is not deterministic on {device}, in {some(layers)}."
        if not findings.nondeterministic:
            yield "No call that is known to be non-deterministic remains."
    if findings.placement:
        yield str(findings.placement)
    for device in dict.fromkeys(draw.device for draw in findings.draws):
        draws = [draw for draw in findings.draws if draw.device == device]
        functions = ", ".join(sorted({draw.call for draw in draws}))
        names = some(list(dict.fromkeys(draw.layer for draw in draws)))
        yield (
            f"Random numbers are drawn on {device} ({functions}), in {names}. "
            "A seed gives other numbers there than on the CPU."
        )
    if findings.bound:
        yield f"{findings.bound}."
    yield from findings.notes


def _advice(advice: list[Advice]) -> Iterator[str]:
    yield "What could gain most:"
    for each in advice:
        yield from _wrapped(each.what, f"{each.gain:>6.2f}x {each.basis:<9} ", " " * 18)
        yield f"{'':<20}{each.line}"
        if each.flag:
            yield f"{'':<20}or on the command line: {each.flag}"


def heading(findings: Findings) -> str:
    passes = "forward and backward" if findings.backward else "forward"
    rest = findings.outside_kernels
    outside = "" if rest is None else f", {format_seconds(rest)} of it outside kernels"
    return f"{findings.model}, {passes}: {format_seconds(findings.seconds)}{outside}"


def render(
    findings: Findings, names: Names, everything: bool = False, stories: bool = False
) -> str:
    lines = [*_wrapped(heading(findings)), *_wrapped(findings.machine), ""]
    if findings.rows:
        lines += _rows(findings.rows, names, everything, stories)
    else:
        lines.append("No call of an operation that torchplan plans.")
    notes = [line for note in footnotes(findings) for line in _wrapped(note)]
    lines += ["", *notes] if notes else []
    return "\n".join(lines + (["", *_advice(findings.advice)] if findings.advice else []))
