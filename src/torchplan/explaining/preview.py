"""Preview: the engines that cuDNN has for each layer on a GPU that is not here."""

import fnmatch
import textwrap
from collections.abc import Iterator, Mapping

import msgspec

from torchplan.candidates import candidates_for
from torchplan.candidates.conv import cudnn_limits
from torchplan.candidates.conv.cudnn import FAMILY, Engine
from torchplan.candidates.conv.problem import ConvProblem
from torchplan.candidates.rnn.problem import RnnProblem
from torchplan.candidates.rnn.stock_algorithm import stock_algorithm
from torchplan.common.text import layer_label, printable
from torchplan.common.units import format_size
from torchplan.errors import UsageError, suggest
from torchplan.explaining.dry_run import CallSite
from torchplan.explaining.remarks import on_stock_algorithm
from torchplan.native.cudnn import gpu, library
from torchplan.nouns.candidate import STOCK
from torchplan.nouns.problem import Problem
from torchplan.nouns.timing import Status
from torchplan.planning.constraints import Constraints
from torchplan.report.table import WIDTH
from torchplan.runtime.layer import Layer

_FEW_ENGINES = 3
_CAVEAT = (
    "Nothing was run on a GPU, and nothing was timed. The order is cuDNN's own guess, and * marks "
    "what stock PyTorch would take without cudnn.benchmark. A card can have more engines: cuDNN "
    "lists some, such as those that it compiles, only there."
)


class MethodWrapper(msgspec.Struct):
    name: str
    status: Status
    reasons: list[str]
    workspace: int | None
    deterministic: bool | None
    notes: list[str]
    seconds: None = None


class Row(msgspec.Struct, kw_only=True):
    layer: str
    op: str
    direction: str
    problem: str
    ran: None = None
    stock: str | None  # the candidate that does what stock PyTorch would
    planned: str | None = None
    note: str = ""
    candidates: list[MethodWrapper] = []


class Preview(msgspec.Struct, kw_only=True):
    model: str
    gpu: str
    cudnn: str
    timed: bool = False
    rows: list[Row]


def preview(name: str, sites: list[CallSite], layers: Mapping[str, Layer]) -> Preview:
    """Call it inside `gpu.pretending`. `layers` holds the pins, rules and choices in force."""
    model = gpu.current_model()
    assert model
    rows = [_row(layer, problem, layers[layer], model) for layer, problem in sites]
    return Preview(model=name, gpu=model.name, cudnn=library.version(), rows=rows)


def _row(name: str, problem: Problem, layer: Layer, model: gpu.Model) -> Row:
    row = Row(
        layer=name,
        op=problem.op,
        direction=problem.direction,
        problem=problem.describe(),
        stock=None,
    )
    choices = layer.plan.choices
    alike = (msgspec.structs.replace(problem, changing_weights=it) for it in (False, True))
    row.planned = next((choices[each].candidate for each in alike if each in choices), None)
    if isinstance(problem, RnnProblem):
        row.stock = stock_algorithm(problem, model, backward=False)[0]
        row.note = f"Forward, {on_stock_algorithm(problem, model, backward=False)}."
        if problem.direction == "backward":
            row.note += f" Backward, {on_stock_algorithm(problem, model, backward=True)}."
        row.note += " cuDNN gives a recurrent layer's workspace only on a card."
    elif isinstance(problem, ConvProblem):
        if _stock_is_depthwise(problem):
            row.stock, row.note = (
                "aten.depthwise",
                "Stock PyTorch may run its own depthwise kernel.",
            )
        elif choices_of_stock := cudnn_limits.stock_engines(problem, model):
            row.stock = cudnn_limits.name_of(next(iter(choices_of_stock)), problem.layout)
        constraints = Constraints.about(layer.plan, layer.settings, problem.op, problem.direction)
        row.candidates = _entries(problem, constraints, row.planned)
    return row


def _stock_is_depthwise(problem: ConvProblem) -> bool:
    plain = problem.layout == "contiguous" and not problem.transposed
    return plain and problem.groups == problem.input[1] > 1


def _entries(
    problem: ConvProblem, constraints: Constraints, planned: str | None
) -> list[MethodWrapper]:
    named = [name for name in (planned, constraints.pin) if name and cudnn_limits.parse_name(name)]
    members = {it.name: it for name in (FAMILY, *named) for it in candidates_for(problem, name)}
    entries = []
    for member in members.values():
        it = constraints.screen(member, problem)
        notes = member.notes(problem) if isinstance(member, Engine) else []
        entries.append(
            MethodWrapper(it.name, it.status, it.reasons, it.workspace, it.deterministic, notes)
        )
    return entries


def narrowed(sites: list[CallSite], name: str) -> list[CallSite]:
    """Those of one layer and its descendants, or of the layers that match a glob."""
    wanted = [
        (layer, problem)
        for layer, problem in sites
        if layer == name or layer.startswith(f"{name}.") or fnmatch.fnmatchcase(layer, name)
    ]
    if not wanted:
        hint = suggest(name, {layer for layer, _ in sites})
        raise UsageError(f"No layer that matches {name!r} makes a call to cuDNN.{hint}")
    return wanted


def _wrapped(text: str, first: str = "", rest: str = "") -> list[str]:
    """An engine's name stays whole, to be copied into a pin."""
    wrapper = textwrap.TextWrapper(WIDTH, first, rest, break_long_words=False)
    return wrapper.wrap(printable(text))


def _summary(entries: list[MethodWrapper]) -> str:
    needs = [each.workspace or 0 for each in entries if each.status == "ok"]
    if not needs:
        return "no engine may run"
    sizes = " to ".join(dict.fromkeys(map(format_size, (min(needs), max(needs)))))
    return f"{len(needs)} of {len(entries)} engines may run, with a workspace of {sizes}"


def _notable(row: Row) -> list[MethodWrapper]:
    """The first few that may run, the first with the least workspace, and those that are marked."""
    able = [each for each in row.candidates if each.status == "ok"]
    leanest = sorted(able, key=lambda each: each.workspace or 0)[:1]
    names = {each.name for each in (able or row.candidates)[:_FEW_ENGINES] + leanest}
    return [each for each in row.candidates if each.name in (*names, row.stock, row.planned)]


def _group(rows: list[Row], every_engine: bool) -> Iterator[str]:
    row, more = rows[0], f" and {len(rows) - 1} more" * (len(rows) > 1)
    heading = f"{layer_label(row.layer)}{more}: {row.op} {row.direction} {row.problem}"
    yield from _wrapped(heading, rest="    ")
    if row.planned and row.planned != STOCK:
        yield from _wrapped(f"The plan takes {row.planned}.", "  ", "  ")
    yield from _wrapped(row.note, "  ", "  ")
    if row.candidates:
        yield f"  {_summary(row.candidates)}"
    for each in row.candidates if every_engine else _notable(row):
        size = "-" if each.workspace is None else format_size(each.workspace)
        verdict = [f"{each.status}: {'; '.join(each.reasons)}"] * (each.status != "ok")
        label = f"  {'*' if each.name == row.stock else ' '} {size:>10}  "
        words = ", ".join(each.notes + verdict)
        yield from _wrapped(f"{each.name}  {words}", label, " " * (len(label) + 2))


def render(it: Preview, every_engine: bool) -> str:
    """Layers that would get the same lines share them."""
    lines = [*_wrapped(f"{it.model} on a profile of the {it.gpu}, with cuDNN {it.cudnn}"), ""]
    lines += _wrapped(_CAVEAT)
    groups: dict[bytes, list[Row]] = {}
    for row in it.rows:
        groups.setdefault(msgspec.json.encode(msgspec.structs.replace(row, layer="")), []).append(
            row
        )
    for rows in groups.values():
        lines += ["", *_group(rows, every_engine)]
    if not it.rows:
        lines += ["", "The model has no convolution or recurrent layer."]
    elif not every_engine:
        lines += ["", "--all, or --layer NAME, lists every engine."]
    return "\n".join(lines)
