"""What a report holds."""

from typing import Literal

import msgspec

from torchplan.nouns.choice import ErrorBound, Placement
from torchplan.nouns.problem import Problem
from torchplan.nouns.timing import Trial


class Row(msgspec.Struct, kw_only=True):
    """One layer, problem and direction."""

    layer: str
    type: str
    op: str
    direction: str
    shape: tuple[int, ...] | None  # of the input
    problem: str  # in a few words
    sizeless: Problem | None = None  # tells which rows differ only in size; not in the JSON
    ran: str
    backend: str  # what did the work, which says more than `ran` if that is stock PyTorch
    device: str = ""
    memory: int | None = None  # bytes in use on all devices at the fullest of its calls
    calls: int = 0  # in one pass over the examples
    seconds: float | None = None  # for one call
    share: float | None = None  # of the whole pass, for all its calls
    precision: str = ""  # of its arithmetic: the problem's dtype, or a narrower format
    error_share: float | None = None  # its layer's, of the squared error under max_error
    pin: str | None = None
    held: bool = False  # the result stayed channels_last
    fused: tuple[str, ...] = ()  # the calls after it that it did in the same pass, and in its time
    deterministic: bool | None = None
    determinism_cost: float | None = None  # seconds for one call, beside the best that it bars
    note: str = ""
    candidates: list[Trial] = []
    kernels: list[str] | None = None

    @property
    def total(self) -> float:
        return self.calls * (self.seconds or 0.0)


class Fallback(msgspec.Struct):
    """Calls that stock PyTorch took, whatever the plan said."""

    layer: str
    reason: str
    count: int


class Uncovered(msgspec.Struct, frozen=True, order=True):
    """A call that can give other bits from run to run."""

    layer: str
    call: str
    device: str  # the kind of device on which that is so


class Draw(msgspec.Struct, frozen=True, order=True):
    """A call that draws random numbers on an accelerator."""

    layer: str
    call: str
    device: str


class TorchCall(msgspec.Struct, frozen=True):
    """A call inside a graph that the executor does not run."""

    layer: str
    op: str
    reason: str


class Graph(msgspec.Struct, kw_only=True):
    """A module that the plan would run as one graph."""

    layer: str
    uncaptured: str = ""  # why it ran part by part instead
    native_calls: int = 0  # in one pass
    instructions: int = 0  # in those
    torch_calls: list[TorchCall] = []


class Advice(msgspec.Struct, frozen=True):
    """A change that would make the model faster."""

    gain: float
    basis: Literal["measured", "estimated", "at most"]
    what: str
    line: str  # in Python
    flag: str = ""  # the same for the command


class Findings(msgspec.Struct, kw_only=True):
    model: str
    machine: str
    seconds: float  # for one pass over the examples
    backward: bool
    rows: list[Row]
    fallbacks: list[Fallback]
    nondeterministic: list[Uncovered]
    determinism_asked: bool
    notes: list[str]
    placement: Placement | None = None
    draws: list[Draw] = []
    max_memory: int | None = None
    graphs: list[Graph] = []
    outside_kernels: float | None = None  # seconds of the pass that no layer or instruction took
    bound: ErrorBound | None = None
    advice: list[Advice] = []
