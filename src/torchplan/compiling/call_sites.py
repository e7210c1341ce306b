"""CallSite: where an operator's call gets its candidate and keeps its packed weights."""

import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torchplan.candidates import OPERATIONS, candidates_for, is_registered, stock_for
from torchplan.compiling.call import Call, parse
from torchplan.errors import RuleError, UsageError
from torchplan.native import private
from torchplan.native.denormals import flushing
from torchplan.native.layout import is_dense, layouts_differ
from torchplan.nouns.candidate import STOCK, Candidate, Kernel
from torchplan.nouns.operation import Bilinear, Operands
from torchplan.nouns.problem import Problem
from torchplan.nouns.timing import Conditions, Trial
from torchplan.planning.bench import Bench, aside
from torchplan.planning.constraints import Constraints, name_layer
from torchplan.planning.solver import Packer, Solver, make_solver, pack_anew, prepare
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import CallContext
from torchplan.runtime.packed import PackedWeights

_MOST_RUNNERS = 1024  # in one site
_traits = operator.attrgetter("shape", "dtype", "device")


class Solution(NamedTuple):
    candidate: Candidate[Any]
    kernel: Kernel
    packer: Packer
    solver: Solver


class CallSite:
    """The base serves calls that name their candidate."""

    def __init__(self) -> None:
        self.runners: dict[Any, tuple[Callable[..., Any], Candidate[Any] | None]] = {}
        self._checked: set[Any] = set()

    def runner(self, text: str, tensors: Any, build: Any, *arguments: Any) -> Callable[..., Any]:
        """What `build(site, call, *arguments)` made of the first call with this signature."""
        signature = [t if t is None else (t.stride(), _traits(t)) for t in tensors]
        key = (text, build, private.switches(), *signature)
        found = self.runners.get(key)
        if found is None or (found[1] and not _is_current(found[1])):
            if len(self.runners) >= _MOST_RUNNERS:
                self.runners.clear()
            call = parse(text)
            run, candidate = build(self, call, *arguments)
            run = flushing(run) if self.flushes(call) else run
            replaceable = candidate if candidate and is_registered(candidate) else None
            found = self.runners[key] = (run, replaceable)
        return found[0]

    def problem(self, call: Call, operands: Operands) -> Problem | None:
        """The forward one, or None if only stock PyTorch takes the call."""
        operation = call.operation
        problem = operation.problem(operands, call.decoded_options())
        if problem is None and operands[0].numel() and (pin := self.pin_on(call)):
            operation.stock(operands, call.decoded_options())  # which may have more to say
            raise RuleError(
                f"{pin} cannot run: only stock PyTorch takes this {call.op} call on "
                f"{operands[0].dtype} input. Pin 'auto' to unpin."
            )
        if problem is None or 0 in problem.input:
            return None
        changing = isinstance(operation, Bilinear) and (
            call.changing or not self.keeps(operands[1])
        )
        return msgspec.structs.replace(problem, layout=call.layout, changing_weights=changing)

    def solve(
        self, call: Call, problem: Problem, operands: Operands, infers: bool = False
    ) -> Solution:
        first = operands[0]
        held_input = (
            problem.direction == "forward"
            and problem.layout == "contiguous"
            and call.op != "linear"
            and layouts_differ(first.shape)
            and is_dense(first, "channels_last")
        )
        context = CallContext(held_input, call.held, infers=infers)
        candidate = self.candidate(call, problem, context, operands)
        conditions = Conditions(held_input=held_input, hold_output=call.held)
        kernel = prepare(candidate, problem, conditions)
        packer: Packer = pack_anew
        if isinstance(call.operation, Bilinear) and not problem.changing_weights:
            packer = self.packer(call.operation.groups(problem))
        solver = make_solver(candidate, kernel, problem, conditions, operands, packer)
        return Solution(candidate, kernel, packer, solver)

    def pin_on(self, call: Call) -> str:
        return "" if call.candidate == STOCK else f"The candidate {call.candidate!r}"

    def flushes(self, call: Call) -> bool:
        """Whether denormal numbers count as zero."""
        return False

    def keeps(self, weight: Tensor) -> bool:
        """Whether the weight outlives the call."""
        return True

    def candidate(
        self, call: Call, problem: Problem, context: CallContext, operands: Operands
    ) -> Candidate[Any]:
        reasons: list[str] = []
        for candidate in candidates_for(problem, call.candidate):
            constraints = Constraints(narrow=frozenset([candidate.name]))
            trial = constraints.screen(candidate, problem)
            if trial.status == "ok" and candidate.native:
                self._check(candidate, trial, Bench(problem, Conditions(), operands, constraints))
            if trial.status == "ok":
                return candidate
            reasons += trial.reasons
        if call.or_stock:
            return stock_for(problem)
        cause = "; ".join(dict.fromkeys(reasons)) or "there is no such candidate"
        raise RuleError(
            f"{call.candidate!r} cannot run {problem}: {cause}. If a package names it, tune and "
            "export again on a machine like this one."
        )

    def _check(self, candidate: Candidate[Any], trial: Trial, bench: Bench) -> None:
        """Once for each kind of layer: this may be another processor than the one that tuned."""
        if (kind := (candidate, bench.problem.sizeless())) not in self._checked:
            with aside():
                bench.check(candidate, trial)
            self._checked.update([kind] * (trial.status == "ok"))

    def packer(self, groups: int) -> Packer:
        def packed(kernel: Kernel, weight: Tensor) -> Tensor:
            # A cache keeps its weight alive, so it gets an alias, and goes when the weight does.
            kept = _packed.get(weight)
            if kept is None or not kept[0].is_set_to(weight) or kept[1] != groups:
                kept = (weight.detach(), groups, PackedWeights().packer(groups, "sample"))
                _packed[weight] = kept
            return kept[2](kernel, kept[0])

        return packed


class LayerCallSite(CallSite):
    """Serves one layer of a live model, as its eager calls are served."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        self.fits: Any = None  # its stamp's

    def pin_on(self, call: Call) -> str:
        pinned = self.layer.pinned_away(call.operation)
        return f"The pin on {name_layer(self.layer.name)}" if pinned else ""

    def flushes(self, call: Call) -> bool:
        constraints = Constraints.about(
            self.layer.plan, self.layer.settings, call.op, call.direction
        )
        return bool(constraints.rules.flush_denormals)

    def keeps(self, weight: Tensor) -> bool:
        module = self.layer.module()
        if module is None or type(weight) is nn.Parameter:
            return module is not None
        own = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
        return any(type(it) in (Tensor, nn.Parameter) and _same_memory(it, weight) for it in own)

    def candidate(
        self, call: Call, problem: Problem, context: CallContext, operands: Operands
    ) -> Candidate[Any]:
        return self.layer.step(problem, context, operands).candidate

    def packer(self, groups: int) -> Packer:
        return self.layer.packed.packer(groups, self.layer.settings.weight_check)


def _same_memory(one: Any, other: Tensor) -> bool:
    comparable = one.layout is torch.strided and one.device == other.device
    return comparable and one.is_set_to(other)


def _is_current(candidate: Candidate[Any]) -> bool:
    return candidate in OPERATIONS[candidate.ops[0]].candidates


_BY_NAME = CallSite()
_packed = WeakIdKeyDictionary()
_sites: weakref.WeakValueDictionary[int, CallSite] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


def handle_of(site: CallSite) -> Tensor:
    """A tensor that names a site and keeps it alive.

    To a graph it is an input like any other, so layers with like plans share compiled code.
    """
    number = next(_numbers)
    _sites[number] = site
    with private.unobserved(), torch.inference_mode(False):
        handle = torch.tensor(number, device="cpu")
    vars(handle)["site"] = site
    return handle


def site_of(handle: Tensor | None) -> Any:
    if handle is None:
        return _BY_NAME
    site = handle.__dict__.get("site") or _sites.get(int(handle))  # a graph may have made a copy
    if site is None:
        raise UsageError(
            "This graph was compiled for a model that no longer exists. To take a model to another "
            "process, use torchplan.export."
        )
    return site
