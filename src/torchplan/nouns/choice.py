"""The parts of a plan: a choice for each problem, what the user asked of each layer, settings."""

from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from torchplan.common.shapes import Shape
from torchplan.common.text import layer_label, printable
from torchplan.nouns.candidate import STOCK
from torchplan.nouns.machine import Machine
from torchplan.nouns.problem import Direction, Problem
from torchplan.nouns.rules import Rules

OnMiss = Literal["nearest", "tune", "stock", "error"]
WeightCheck = Literal["sample", "full"]

AUTO = "auto"  # as a pin, it cancels those before it
EVERY_OP = "*"


class Choice(msgspec.Struct, frozen=True):
    candidate: str = STOCK
    hold: bool = False  # keep the result channels_last for the layers that follow
    fuse: tuple[str, ...] = ()  # the calls that follow, to be done in the same pass
    narrow: str = ""  # the candidate in narrower arithmetic that runs instead, without gradients

    def wants_program(self) -> bool:
        return bool(self.fuse or self.hold or self.narrow)

    def narrowed(self, name: str) -> "Choice":
        return msgspec.structs.replace(self, narrow=name)

    def with_candidate(self, name: str) -> "Choice":
        return msgspec.structs.replace(self, candidate=name)


class Pin(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """None stands for every direction, or every operation, that the candidate implements."""

    candidate: str
    direction: Direction | None = None
    op: str | None = None


def with_pins(pins: tuple[Pin, ...], added: Iterable[Pin]) -> tuple[Pin, ...]:
    """`pins`, then `added`, without those that no longer have any effect."""
    for new in added:
        binds_all = new.candidate in (AUTO, STOCK)
        pins = tuple(
            old
            for old in pins
            if not (
                (binds_all or new.candidate == old.candidate)
                and new.op in (None, old.op)
                and new.direction in (None, old.direction)
            )
        )
        if pins or new.candidate != AUTO:
            pins += (new,)
    return pins


class LayerPlan(msgspec.Struct):
    choices: dict[Problem, Choice] = {}  # what tuning found; pins and rules come before it
    pins: tuple[Pin, ...] = ()  # the last one that applies wins
    rules: dict[str, Rules] = {}  # by operation, on top of those for EVERY_OP
    uncaptured: str = ""  # why tuning could not capture the module as one graph
    exact: str = ""  # why it must do without the short cuts that would change its answers
    error_share: float = 0.0  # of the squared error that narrow candidates cause in the output
    weights: str = ""  # a digest of those that this was measured on

    def copy(self) -> "LayerPlan":
        return msgspec.structs.replace(self, choices=dict(self.choices), rules=dict(self.rules))

    def narrows(self) -> bool:
        return any(choice.narrow for choice in self.choices.values())

    def __bool__(self) -> bool:
        return bool(self.choices or self.pins or self.rules or self.uncaptured or self.exact)


_Size = Annotated[float, msgspec.Meta(ge=0)]


class ErrorBound(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """What max_error asked, and what tuning found. Gains are estimates, over full precision."""

    max_error: _Size
    modules: int = 0  # of the model whose outputs it is for. A part of that has fewer
    metric: str = ""  # the name of the user's function, if that measures the error
    error: float | None = None  # the largest on any example. None if nothing was narrowed
    gain: _Size = 1.0
    held_out: int = 0  # the examples that only verified the choice
    curve: tuple[
        tuple[float, _Size], ...
    ] = ()  # the error and the gain of each plan that was tried
    weights: str = ""  # a digest of those that it was measured on
    reason: str = ""  # why nothing was narrowed

    def __str__(self) -> str:
        asked = f"max_error {self.max_error:g}" + f" by {printable(self.metric)}" * bool(
            self.metric
        )
        if self.error is None:
            return f"{asked}: full precision is kept, because {printable(self.reason)}"
        return f"{asked}: {self.error:.2g} on the examples, with {self.held_out or 'none'} held out"


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What holds for the whole model."""

    on_miss: OnMiss = "nearest"
    weight_check: WeightCheck = "sample"
    rules: Rules = Rules()
    max_memory: Annotated[int, msgspec.Meta(ge=0)] | None = None
    capture: bool = True  # false if tuning found that graphs gain nothing
    bound: ErrorBound | None = None


class Identity(msgspec.Struct, frozen=True):
    """Enough of a module to tell that a plan was made for another one."""

    type: str
    weight: Shape | None


class Placement(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """Which device each layer is on."""

    devices: tuple[str, ...]  # tensors from two of them meet on the later one
    layers: dict[str, str]  # one that is not named is with its parent; "" is the model
    output: str | None = None  # None is wherever the call's first tensor came from

    def device_of(self, name: str) -> str:
        while name not in self.layers:
            name = name.rpartition(".")[0]
        return self.layers[name]

    def __str__(self) -> str:
        parts = []
        for device in self.devices:
            names = [layer_label(name) for name, it in self.layers.items() if it == device]
            more = f" and {len(names) - 4} more" if len(names) > 4 else ""
            which = f": {', '.join(names[:4])}{more}" if len(self.devices) > 1 else ""
            parts.append(f"On {printable(device)}{which}.")
        return " ".join(
            parts + [f"Outputs go to {printable(self.output or '')}."] * bool(self.output)
        )


class PlanData(msgspec.Struct):
    """All that a plan file holds."""

    model: str  # the name of its class
    fingerprint: str  # of its modules' names
    machine: Machine
    settings: Settings
    layers: dict[str, LayerPlan]
    identities: dict[str, Identity]
    placement: Placement | None = None
