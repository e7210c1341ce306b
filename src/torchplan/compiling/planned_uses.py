"""PlannedUses: what a layer's plan has to say about one operation, whatever the sizes."""

import enum
from typing import Any

from torchplan.nouns.candidate import FUSED, STOCK
from torchplan.nouns.operation import Bilinear, ForwardBackward, Operation
from torchplan.planning.constraints import Constraints
from torchplan.runtime.dispatcher import Dispatcher


class PlannedUses(enum.IntFlag):
    """Calls that the plan has no share in are left to the compiler."""

    NONE = 0
    INFERENCE = enum.auto()  # calls that need no gradient
    TRAINING = enum.auto()
    PINNED = enum.auto()
    HOLDS = enum.auto()


def uses_of(dispatcher: Dispatcher, operation: Operation[Any]) -> PlannedUses:
    layer, uses = dispatcher.layer, PlannedUses.NONE
    # The compiler fuses a batch norm with its neighbours, which beats any kernel of its own.
    yielding = operation.name == "batch_norm"
    choices = [(p, choice) for p, choice in layer.plan.choices.items() if p.op == operation.name]
    for direction in operation.directions:
        constraints = Constraints.about(layer.plan, layer.settings, operation.name, direction)
        pinned = constraints.pin not in (None, STOCK)
        chosen = any(p.direction == direction and it.candidate != STOCK for p, it in choices)
        open_ended = (
            layer.settings.on_miss in ("tune", "error") or constraints.rules.can_bar_stock()
        )
        open_ended = open_ended or layer.settings.max_memory is not None
        if pinned or (not yielding and constraints.pin is None and (chosen or open_ended)):
            uses |= PlannedUses.TRAINING if direction != "forward" else PlannedUses.INFERENCE
            uses |= (
                PlannedUses.NONE if isinstance(operation, ForwardBackward) else PlannedUses.TRAINING
            )
        uses |= PlannedUses.PINNED if pinned else PlannedUses.NONE

    constraints = Constraints.about(layer.plan, layer.settings, operation.name, "forward")
    fuses = dispatcher.flags.fusing and constraints.allows_fusion()
    holds = constraints.pin == FUSED or any(it.hold or (fuses and it.fuse) for _, it in choices)
    if holds and constraints.pin != STOCK:
        uses |= PlannedUses.HOLDS | (
            PlannedUses.INFERENCE if isinstance(operation, Bilinear) else PlannedUses.NONE
        )
    return uses
