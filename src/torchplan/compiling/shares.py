"""Share: what a layer's plan has to say about one operation, whatever the sizes."""

import enum
from typing import Any

from torchplan.candidate import FUSED, STOCK
from torchplan.operation import Bilinear, Joint, Operation
from torchplan.planning.terms import Terms
from torchplan.runtime.dispatcher import Dispatcher


class Share(enum.IntFlag):
    """Calls that the plan has no share in are left to the compiler."""

    NONE = 0
    INFERENCE = enum.auto()  # calls that need no gradient
    TRAINING = enum.auto()
    PINNED = enum.auto()
    HOLDS = enum.auto()


def share_of(dispatcher: Dispatcher, operation: Operation[Any]) -> Share:
    layer, share = dispatcher.layer, Share.NONE
    # The compiler fuses a batch norm with its neighbours, which beats any kernel of its own.
    yielding = operation.name == "batch_norm"
    choices = [(p, choice) for p, choice in layer.plan.choices.items() if p.op == operation.name]
    for direction in operation.directions:
        terms = Terms.about(layer.plan, layer.settings, operation.name, direction)
        pinned = terms.pin not in (None, STOCK)
        chosen = any(p.direction == direction and it.candidate != STOCK for p, it in choices)
        open_ended = layer.settings.on_miss in ("tune", "error") or terms.rules.can_bar_stock()
        open_ended = open_ended or layer.settings.max_memory is not None
        if pinned or (not yielding and terms.pin is None and (chosen or open_ended)):
            share |= Share.TRAINING if direction != "forward" else Share.INFERENCE
            share |= Share.NONE if isinstance(operation, Joint) else Share.TRAINING
        share |= Share.PINNED if pinned else Share.NONE

    terms = Terms.about(layer.plan, layer.settings, operation.name, "forward")
    fuses = dispatcher.flags.fusing and terms.allows_fusion()
    holds = terms.pin == FUSED or any(it.hold or (fuses and it.fuse) for _, it in choices)
    if holds and terms.pin != STOCK:
        share |= Share.HOLDS | (Share.INFERENCE if isinstance(operation, Bilinear) else Share.NONE)
    return share
