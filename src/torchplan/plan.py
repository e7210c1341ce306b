"""Plan: the decision for a whole model."""

import os
from collections.abc import Iterator
from pathlib import Path

from torchplan.common.grouping import Names, Traits, counted, grouped, spanned
from torchplan.common.text import columns, layer_label
from torchplan.common.units import format_seconds
from torchplan.errors import UsageError
from torchplan.nouns.choice import EVERY_OP, PlanData
from torchplan.nouns.outcome import Outcome
from torchplan.nouns.problem import Problem
from torchplan.placement.split import Split
from torchplan.planning.evidence import Times
from torchplan.store import plan_file


class Plan:
    """Rules, pins and a candidate for each layer, problem and direction.

    A plan is a snapshot: it does not change with the model that it came from. `outcome` says what
    the `tune` call that returned it measured, and `split` what the `place` call that returned it
    expects of each device. Otherwise they are None.
    """

    def __init__(
        self, data: PlanData, outcome: Outcome | None = None, split: Split | None = None
    ) -> None:
        self._data = data
        self.outcome, self.split = outcome, split

    @property
    def threads(self) -> int:
        """The number of torch's threads that it was made for."""
        return self._data.machine.threads

    def device_of(self, layer: str) -> str | None:
        """The device of the layer with this name, or None if the plan has no placement."""
        placement = self._data.placement
        return placement.device_of(layer) if placement else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON. The file is replaced in one step, or not at all."""
        plan_file.save(self._data, _as_path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        return cls(plan_file.load(_as_path(path)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._data == other._data

    def __repr__(self) -> str:
        data = self._data
        count = sum(len(layer.choices) for layer in data.layers.values())
        return f"<Plan for {data.model}: {count} choices in {len(data.layers)} layers>"

    def __str__(self) -> str:
        text = describe(self._data, with_bound=not self.outcome)
        return "\n".join([text, *(str(it) for it in (self.outcome, self.split) if it)])


def describe(data: PlanData, times: Times | None = None, with_bound: bool = True) -> str:
    rows = [("layer", "problem", "candidate", "time", "stock"), *_rows(data, times or {})]
    overall = f", {data.settings.rules}" if str(data.settings.rules) else ""
    choices = [it for layer in data.layers.values() for it in layer.choices.values()]
    table = columns(rows if times else [row[:3] for row in rows])
    lines = [
        f"Plan for {layer_label(data.model)}: on_miss={data.settings.on_miss}{overall}",
        layer_label(str(data.machine)),
        *(table if len(rows) > 1 else ["Nothing is chosen, pinned or required yet."]),
    ]
    if times:
        lines.append(
            "Times add up one call of each layer and size in the row. They are blank where "
            "the store has none: fused, not raced, or timed on a busy machine."
        )
    elif times is not None and choices:
        lines.append("The timing store here has no times for this plan.")
    if any(layer.pins[1:] for layer in data.layers.values()):
        lines.append("Where two pins of a layer cover one call, the later holds.")
    if any(choice.hold for choice in choices):
        lines.append("~ The result stays channels_last for the layers that follow.")
    if data.settings.bound and with_bound:
        lines.append(f"{data.settings.bound}.")
    return "\n".join(lines + [str(data.placement)] * bool(data.placement))


def _entries(data: PlanData) -> Iterator[tuple[Traits, str, Problem | None]]:
    """Each pin, rule and choice, with its candidate."""
    for name, layer in data.layers.items():
        for pin in layer.pins:  # their order counts, so layers share all their lines or none
            what = f"pin {pin.op or ''} {pin.direction or ''}"
            yield Traits(name, (pin, layer.pins), what), pin.candidate, None
        for op, rules in layer.rules.items():
            what = f"require {'' if op == EVERY_OP else op} {rules}"
            yield Traits(name, what, what), "", None
        for problem, choice in layer.choices.items():
            words = [
                choice.narrow or choice.candidate,
                *(f"+{each}" for each in choice.fuse),
                "~" * choice.hold,
            ]
            yield Traits(name, (problem.sizeless(), *words), str(problem)), " ".join(words), problem


def _rows(data: PlanData, times: Times) -> Iterator[tuple[str, ...]]:
    """Equal layers share one, and so do the sizes for which a layer has the same choice."""
    names = Names(data.layers)
    for group in grouped(_entries(data), lambda entry: entry[0]):
        layers, sizes = [it.layer for it, *_ in group], [it.sizes for it, *_ in group]
        what = ", ".join(filter(None, [spanned(sizes).rstrip(), counted(layers, sizes)]))
        known = [times.get((it.layer, problem), (None, None)) for it, _, problem in group]
        totals = (format_seconds(sum(it)) if all(it) else "" for it in zip(*known, strict=True))
        yield names.label(layers), what, group[0][1], *totals


def data_of(plan: Plan) -> PlanData:
    return plan._data


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A plan's file must be given as a path, got {type(path).__name__}.")
    return Path(path).expanduser()
