"""The passes before any race: what the model calls, what that costs, and the right answers."""

import contextlib
import math
import sys
import time
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from torchplan.attaching.attach import suspended
from torchplan.candidates import stock_for
from torchplan.errors import ExampleError
from torchplan.nouns.choice import Choice
from torchplan.nouns.timing import Trial
from torchplan.planning.constraints import FUSING, Constraints
from torchplan.runtime.layer import Layer
from torchplan.tuning.allocation import Allocation
from torchplan.tuning.answers import Answers, drop_what_varies, gap_between
from torchplan.tuning.first_pass import CallSite, FirstPass, Usage, Usages
from torchplan.tuning.memory_tracker import MemoryTracker, bytes_held
from torchplan.tuning.trial_runs import TrialRuns

Outputs = list[Answers]  # for each example

_HEADROOM = 0.5  # of the tolerance: other inputs will err a little differently
# What finding out about layouts and fusion costs, beyond a plain pass.
_HOLDING_PASSES, _HOLDING_SECONDS = 4, 0.012  # and for each site
_HOLDING_SHARE = 0.35  # of the budget
_HOLDING_ACTIVATIONS = 3
# And what capturing costs: for each module, for importing Dynamo, and in Python objects.
_CAPTURE_SECONDS, _IMPORT_SECONDS, _CAPTURE_BYTES = 0.02, 2.0, 256 << 20


def _hides_products(layer: Layer) -> bool:
    """Layer by layer, they are in a fast path or have weights that are computed in each call."""
    module = layer.module()
    computed = isinstance(module, nn.Linear) and parametrize.is_parametrized(module)
    if not (module and (computed or isinstance(module, nn.MultiheadAttention))):
        return False
    usual = all(it.is_cpu and it.dtype is torch.float32 for it in module.parameters())
    return (
        usual and Constraints.about(layer.plan, layer.settings, "linear", "forward").allows_fusion()
    )


class Discovery:
    """With a limit on memory or time, a plain pass comes first to see what can be afforded."""

    def __init__(self, runs: TrialRuns, max_memory: int | None, deadline: float) -> None:
        self._runs = runs
        self.by_example: list[Usages] = []
        self.seconds: list[float] = []  # for each example, in the first pass
        self.pass_seconds = 0.0  # all of that pass, with our own work
        self.allocation: Allocation | None = None
        self.expected: Outputs | None = None  # stock's outputs, unless it breaks a limit
        self._first_pass: FirstPass | None = None
        self._first_ran: dict[CallSite, Trial] = {}
        self.may_capture = max_memory is None and deadline == math.inf

        if self.may_capture:
            outputs = self._holding_pass(deadline)
            self._ask_stock(outputs)
            return
        outputs = self._plain_pass(max_memory)
        self._ask_stock(outputs)
        del outputs
        if self._affords_holding(deadline):
            self._distrust_if_wrong(self._holding_pass(deadline))
            self.may_capture = self._affords_capture(deadline)
            if self.allocation and self.capturing():  # whose arena stays
                self.allocation.resident += self.allocation.activations

    @property
    def usages(self) -> Usages:
        """Over all examples."""
        total: Usages = {}
        for usages in self.by_example:
            for site, one in usages.items():
                so_far = total.get(site, Usage())
                sums = (so_far.calls + one.calls, so_far.seconds + one.seconds)
                total[site] = Usage(*sums, max(so_far.alive, one.alive), one.operands)
        return total

    def advice(self, site: CallSite) -> Choice:
        return self._first_pass.advice(site) if self._first_pass else Choice()

    def capturing(self) -> list[str]:
        """The layers that could run in a program."""
        if not self.may_capture:
            return []
        layers, inference = self._runs.layers.items(), not self._runs.backward
        hidden = [name for name, it in layers if inference and _hides_products(it)]
        return hidden + [
            layer.name
            for layer, problem in self.usages
            if (problem.op in FUSING and problem.direction == "forward" and layer.may_fuse(problem))
            or layer.may_train_fused(problem)
        ]

    def add(self, site: CallSite) -> Usage:
        """A call that only a graph makes."""
        usage = Usage(calls=1)
        for usages in self.by_example:
            usages[site] = usage
        return usage

    def unraced(self, site: CallSite) -> Choice:
        """Stock, unless a limit kept the plain pass from it."""
        return Choice(self._first_ran[site].name) if site in self._first_ran else Choice()

    def stock_trials(self) -> dict[CallSite, Trial]:
        return {site: Constraints().screen(stock_for(site[1]), site[1]) for site in self.usages}

    def allowance(self) -> float:
        """How far the model's outputs may be from stock's."""
        tolerances = (
            layer.constraints(problem).tolerance(problem) for layer, problem in self.usages
        )
        return _HEADROOM * max(tolerances, default=0.0)

    def _pass(self, first_pass: FirstPass, holding: bool, watch: Any) -> Outputs:
        started, first = time.perf_counter(), not self.by_example
        self._runs.install(first_pass, holding, capturing=())
        results, by_example = [], []
        for example in self._runs.examples:
            first_pass.usages = {}
            with watch():
                results.append(self._runs.run(example))
            by_example.append(first_pass.usages)
        self._first_pass = first_pass
        if first:
            self.by_example, self.seconds = by_example, [seconds for seconds, _ in results]
            self._first_ran = {} if holding else first_pass.ran
            self.pass_seconds = time.perf_counter() - started
        return [outputs for _, outputs in results]

    def _holding_pass(self, deadline: float) -> Outputs:
        now = time.perf_counter()
        first_pass = FirstPass(holding=True, until=now + 2 * _HOLDING_SHARE * (deadline - now))
        try:
            return self._pass(first_pass, True, first_pass.lookout)
        except ExampleError:  # the example's fault, or code that cannot take a held tensor
            return self._pass(FirstPass(holding=False), False, contextlib.nullcontext)

    def _plain_pass(self, max_memory: int | None) -> Outputs:
        if max_memory is None:
            return self._pass(FirstPass(holding=False), False, contextlib.nullcontext)
        resident = self._runs.resident_bytes()
        tracker = MemoryTracker(max_memory, resident)
        first_pass = FirstPass(holding=False, tracker=tracker)
        outputs = self._pass(first_pass, False, tracker.keeping)
        # Stock's outputs are kept, and ours.
        kept = 2 * bytes_held(tensor for each in outputs for tensor in each.tensors())
        self.allocation = Allocation(
            max_memory, resident, kept, tracker, self.usages, first_pass.ran
        )
        return outputs

    def _ask_stock(self, outputs: Outputs) -> None:
        first_pass, allocation = self._first_pass, self.allocation
        assert first_pass
        if not first_pass.stock_may_run:
            return
        if allocation and not allocation.fits_beside(allocation.leanest, self.stock_trials()):
            return
        if not first_pass.holding and all(trial.is_stock for trial in first_pass.ran.values()):
            self.expected = outputs
            with suspended(self._runs.model):
                drop_what_varies(outputs, self._runs.run_all)
            return
        with suspended(self._runs.model):
            self.expected = self._runs.run_all()
            drop_what_varies(self.expected, self._runs.run_all)
        self._distrust_if_wrong(outputs)

    def _distrust_if_wrong(self, outputs: Outputs) -> None:
        if self.expected is None:
            return
        if (gap_between(outputs, self.expected).outputs or 0.0) > self.allowance():
            self._first_pass = None

    def _affords_holding(self, deadline: float) -> bool:
        """ChannelsLast results may be there in both layouts."""
        cost = _HOLDING_PASSES * self.pass_seconds + _HOLDING_SECONDS * len(self.usages)
        if cost > _HOLDING_SHARE * (deadline - time.perf_counter()):
            return False
        if (allocation := self.allocation) is None:
            return True
        needed = allocation.resident + _HOLDING_ACTIVATIONS * allocation.activations
        return needed + allocation.peak(self.stock_trials()) <= allocation.spendable

    def _affords_capture(self, deadline: float) -> bool:
        seconds = _CAPTURE_SECONDS * len(self._runs.layers)
        seconds += _IMPORT_SECONDS * ("torch._dynamo" not in sys.modules)
        if seconds > _HOLDING_SHARE * (deadline - time.perf_counter()):
            return False
        if (allocation := self.allocation) is None:
            return True
        needed = _CAPTURE_BYTES + _HOLDING_ACTIVATIONS * allocation.activations
        return needed + allocation.peak(self.stock_trials()) <= allocation.spendable
