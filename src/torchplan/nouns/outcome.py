"""Outcome: what one tuning did to the whole model."""

from typing import Any

import msgspec

from torchplan.common.text import counted, layer_label, printable
from torchplan.common.units import format_seconds, format_size
from torchplan.nouns.choice import ErrorBound


class Loser(msgspec.Struct, frozen=True):
    """A candidate that was timed and not chosen. Seconds are for one call of its layer."""

    candidate: str
    layer: str
    seconds: float
    stock_seconds: float

    def __str__(self) -> str:
        times = f"{format_seconds(self.seconds)} against {format_seconds(self.stock_seconds)}"
        return f"{printable(self.candidate)} in {layer_label(self.layer)}, {times}"


class ThreadTrial(msgspec.Struct, frozen=True):
    """The seconds for one pass over the examples, while so many workers call the model."""

    threads: int  # of each worker
    workers: int
    seconds: float

    def __str__(self) -> str:
        each = f" in each of {self.workers} workers" * (self.workers > 1)
        rate = f"{self.workers / self.seconds:.1f} passes a second"
        return f"{counted(self.threads, 'thread')}{each}: {format_seconds(self.seconds)}, {rate}"


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    """Times are seconds, summed over the examples. Sizes are bytes.

    `before` and `difference` are None if stock PyTorch could not run within the limits.
    `difference` is also None if the examples gave nothing that can be compared.
    """

    before: float | None
    after: float
    tuning: float
    packed: int  # weights kept in the kernels' own forms
    scratch: int
    difference: float | None  # in any output or gradient, as a share of its largest value
    kept_stock: bool
    peak: int | None = None  # the estimate for a call of the model, if it has a max_memory
    first_call: float | None = None  # after `apply`, if the plan has graphs to capture
    timed: dict[str, int] = {}  # how many problems the store lacked, for each reason
    remembered: bool = False  # `before` and `after` come from the store
    reason: str | None = None  # why stock was kept
    best_loser: Loser | None = None  # if stock was kept: the rival that did best against it
    bound: ErrorBound | None = None  # under max_error: what was asked, and what was found
    narrowed: dict[str, int] = {}  # how many layers run in each narrow precision
    threads: tuple[ThreadTrial, ...] = ()  # if their number was searched for. The best is first

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self))

    def __str__(self) -> str:
        kept = "stock kept" + (f": {self.reason}" if self.reason else "")
        kept += f"; best loser: {self.best_loser}" if self.best_loser else ""
        if self.before is None:
            speed = f"stock not run (over a limit) -> {format_seconds(self.after)}"
            speed += f" ({kept})" * self.kept_stock
        else:
            gain = kept if self.kept_stock else f"{self.before / self.after:.2f}x"
            speed = f"{format_seconds(self.before)} -> {format_seconds(self.after)} ({gain})"
        speed += ", remembered" * self.remembered
        parts = [
            speed,
            f"tuning {format_seconds(self.tuning)}",
            f"memory +{format_size(self.packed + self.scratch)}",
            "not compared" if self.difference is None else f"difference {self.difference:.1e}",
        ]
        parts += [f"first call {format_seconds(self.first_call)}"] if self.first_call else []
        counts = ", ".join(f"{count} in {name}" for name, count in self.narrowed.items())
        narrowing = f"\n{self.bound}" + f". Layers: {counts}" * bool(counts) + "."
        return "".join(self._search()) + ", ".join(parts) + narrowing * bool(self.bound)

    def _search(self) -> list[str]:
        if not self.threads:
            return []
        best, *others = self.threads
        use = f"The plan is for the first: call torch.set_num_threads({best.threads}).\n"
        return [*(f"{it}.\n" for it in (best, *others)), use]
