"""The first pass, layer by layer: which problems a model poses, and which results to hold.

Every result that can be is held, and carries the calls that it comes from. It is worth holding if
its layout lasts until an operation that likes channels_last, and if no code gets at it behind our
back.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from torchplan.candidates import OPERATIONS
from torchplan.common.trees import tensors_in
from torchplan.native import private
from torchplan.nouns.candidate import STOCK
from torchplan.nouns.choice import Choice
from torchplan.nouns.operation import Operands
from torchplan.nouns.problem import GRADIENTS, Problem
from torchplan.nouns.rules import Rules
from torchplan.nouns.timing import Trial
from torchplan.planning.bench import timed
from torchplan.planning.constraints import Constraints
from torchplan.planning.screening import screen
from torchplan.planning.solver import Solver
from torchplan.runtime import fallback
from torchplan.runtime.channels_last import ORIGINS, ChannelsLast, materialize, origins_of
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import CallContext, Observer, Step
from torchplan.tuning.counting import Counting
from torchplan.tuning.memory_tracker import MemoryTracker

CallSite = tuple[Layer, Problem]


class Usage(msgspec.Struct):
    """How one example uses a site. Sizes are bytes, and known only with a memory tracker."""

    calls: int = 0
    seconds: float = 0.0
    alive: int = 0  # the most activations at one of its calls, with the result
    operands: int = 0  # and the result


Usages = dict[CallSite, Usage]


class FirstPass(Observer):
    """With a memory tracker, every problem goes to a candidate that needs little memory."""

    def __init__(
        self, holding: bool, tracker: MemoryTracker | None = None, until: float = math.inf
    ) -> None:
        self.holding, self._tracker, self._until = holding, tracker, until
        self._counting = Counting()
        self._saw_images = False  # until then, nothing is held and no result is followed
        self._useful: set[CallSite] = set()
        self._exposed: set[CallSite] = set()
        self.usages: Usages = {}  # since the caller last emptied it
        self.ran: dict[CallSite, Trial] = {}
        self.stock_may_run = True  # within the limits on memory and time

    def advice(self, site: CallSite) -> Choice:
        return Choice(hold=self.holding and site in self._useful and site not in self._exposed)

    def choose(
        self, layer: Layer, problem: Problem, context: CallContext, operands: Operands
    ) -> Choice:
        constraints = layer.constraints(problem)
        limits = Constraints(Rules(max_workspace=constraints.rules.max_workspace))
        self.stock_may_run &= screen(limits, problem)[0].status == "ok"
        pairs = zip(constraints.candidates(problem), screen(constraints, problem), strict=True)
        able = [pair for pair in pairs if pair[1].status == "ok"]
        self.holding &= time.perf_counter() < self._until
        hold = self.holding and OPERATIONS[problem.op].likes_channels_last
        advice = Choice(STOCK, hold)
        if self._tracker:
            able.sort(key=lambda it: (it[1].packed, it[1].footprint))
        return advice.with_candidate(able[0][0].name) if able else advice

    def watch(self, layer: Layer, step: Step, operands: Operands) -> Solver:
        site, conditions = (layer, step.problem), step.conditions
        likes_it = OPERATIONS[step.problem.op].likes_channels_last
        self._saw_images |= OPERATIONS[step.problem.op].kind not in ("linear", "attention")
        trial = self.ran[site] = Constraints().screen(step.candidate, step.problem)

        def solver(first: Any, *others: Any) -> Any:
            origins = origins_of([first])
            if likes_it and step.problem.direction not in GRADIENTS:
                self._useful |= origins
            usage = self.usages.setdefault(site, Usage())
            with (
                self._tracker.call(layer.name, trial) if self._tracker else contextlib.nullcontext()
            ):
                seconds, result = timed(step.problem.device, lambda: step.solver(first, *others))
            usage.calls, usage.seconds = usage.calls + 1, usage.seconds + seconds
            if self._tracker:
                self._tracker.add(result, (first, others))
                usage.alive = max(usage.alive, self._tracker.alive)
                usage.operands = sum(each.nbytes for each in tensors_in((first, others, result)))
            if step.problem.direction == "forward" and OPERATIONS[step.problem.op].kind == "conv":
                self._counting.convolved(layer, result)
            if conditions.hold_output and step.problem.direction not in GRADIENTS:
                held = result[0] if isinstance(result, tuple) else result
                held.__dict__[ORIGINS] = {site} if likes_it else origins
            return result

        return solver

    @contextlib.contextmanager
    def lookout(self) -> Iterator[None]:
        """A context in which TorchScript and C++ code are caught using a held tensor, and in which
        the results of convolutions are followed. On other threads, calls fall back."""
        watcher = fallback.tolerating(private.operator_watcher(self._operator_gets))
        with torch.autograd.set_multithreading_enabled(False), watcher:
            yield

    def _operator_gets(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if not self._saw_images:
            return operator(*args, **kwargs)
        for tensor in tensors_in((args, kwargs)):
            if type(tensor) is ChannelsLast:
                self._exposed |= origins_of([tensor])
                materialize(tensor)
        result = operator(*args, **kwargs)
        self._counting.saw(operator, args, result)
        return result
