"""What differs between two plans."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from torchplan.common.grouping import Names, Traits, counted, grouped, spanned
from torchplan.nouns.choice import Choice, ErrorBound, Pin, PlanData
from torchplan.nouns.problem import Problem
from torchplan.store.plan_file import natural_order


class Change(NamedTuple):
    layer: str | None  # None for the plan as a whole
    what: str
    old: str | None
    new: str | None
    problem: Problem | None  # if it is a choice that differs

    def to_dict(self) -> dict[str, str | None]:
        return {"layer": self.layer, "what": self.what, "old": self.old, "new": self.new}


def _text(value: Any) -> str:
    if isinstance(value, Choice):
        name = f"{value.narrow} or {value.candidate}" if value.narrow else value.candidate
        return " +".join([name, *value.fuse]) + " (held)" * value.hold
    if isinstance(value, tuple) and value and isinstance(value[0], Pin):
        return ", ".join(
            " ".join(filter(None, (it.op, it.direction, it.candidate))) for it in value
        )
    if isinstance(value, ErrorBound):
        return str(value)
    return value if isinstance(value, str) else json.dumps(msgspec.to_builtins(value))


def _facts(plan: PlanData) -> dict[tuple[str | None, str, Any], Any]:
    """By layer, label and what tells equal labels apart."""
    overall = msgspec.structs.asdict(plan)
    layers, identities = overall.pop("layers"), overall.pop("identities")
    for part in ("machine", "settings"):
        overall |= msgspec.structs.asdict(overall.pop(part))
    facts: dict[Any, Any] = {(None, name, None): value for name, value in overall.items()}
    for name, layer in layers.items():
        fields = msgspec.structs.asdict(layer) | msgspec.structs.asdict(identities[name])
        del fields["error_share"], fields["weights"]  # evidence, and no decision
        facts |= {
            (name, str(problem), problem): it for problem, it in fields.pop("choices").items()
        }
        facts |= {(name, field, None): value for field, value in fields.items() if value}
    return facts


def differences(old: PlanData, new: PlanData) -> list[Change]:
    def text(facts: dict[Any, Any], key: Any) -> str | None:
        return _text(facts[key]) if key in facts else None

    before, after = _facts(old), _facts(new)
    changes = [
        Change(key[0], key[1], text(before, key), text(after, key), key[2])
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    return sorted(changes, key=lambda it: (it.layer is not None, natural_order(it.layer or "")))


def _traits(change: Change) -> Traits:
    kind = change.problem.sizeless() if change.problem else change.what
    return Traits(
        change.layer or "", (change.layer is None, kind, change.old, change.new), change.what
    )


def lines(old: PlanData, new: PlanData) -> Iterator[str]:
    """Layers and sizes that change alike share one."""
    names = Names([*old.layers, *new.layers])
    for group in grouped(differences(old, new), _traits):
        first = group[0]
        layers, sizes = [it.layer or "" for it in group], [it.what for it in group]
        where = "" if first.layer is None else f"{names.label(layers)}: "
        what = ", ".join(filter(None, [spanned(sizes), counted(layers, sizes)]))
        yield f"{where}{what}: {first.old or '(none)'} -> {first.new or '(none)'}"
