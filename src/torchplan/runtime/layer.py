"""Layer: one module's part of the plan, and the candidate that it gives each problem."""

import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor, nn
from torch.profiler import record_function

from torchplan.candidates import OPERATIONS, candidates_for, is_registered, stock_for
from torchplan.common import accuracy
from torchplan.common.text import layer_label
from torchplan.errors import FallbackWarning, PlanError, PlanWarning, RuleError
from torchplan.native import private
from torchplan.native.cudnn.gpu import is_capturing
from torchplan.native.denormals import flushing
from torchplan.nouns.candidate import FUSED, STOCK, Candidate, Kernel
from torchplan.nouns.choice import AUTO, Choice, ErrorBound, LayerPlan, Settings
from torchplan.nouns.operation import Bilinear, Operands, Operation
from torchplan.nouns.problem import GRADIENTS, Problem
from torchplan.nouns.timing import Conditions, Trial
from torchplan.planning import race
from torchplan.planning.bench import Bench, aside
from torchplan.planning.constraints import Constraints, name_layer, pin_applies
from torchplan.planning.evidence import Timings
from torchplan.planning.lookup import (
    is_planned,
    nearest_choice,
    nearest_problem,
    preferences,
    room_for,
)
from torchplan.planning.screening import screen_one
from torchplan.planning.solver import Packer, Solver, make_solver, pack_anew, prepare
from torchplan.runtime.observer import CallContext, Observer, Step
from torchplan.runtime.packed import PackedWeights

_IN_PROGRAMS = {"pool": "simd.windows", "attention": "simd.attention"}
OTHER_WEIGHTS = (
    "The weights of {} are not those that max_error was measured on, so its bound no longer holds. "
    "Run torchplan.tune again."
)
_MOST_CHECKS = _MOST_RACES = 256  # remembered in one layer
_ENOUGH_CHECKS = 4  # on sizes within a factor of two, for a model whose every call has a new one


class Race(NamedTuple):
    trials: list[Trial]
    choice: Choice  # what tuning settled on, which later pins and rules may overrule


class Layer:
    """It refers to its module weakly, so that deleting a model frees it at once."""

    def __init__(self, module: nn.Module, name: str, plan: LayerPlan, settings: Settings) -> None:
        self.module = weakref.ref(module)
        self.name, self.plan, self.settings = name, plan, settings
        self.observer: Observer | None = None
        self.packed = PackedWeights()
        self.races: dict[Problem, Race] = {}
        self.fallbacks: Counter[str] = Counter()
        self.warned: set[str] = set()  # shared by the layers of a model
        self.cold_weights = False
        self.metric: Callable[[Any, Any], Any] | None = None  # of max_error; no copy or file has it
        self.rooms: dict[Problem, int] | None = None  # under max_memory, while the tuner says
        self._passed: Counter[tuple[Any, ...]] = Counter()  # checks, by the class of their size
        self._checks: dict[tuple[Any, ...], Trial] = {}

    def constraints(self, problem: Problem) -> Constraints:
        constraints = Constraints.about(self.plan, self.settings, problem.op, problem.direction)
        if self.rooms is not None:
            return constraints._replace(room=self.rooms.get(problem))
        if self.settings.max_memory is None:
            return constraints
        return constraints._replace(
            room=room_for(self.plan, problem, constraints, self.settings.max_memory)
        )

    def pinned_away(self, operation: Operation[Any] | None = None) -> bool:
        """Whether a pin asks for something other than stock PyTorch."""
        if not self.plan.pins:
            return False
        for each in [operation] if operation else OPERATIONS.values():
            for direction in each.directions:
                pins = [pin for pin in self.plan.pins if pin_applies(pin, each.name, direction)]
                if pins and pins[-1].candidate not in (STOCK, AUTO):
                    return True
        return False

    def can_leave_stock(self) -> bool:
        """Whether any call may have to be treated differently from an untouched module's."""
        rules = (self.settings.rules, *self.plan.rules.values())
        return (
            self.observer is not None
            or self.settings.on_miss in ("tune", "error")
            or self.settings.max_memory is not None
            or any(choice != Choice() for choice in self.plan.choices.values())
            or any(each.can_bar_stock() for each in rules)
            or self.pinned_away()
        )

    def warn_once(self, topic: str, message: str, kind: type[Warning] = FallbackWarning) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warnings.warn(message, kind, stacklevel=2)

    def fall_back(self, operation: Operation[Any], first: Any, reason: str) -> None:
        """Notes that stock PyTorch takes a call, whatever the plan says."""
        if self.observer:
            self.observer.left_to_stock(self, operation.name, first, reason, fell_back=True)
            return
        self.fallbacks[reason] += 1
        if self.pinned_away(operation):
            where = name_layer(self.name)
            self.warn_once(reason, f"Pins do not hold under {reason}: stock PyTorch runs {where}.")

    def fall_back_for(self, reason: str) -> None:
        """The same, for all that its module does."""
        self.fallbacks[reason] += 1
        self.warn_once(reason, f"The plan does not hold under {reason}: stock PyTorch runs.")

    def surely_stock(self, problem: Problem) -> bool:
        """Whether it is known without operands that stock PyTorch gets the problem."""
        constraints = self.constraints(problem)
        if (
            self.observer
            or constraints.rules.flush_denormals
            or self._would_tune(problem, constraints)
        ):
            return False
        try:
            return (
                self._pick(problem, constraints, self._planned(problem, constraints), None).name
                == STOCK
            )
        except (PlanError, RuleError):
            if constraints.pin:
                raise
            return False  # that is for the backward pass to raise, if there is one

    def absorbs(self) -> bool:
        """Whether its batch norms may become part of another kernel."""
        constraints = Constraints.about(self.plan, self.settings, "batch_norm", "forward")
        return constraints.pin is None and constraints.allows_fusion()

    def limits_memory(self) -> bool:
        rules = (self.settings.rules, *self.plan.rules.values())
        return any(
            it is not None for it in (self.settings.max_memory, *(r.max_workspace for r in rules))
        )

    def fuses(self) -> bool:
        """Calls on a held result are fused too, by a graph or a compiler."""
        return any(pin.candidate == FUSED for pin in self.plan.pins) or any(
            choice.wants_program() and self.constraints(problem).allows_fusion()
            for problem, choice in self.plan.choices.items()
        )

    def may_fuse(self, problem: Problem) -> bool:
        widens = problem.op == "linear" and problem.itemsize == 2 and not self.limits_memory()
        ours = problem.device == "cpu" and (problem.dtype == "float32" or widens)
        return ours and not problem.changing_weights and self.constraints(problem).allows_fusion()

    def wants_graph(self) -> bool:
        """Whether it has a part in a program, if a module around it is captured."""
        choices = self.plan.choices.items() if self.settings.capture else ()
        return any(pin.candidate == FUSED for pin in self.plan.pins) or any(
            choice.wants_program() and self.may_fuse(problem) for problem, choice in choices
        )

    def may_train_fused(self, problem: Problem) -> bool:
        ours = (problem.device, problem.dtype) == (
            "cpu",
            "float32",
        ) and problem.direction in GRADIENTS
        weighted = isinstance(OPERATIONS[problem.op], Bilinear) and len(problem.input) < 5
        return ours and weighted and self.constraints(problem.towards("forward")).allows_fusion()

    def wants_training_graph(self) -> bool:
        choices = self.plan.choices.items() if self.settings.capture else ()
        return any(it.candidate != STOCK and self.may_train_fused(p) for p, it in choices)

    def holds_for_backward(self) -> bool:
        """Whether it holds results, and was tuned with its gradients."""
        choices = self.plan.choices
        return any(it.hold for it in choices.values()) and any(
            p.direction != "forward" for p in choices
        )

    def conditions(self, problem: Problem, context: CallContext, choice: Choice) -> Conditions:
        """As much of a choice's holding as the call and the constraints allow."""
        operation, constraints = OPERATIONS[problem.op], self.constraints(problem)
        in_graph, holds = context.fuse is not None, context.may_hold
        if problem.direction not in GRADIENTS:  # which lie as the tensors that they belong to
            able = problem.layout == "contiguous" and operation.holdable(problem)
            wanted = (choice.hold and constraints.pin != STOCK) or constraints.pin == FUSED
            wanted |= context.held_input and operation.passes_layout(problem)
            holds = able and (
                (holds or wanted or bool(context.fuse)) if in_graph else holds and wanted
            )
        return Conditions(
            held_input=context.held_input,
            hold_output=holds,
            fuse=context.fuse or (),
            in_graph=in_graph,
            flush_denormals=bool(constraints.rules.flush_denormals) and problem.device == "cpu",
            cold_weights=self.cold_weights and isinstance(operation, Bilinear),
        )

    def step(self, problem: Problem, context: CallContext, operands: Operands) -> Step:
        choice = None
        with aside(), torch.cuda.device_of(operands[0]):
            if not (self.plan.exact or (problem.device == "cuda" and is_capturing())):
                self.plan.exact = OPERATIONS[problem.op].counts(problem, operands)
            constraints = self.constraints(problem)
            if self.observer:
                choice = self.observer.choose(self, problem, context, operands)
            elif self._would_tune(problem, constraints):
                advice = nearest_choice(self.plan, problem, constraints) or Choice()
                choice = self.tune(problem, context, advice, operands, Timings())
                while len(self.races) > _MOST_RACES:
                    del self.races[next(iter(self.races))]
            choice = choice or self._planned(problem, constraints)
            conditions, packer = self.conditions(problem, context, choice), self.packer(problem)
            if conditions.in_graph:
                choice = self._in_program(problem, constraints, choice)
            if choice.narrow and context.infers:
                constraints = constraints._replace(narrow=frozenset([choice.narrow]))
            candidate = self._pick(
                problem,
                constraints,
                choice,
                lambda: Bench(problem, conditions, operands, constraints, packer),
            )
            kernel = prepare(candidate, problem, conditions)
            if candidate.name in constraints.narrow:
                kernel = self._warning_of_other_weights(kernel, problem)
            solver = make_solver(candidate, kernel, problem, conditions, operands, packer)
        if conditions.flush_denormals:
            solver = flushing(solver)
        if private.is_profiling():
            solver = self.labelled(problem, candidate, solver)
        step = Step(problem, conditions, candidate, solver, kernel, choice)
        return (
            step._replace(solver=self.observer.watch(self, step, operands))
            if self.observer
            else step
        )

    def labelled(self, problem: Problem, candidate: Candidate[Any], solver: Solver) -> Solver:
        """For torch's profiler."""
        label = f"torchplan {layer_label(self.name)} {problem.direction}: {candidate.name}"

        def run(*operands: Any) -> Any:
            with record_function(label):
                return solver(*operands)

        return run

    def own_bound(self) -> ErrorBound | None:
        """The max_error on its module's outputs, and not on those of a model around it."""
        bound, module = self.settings.bound, self.module()
        return (
            bound
            if bound and module is not None and bound.modules <= len([*module.modules()])
            else None
        )

    def warn_of_other_weights(self) -> None:
        """Warns if its weights are not those that max_error was measured on."""
        bound, module = self.own_bound(), self.module()
        measured = (bound and bound.weights) or self.plan.weights
        if measured and module is not None and OTHER_WEIGHTS not in self.warned:
            with private.unobserved():
                same = accuracy.digest_of(module) == measured
            if not same:
                self.warn_once(
                    OTHER_WEIGHTS, OTHER_WEIGHTS.format(name_layer(self.name)), PlanWarning
                )

    def _warning_of_other_weights(self, kernel: Kernel, problem: Problem) -> Kernel:
        """Does so now, and whenever the kernel packs."""
        own, pack = weakref.proxy(self), kernel.pack

        def look_and_pack(weight: Tensor) -> Tensor:
            assert pack
            own.warn_of_other_weights()
            return pack(weight)

        if not (problem.device == "cuda" and is_capturing()):
            self.warn_of_other_weights()
        return (
            kernel._replace(pack=look_and_pack)
            if pack and not problem.packs_in_each_call
            else kernel
        )

    def _in_program(self, problem: Problem, constraints: Constraints, choice: Choice) -> Choice:
        """Stock's pooling and attention never gain what it costs to leave a program for them."""
        ours = _IN_PROGRAMS.get(OPERATIONS[problem.op].kind)
        free = choice.candidate == STOCK and not constraints.pin
        planned = problem in self.plan.choices or self.settings.on_miss != "stock"
        return choice.with_candidate(ours) if ours and free and planned else choice

    def keeps(self, step: Step, problem: Problem) -> bool:
        """Whether a graph's call at other sizes goes to the same candidate, with no race first."""
        constraints = self.constraints(problem)
        if self.observer or self._would_tune(problem, constraints):
            return False
        choice = self._in_program(problem, constraints, self._planned(problem, constraints))
        if step.candidate.name == choice.narrow:
            constraints = constraints._replace(narrow=frozenset([choice.narrow]))
        return self._pick(problem, constraints, choice, None).name == step.candidate.name

    def is_right(self, step: Step, problem: Problem, operands: Operands) -> bool:
        """Whether a step's candidate is so on another problem too, if it takes that."""
        constraints = self.constraints(problem)._replace(narrow=frozenset([step.candidate.name]))
        conditions = Conditions(in_graph=True)
        trial = constraints.screen(step.candidate, problem)
        if trial.status != "ok":
            return True
        with aside():
            Bench(problem, conditions, operands, constraints, self.packer(problem)).check(
                step.candidate, trial
            )
        return trial.status == "ok"

    def plans(self, op: str) -> bool:
        """For calls that are not spelt as the operation: a strict plan may not know of them."""
        known = self.observer or any(problem.op == op for problem in self.plan.choices)
        return bool(known) or self.settings.on_miss != "error"

    def tune(
        self,
        problem: Problem,
        context: CallContext,
        advice: Choice,
        operands: Operands,
        timings: Timings,
        **limits: float,
    ) -> Choice:
        """`advice` says whether to hold the result."""
        constraints, conditions = (
            self.constraints(problem),
            self.conditions(problem, context, advice),
        )
        trials = race.race(Bench(problem, conditions, operands, constraints), timings, **limits)
        best = race.winner(trials)
        passes = conditions.held_input and OPERATIONS[problem.op].passes_layout(problem)
        hold = conditions.hold_output and not passes and problem.direction not in GRADIENTS
        hold = hold and (advice.hold or not conditions.in_graph)
        choice = Choice(best.name if best else STOCK, hold, conditions.fuse)
        if choice.candidate == STOCK and not hold:
            choice = Choice()
        choice = choice.narrowed(advice.narrow)
        for trial in trials:
            if trial.error is not None:
                self._remember(problem, conditions, constraints, trial)
        self.races[problem] = Race(trials, choice)
        self.plan.choices[problem] = choice
        return choice

    def checked(self, problem: Problem) -> list[Trial]:
        """How candidates did when they were first used on the problem."""
        return [trial for key, trial in self._checks.items() if key[0] == problem]

    def _would_tune(self, problem: Problem, constraints: Constraints) -> bool:
        return self.settings.on_miss == "tune" and not is_planned(self.plan, problem)

    def _planned(self, problem: Problem, constraints: Constraints) -> Choice:
        if choice := self.plan.choices.get(problem):
            return choice
        on_miss = "nearest" if is_planned(self.plan, problem) else self.settings.on_miss
        if on_miss == "error" and not constraints.pin and not self.observer:
            hint = " For inference, turn gradients off." * (problem.direction != "forward")
            raise PlanError(
                f"The plan has no choice for {problem} in {name_layer(self.name)}, and on_miss is "
                f"'error'. Tune with an example like this call, or use on_miss='nearest'.{hint}"
            )
        nearest = None if on_miss == "stock" else nearest_choice(self.plan, problem, constraints)
        return nearest or Choice()

    def _pick(
        self,
        problem: Problem,
        constraints: Constraints,
        choice: Choice,
        bench: Callable[[], Bench] | None,
    ) -> Candidate[Any]:
        """The most preferred candidate that the constraints let in and that is right."""
        if constraints.narrow and (
            narrow := self._narrow(problem, constraints, choice.narrow, bench)
        ):
            return narrow
        stock, constraints = stock_for(problem), constraints._replace(narrow=frozenset())
        unbound = (
            not (constraints.pin or constraints.rules.can_bar_stock()) and constraints.room is None
        )
        guessed = self.settings.on_miss == "nearest" and nearest_problem(
            self.plan, problem
        ) not in (None, problem)
        if choice.candidate == STOCK and unbound and not guessed:
            return stock
        trials: dict[str, Trial] = {}
        screen = Constraints.screen if problem in self.plan.choices else screen_one
        for candidate in preferences(problem, constraints, choice.candidate):
            trial = trials[candidate.name] = screen(constraints, candidate, problem)
            if trial.status == "ok" and candidate is not stock and bench:
                trial = trials[candidate.name] = self._check(candidate, trial, bench())
            if trial.status == "ok":
                return candidate
            if trial.status in ("failed", "wrong") and not (constraints.pin or self.observer):
                self.warn_once(
                    f"{self.name} {trial.name}",
                    f"{trial.name} {trial.reasons[0]} on {problem} in {name_layer(self.name)}, "
                    "so another candidate runs. Tune again to settle it.",
                )
        raise constraints.impasse(
            f"{problem} in {name_layer(self.name)}", problem, [*trials.values()]
        )

    def _narrow(
        self,
        problem: Problem,
        constraints: Constraints,
        name: str,
        bench: Callable[[], Bench] | None,
    ) -> Candidate[Any] | None:
        """Pins and rules overrule it in silence."""
        for candidate in candidates_for(problem, name)[:1]:
            trial = screen_one(constraints, candidate, problem)
            if trial.status == "ok" and bench:
                trial = self._check(candidate, trial, bench())
            if trial.status == "ok":
                return candidate
            if trial.status != "barred" and not self.observer:
                self.warn_once(
                    f"{name} {trial.status}",
                    f"{name} {trial.reasons[0]} in {name_layer(self.name)}, so full precision "
                    "runs. Tune again to settle it.",
                )
        return None

    def _check(self, candidate: Candidate[Any], trial: Trial, bench: Bench) -> Trial:
        key = _check_key(bench.problem, bench.conditions, bench.constraints, trial.name)
        if key in self._checks:
            return self._checks[key]
        alike = (_size_class(bench.problem), *key[1:])
        if self._passed[alike] >= _ENOUGH_CHECKS and not is_registered(candidate):
            return trial
        bench.check(candidate, checked := msgspec.structs.replace(trial))
        if checked.status == "ok":
            trial = checked
        else:  # another thread may have been writing to the weights
            bench.on_copies().check(candidate, trial)
        self._remember(bench.problem, bench.conditions, bench.constraints, trial)
        self._passed[alike] += 1 if trial.status == "ok" else -sys.maxsize
        return trial

    def _remember(
        self, problem: Problem, conditions: Conditions, constraints: Constraints, trial: Trial
    ) -> None:
        if len(self._checks) >= _MOST_CHECKS:
            self._checks.clear()
        if trial.status in ("ok", "wrong"):  # others depend on free memory, or on the call
            self._checks[_check_key(problem, conditions, constraints, trial.name)] = trial

    def forget_checks(self) -> None:
        self._checks.clear()

    def packer(self, problem: Problem) -> Packer:
        if problem.packs_in_each_call:
            return pack_anew
        operation = OPERATIONS[problem.op]
        groups = operation.groups(problem) if isinstance(operation, Bilinear) else 1
        return self.packed.packer(groups, self.settings.weight_check)


def _size_class(problem: Problem) -> tuple[Any, ...]:
    return problem.sizeless(), problem.layout, *(size.bit_length() for size in problem.input)


def _check_key(
    problem: Problem, conditions: Conditions, constraints: Constraints, name: str
) -> tuple[Any, ...]:
    layouts = msgspec.structs.replace(conditions, cold_weights=False)
    return problem, layouts, name, constraints.rules.tolerance
