"""Range: the calls, at other sizes, that may run what was made for one call of a segment."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torchplan.graph.sizes import Dims, Size, Sizes, decoded
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import Step


class PlannedCall(NamedTuple):
    layer: Layer
    step: Step
    shapes: list[Dims]  # of the operands that are no weights

    def varies(self) -> bool:
        return any(isinstance(size, Size) for shape in self.shapes for size in shape)


class Range:
    """It is made last, when the sizes have all their conditions."""

    def __init__(self, sizes: Sizes, calls: list[PlannedCall], exact: bool) -> None:
        distinct = {_kind(it): it for it in calls if it.varies()}
        self.calls = [it._replace(shapes=sizes.encoded(it.shapes)) for it in distinct.values()]
        self.values = sizes.values()
        self.is_one_call = exact
        self._evaluate = None if exact else sizes.compiled()

    def sizes_for(self, given: Sequence[Any]) -> list[int] | None:
        """None unless the conditions hold, and every layer would choose as it did."""
        values = self._evaluate(given) if self._evaluate else None
        for layer, step, shapes in self.calls if values is not None else ():
            problem = step.problem.resized(*(decoded(it, values) for it in shapes))  # type: ignore[arg-type]
            if problem != step.problem and not layer.keeps(step, problem):
                return None
        return values


def _kind(call: PlannedCall) -> tuple[Any, ...]:
    """Equal for calls that get the same answer from their layers, as those of equal blocks do."""
    layer, problem = call.layer, call.step.problem
    plan = frozenset(layer.plan.choices.items())
    return (
        problem,
        str(call.shapes),
        call.step.candidate,
        plan,
        layer.constraints(problem),
        layer.settings,
    )
