"""What a layer is told about a call, what it makes of it, and who may take part."""

from typing import Any, NamedTuple

from torchplan.nouns.candidate import Candidate, Kernel
from torchplan.nouns.choice import Choice
from torchplan.nouns.operation import Operands
from torchplan.nouns.problem import Problem
from torchplan.nouns.timing import Conditions
from torchplan.planning.solver import Solver

Layer = Any  # runtime.layer's, which has an observer


class CallContext(NamedTuple):
    """The circumstances of a call."""

    held_input: bool = False  # it has lost its class by now, and is plain and channels_last
    may_hold: bool = False
    fuse: tuple[str, ...] | None = None  # in a graph: the calls that follow, for the same pass
    infers: bool = False  # no gradient depends on it, so it may be narrowed


class Step(NamedTuple):
    """One problem, ready to run. The solver fuses nothing: a program does, with the kernel."""

    problem: Problem
    conditions: Conditions
    candidate: Candidate[Any]
    solver: Solver
    kernel: Kernel
    choice: Choice


class Observer:
    """Takes part in a model's calls while it is tuned or explained."""

    sees_everything = False  # also inside those of torch's modules that make no planned call
    cuts_programs = False  # a graph makes each of its calls by itself

    def choose(
        self, layer: Layer, problem: Problem, context: CallContext, operands: Operands
    ) -> Choice | None:
        """A choice to take the place of the plan's."""
        return None

    def watch(self, layer: Layer, step: Step, operands: Operands) -> Solver:
        return step.solver

    def absorbed(self, layer: Layer, problem: Problem, calls: int = 0) -> None:
        """A call that has become part of another, with no candidate of its own. Programs count
        their `calls` later."""

    def entered(self, layer: Layer, reason: str) -> None:
        """A module runs as a graph, unless there is a reason why not."""

    def left_outside(self, root: Layer, layer: Layer, op: str, reason: str) -> None:
        """A call in the graph of `root` that stays a torch call."""

    def torch_call(self, layer: Layer, op: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Makes such a call, unless it is a planned one."""
        return func(*args, **kwargs)

    def program_ran(self, layers: Any, lowered: Any, seconds: list[float]) -> None:
        """With the time of each instruction."""

    def left_to_stock(
        self, layer: Layer, op: str, first: Any, reason: str, fell_back: bool
    ) -> None:
        """A call that fell back to stock, or else one that is no problem of ours."""

    def other_call(self, layer: Layer, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)
