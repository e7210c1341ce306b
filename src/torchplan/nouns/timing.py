"""Timing: the evidence about one candidate on one problem."""

from typing import Literal

import msgspec

from torchplan.nouns.candidate import STOCK

Status = Literal["ok", "unsupported", "barred", "failed", "wrong"]
UNASKED = "lowers precision, which is for max_error to choose"


class Conditions(msgspec.Struct, frozen=True, kw_only=True):
    """What changes a timing, besides the problem and the machine."""

    held_input: bool = False  # the input arrives channels_last where stock's is contiguous
    hold_output: bool = False
    fuse: tuple[str, ...] = ()
    in_graph: bool = False  # it changes who wins, but no timing
    flush_denormals: bool = False
    cold_weights: bool = False  # the rest of the model pushes the weights out of the caches


class Trial(msgspec.Struct):
    """How one candidate fared on one problem, or why it did not take part."""

    name: str
    status: Status = "ok"
    reasons: list[str] = []
    workspace: int | None = None
    scratch: int = 0  # of the workspace, kept between calls
    packed: int = 0  # bytes of weights, kept in the kernel's own form
    deterministic: bool | None = None
    seconds: float | None = None
    penalty: float = 0.0  # seconds that it costs besides: a cut program, a GPU's host, memory
    error: float | None = None  # against float64, as a share of the largest output
    notes: list[str] = []

    @property
    def is_stock(self) -> bool:
        return self.name == STOCK

    @property
    def footprint(self) -> int:
        return (self.workspace or 0) + self.packed

    def reject(self, status: Status, *reasons: str) -> None:
        self.status, self.reasons = status, list(reasons)
