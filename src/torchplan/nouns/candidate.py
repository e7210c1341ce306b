"""Candidate: one way to solve problems."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from torchplan.common.shapes import Layout
from torchplan.native.conv import NativeConv
from torchplan.native.gradient import NativeGradient
from torchplan.native.pool import NativePool
from torchplan.nouns.problem import Direction, Problem

STOCK = "torch"
FUSED = "fused"  # fusion, in pins and rules. In a report, a call that another took in.
TWIN = "avx2."  # before a name: the same candidate on narrower vectors
# The algorithms in which an output's rounding depends on inputs that are no part of its sum.
TRANSFORMS = ("fft", "strassen", "winograd")
SAME_AS_STOCK = "it is what stock PyTorch runs"

P = TypeVar("P", bound=Problem)


class Kernel(NamedTuple):
    """A candidate made ready for one problem.

    If there is a `pack`, `run` gets its result in place of the weight, which is the second
    operand. Kernels with the same `packing` can share packed weights.
    """

    run: Callable[..., Any]
    pack: Callable[[Tensor], Tensor] | None = None
    packing: str = ""
    exact_strides: bool = False  # the result needs no check: it has the wanted layout's strides
    fused: NativeConv | None = None  # what runs it in a program, with the calls around it
    unpacked: Callable[..., Any] | None = None  # `run` and `pack` in one, for changing weights
    pooling: NativePool | None = None  # the same for pooling
    gradient: NativeGradient | None = None  # `fused`, for a weight's gradient
    attends: bool = False  # a program can run it as its own attention instruction


class Candidate(Generic[P]):
    """One way to solve problems. It holds no state, and never writes to an operand.

    Accepting a problem is a promise to solve it for operands of any strides, within the declared
    workspace. The result may have any strides too.
    """

    name: str  # "family" or "family.variant"; plans refer to it, so it never changes
    ops: tuple[str, ...]
    directions: tuple[Direction, ...] = ("forward",)
    deterministic: bool = True
    native: bool = False  # it runs on torchplan's C++ core
    fuses: bool = False  # its kernels for 2-D images or rows have `fused`
    hoards: bool = False  # its library never frees the workspace, so even a lost race costs that
    lowers_to: str = ""  # its arithmetic, if that is narrower than the problem's
    revision: str = ""  # change it to have a registered kernel timed again

    @property
    def family(self) -> str:
        return self.name.partition(".")[0]

    def answers_to(self, name: str) -> bool:
        """Whether `name` is this candidate's, or that of a family which it belongs to."""
        return belongs(self.name, name) or (name == FUSED and self.fuses)

    def members(self, problem: P, name: str = "") -> Sequence["Candidate[P]"]:
        """What enters a race in its place, if its variants depend on the problem.

        Given a `name` that it answers to, only those that do so too.
        """
        return (self,)

    def backend(self, problem: P) -> str:
        """What really does the work. Only stock PyTorch has another answer than its name."""
        return self.name

    def uses(self, problem: P) -> tuple[str, ...]:
        """Whatever it hands the work to, so that excluding that excludes this."""
        return (self.backend(problem),)

    def refusals(self, problem: P) -> Iterable[str]:
        """Every reason why this cannot solve the problem, with the needed and the actual value."""
        return ()

    def refusal_of(self, problem: P, operands: tuple[Any, ...]) -> str:
        """A reason that only a call's own operands show. It is asked before the first use."""
        return ""

    def notes(self, problem: P) -> list[str]:
        """How it works, in a few words for reports."""
        return []

    def hopeless(self, problem: P, arriving: Layout) -> str:
        """Why this cannot win on an input that arrives in a layout. A pin still runs it."""
        return ""

    def workspace(self, problem: P) -> int:
        """Bytes of scratch memory for one call, beyond the operands and the result."""
        return 0

    def scratch(self, problem: P) -> int:
        """The part of the workspace that stays allocated, shared by all layers on a thread."""
        return 0

    def packed_bytes(self, problem: P) -> int:
        """The size of the weights in the form that its kernel's `pack` gives."""
        return 0

    def work(self, problem: P) -> float:
        """Arithmetic operations, roughly. Candidates that need vastly more are never run."""
        return problem.work()

    def is_deterministic(self, problem: P) -> bool:
        """Whether the same operands always give the same bits."""
        return self.deterministic

    def run(self, problem: P, *operands: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines neither run nor prepare")

    def prepare(self, problem: P, layout: Layout) -> Kernel:
        """Override this instead of `run` to pack weights, or to write in the wanted `layout`."""
        return Kernel(functools.partial(self.run, problem))

    def __repr__(self) -> str:
        return f"<candidate {self.name}>"


def belongs(name: str, family: str) -> bool:
    return name == family or name.startswith(family + ".")


def original_name(name: str) -> str:
    """For a twin, what stands in where there is no choice of vectors. Otherwise `name`."""
    return name.removeprefix(TWIN)


def needs(what: str, wanted: object, actual: object) -> Iterable[str]:
    """A refusal in the usual words, if the values differ."""
    if wanted != actual:
        yield f"needs {what} {wanted}, got {actual}"
