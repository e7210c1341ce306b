"""Outcome: what one tuning did to the whole model."""

from typing import Any

import msgspec

from torchplan.units import format_seconds, format_size


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    """Times are seconds, summed over the examples. Sizes are bytes.

    `before` and `difference` are None if stock PyTorch could not run within the limits.
    """

    before: float | None
    after: float
    tuning: float
    packed: int  # weights kept in the kernels' own forms
    scratch: int
    difference: float | None  # the largest in any output, as a share of that output's largest value
    kept_stock: bool
    peak: int | None = None  # the estimate for a call of the model, if it has a max_memory
    first_call: float | None = None  # after `apply`, if the plan has graphs to capture
    timed: dict[str, int] = {}  # how many problems the store lacked, for each reason
    remembered: bool = False  # `before` and `after` come from the store

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self))

    def __str__(self) -> str:
        if self.before is None:
            speed = f"stock not run (over a limit) -> {format_seconds(self.after)}"
        else:
            gain = "stock kept" if self.kept_stock else f"{self.before / self.after:.2f}x"
            speed = f"{format_seconds(self.before)} -> {format_seconds(self.after)} ({gain})"
        speed += ", remembered" * self.remembered
        difference = "unknown" if self.difference is None else f"{self.difference:.1e}"
        return (
            f"{speed}, tuning {format_seconds(self.tuning)}, "
            f"memory +{format_size(self.packed + self.scratch)}, difference {difference}"
        ) + (f", first call {format_seconds(self.first_call)}" if self.first_call else "")
