"""Recorder: notes and times every call as it happens."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch import Tensor

from torchplan.candidates import NARROW, OPERATIONS, candidates_for, is_registered
from torchplan.common import accuracy
from torchplan.common.units import format_shape
from torchplan.explaining import nondeterminism
from torchplan.explaining.estimates import Estimates
from torchplan.explaining.kernels import kernels_under
from torchplan.explaining.remarks import remarks
from torchplan.native import extension, private
from torchplan.nouns.candidate import FUSED, STOCK, Candidate
from torchplan.nouns.operation import Operands
from torchplan.nouns.problem import Problem
from torchplan.nouns.timing import Trial
from torchplan.planning.bench import Bench, aside, timed
from torchplan.planning.constraints import Constraints
from torchplan.planning.evidence import Timings, key_of, stored_name
from torchplan.planning.lookup import is_planned
from torchplan.planning.solver import Solver
from torchplan.report.rows import Row, Uncovered
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import Observer, Step
from torchplan.tuning.memory_tracker import MemoryTracker

_REPEATS = 3

MISS = "not in the plan"  # in a row's note


class Recorder(Observer):
    sees_everything = True
    tuned = False  # the model's plan has choices, so that a problem without one is a miss

    def __init__(self, kernels: bool) -> None:
        self.tracker: MemoryTracker | None = None  # in the pass that counts memory
        self.estimates: Estimates | None = None
        self._timings = Timings()
        self.rows: dict[tuple[Any, ...], Row] = {}
        self.fallbacks: Counter[tuple[str, str]] = Counter()  # in the current pass
        self.uncovered: set[Uncovered] = set()
        self._kernels: dict[Any, tuple[list[str], list[str]]] | None = {} if kernels else None
        self._samples: defaultdict[tuple[Any, ...], list[float]] = defaultdict(list)
        self._calls: Counter[tuple[Any, ...]] = Counter()
        self._both_passes: dict[tuple[Any, ...], float] = {}

    def start_pass(self, discard_times: bool) -> None:
        self._calls.clear()
        self.fallbacks.clear()
        if discard_times:
            self._samples.clear()

    def finish(self, seconds: float) -> list[Row]:
        for key, row in self.rows.items():
            row.calls = self._calls[key]
            if self._samples[key]:
                row.seconds = statistics.median(self._samples[key])
        for key, both in self._both_passes.items():
            row, forward = self.rows[key], self.rows[(*key, "forward")]
            row.calls, row.seconds = forward.calls, max(both - (forward.seconds or 0), 0.0)
        for row in self.rows.values():
            row.share = None if row.seconds is None else row.total / seconds
            for trial in row.candidates:
                if trial.name == row.ran and trial.seconds is None:
                    trial.seconds = row.seconds
        return list(self.rows.values())

    def _timing(self, key: tuple[Any, ...], device: str, function: Callable[..., Any]) -> Solver:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._calls[key] += 1
            seconds, result = timed(device, lambda: function(*args, **kwargs))
            self._samples[key].append(seconds)
            return result

        return call

    def watch(self, layer: Layer, step: Step, operands: Operands) -> Solver:
        problem, key = step.problem, (layer.name, step.problem, step.candidate.name)
        if key not in self.rows:
            with aside():
                self._add_rows(key, layer, step, operands)
        timed_key = (*key, "forward") if problem.direction == "backward" else key
        timing = self._timing(timed_key, problem.device, step.solver)
        row, trial = self.rows[timed_key], Constraints().screen(step.candidate, problem)

        def solver(*operands: Any) -> Any:
            if self.tracker is None:
                return timing(*operands)
            with self.tracker.call(layer.name, trial):
                result = timing(*operands)
            self.tracker.add(result, operands)
            row.memory = max(row.memory or 0, self.tracker.alive + (trial.workspace or 0))
            return result

        return solver

    def _add_rows(self, key: tuple[Any, ...], layer: Layer, step: Step, operands: Operands) -> None:
        problem, candidate, constraints = (
            step.problem,
            step.candidate,
            layer.constraints(step.problem),
        )
        benches: list[Bench] = []

        def bench() -> Bench:
            if not benches:
                benches.append(Bench(problem, step.conditions, operands, constraints))
            return benches[0]

        row = _row(
            layer,
            problem,
            candidate.name,
            candidate.backend(problem),
            pin=constraints.pin,
            held=step.conditions.hold_output,
            fused=step.conditions.fuse,
            deterministic=candidate.is_deterministic(problem),
            device=str(operands[0].device),
            note=_note(layer, step, operands, problem.direction == "backward", self.tuned),
            candidates=_trials(layer, step, bench, self._timings),
        )
        if step.conditions.held_input and OPERATIONS[problem.op].follows_layout(problem):
            row.backend = candidate.backend(
                msgspec.structs.replace(problem, layout="channels_last")
            )
        if candidate.lowers_to:
            row.precision = candidate.lowers_to
            row.error_share = (
                layer.plan.error_share if candidate.name == step.choice.narrow else None
            )
        elif problem.dtype == "float32" and not candidate.native:
            row.precision = accuracy.float32_precision(OPERATIONS[problem.op].kind, problem.device)
        if self.estimates and not constraints.pin:
            self.estimates.look_at(row, layer, step, operands, bench)
        if not row.deterministic:
            call = f"{problem.op} {problem.direction} on {row.backend}"
            self.uncovered.add(Uncovered(layer.name, call, problem.device))
        if constraints.rules.deterministic:
            row.determinism_cost = _determinism_cost(row, step, bench)
        backward_kernels = None
        if self._kernels is not None:
            row.kernels, backward_kernels = self._kernels_of(step, bench)
        if problem.direction == "backward":  # one choice, and a row for each pass
            trials = [msgspec.structs.replace(trial, seconds=None) for trial in row.candidates]
            self.rows[(*key, "forward")] = msgspec.structs.replace(
                row,
                direction="forward",
                candidates=trials,
                determinism_cost=None,
                note=_note(layer, step, operands, False, self.tuned),
            )
            self._both_passes[key] = _warm_time(bench(), candidate)
            row.kernels = backward_kernels
        self.rows[key] = row

    def _kernels_of(self, step: Step, bench: Callable[[], Bench]) -> tuple[list[str], list[str]]:
        assert self._kernels is not None
        candidate, key = step.candidate, (step.problem, step.conditions, step.candidate.name)
        if key not in self._kernels:
            forward, backward = kernels_under(bench(), candidate)
            if candidate.native:  # which no profiler sees
                isa = "avx2" if candidate.family == "avx2" else extension.kernels.isa
                forward.insert(0, f"torchplan {candidate.name} ({isa})")
            self._kernels[key] = forward, backward
        return self._kernels[key]

    def _stock_row(self, layer: Layer, op: str, first: Any, note: str) -> tuple[Any, ...]:
        """For a call that is no problem of ours, so that no other candidate is considered."""
        with private.without_overrides():
            sized = isinstance(first, Tensor) and not first.is_nested
            shape = tuple(map(int, first.shape)) if sized else None
        key = (layer.name, op, shape, note)
        if key not in self.rows:
            others = OPERATIONS[op].candidates[1:] if op in OPERATIONS else []
            self.rows[key] = Row(
                layer=layer.name,
                type=type(layer.module()).__name__,
                op=op,
                direction="forward",
                shape=shape,
                problem="" if shape is None else format_shape(shape),
                ran=STOCK,
                backend=STOCK if op in OPERATIONS else "fused fast path",
                note=note,
                candidates=[Trial(STOCK), *(Trial(c.name, "unsupported", [note]) for c in others)],
            )
        return key

    def absorbed(self, layer: Layer, problem: Problem, calls: int = 0) -> None:
        key = (layer.name, problem, FUSED)
        self._calls[key] += calls
        if key not in self.rows:
            trials = [Trial(FUSED), *layer.constraints(problem).screen_all(problem)]
            self.rows[key] = _row(
                layer, problem, FUSED, FUSED, candidates=trials, deterministic=True
            )

    def left_to_stock(
        self, layer: Layer, op: str, first: Any, reason: str, fell_back: bool
    ) -> None:
        self._calls[self._stock_row(layer, op, first, f"left to stock for {reason}")] += 1
        if fell_back:
            self.fallbacks[layer.name, reason] += 1

    def other_call(self, layer: Layer, func: Any, args: Any, kwargs: Any) -> Any:
        if func in private.fast_paths:
            key = self._stock_row(layer, private.fast_paths[func], args[0], "")
            return self._timing(key, args[0].device.type, func)(*args, **kwargs)
        if not torch.are_deterministic_algorithms_enabled():
            with private.without_overrides():
                doubts = nondeterminism.doubts(func, args, kwargs)
            self.uncovered.update(Uncovered(layer.name, *doubt) for doubt in doubts)
        return func(*args, **kwargs)


def _row(layer: Layer, problem: Problem, ran: str, backend: str, **more: Any) -> Row:
    return Row(
        layer=layer.name,
        type=type(layer.module()).__name__,
        op=problem.op,
        direction=problem.direction,
        shape=problem.input,
        problem=problem.describe(),
        sizeless=problem.sizeless(),
        precision=problem.dtype,
        ran=ran,
        backend=backend,
        **more,
    )


def _note(layer: Layer, step: Step, operands: Operands, backward: bool, tuned: bool) -> str:
    said = [*remarks(layer.module(), step.problem, step.candidate, backward)]
    if (
        layer.plan.exact
        and step.problem.direction == "forward"
        and not layer.constraints(step.problem).pin
    ):
        how = "on plain sums of products" if OPERATIONS[step.problem.op].kind == "conv" else ""
        said.append(f"{how or 'not as stock runs it'}, because {layer.plan.exact}")
    for operand in operands:
        if isinstance(operand, Tensor) and accuracy.has_denormals(operand):
            what = "weights" if isinstance(operand, torch.nn.Parameter) else "activations"
            flushed = step.conditions.flush_denormals
            said.append(
                f"denormal {what}" + (" (flushed)" if flushed else " (see flush_denormals)")
            )
    race = layer.races.get(step.problem)
    if race and race.trials[0].status == "wrong":
        said.append(f"stock PyTorch {race.trials[0].reasons[0]}")
    return ", ".join(dict.fromkeys(filter(None, [*said, _miss_note(layer, step) * tuned])))


def _miss_note(layer: Layer, step: Step) -> str:
    if is_planned(layer.plan, step.problem) or layer.constraints(step.problem).pin:
        return ""
    return MISS + ": the nearest choice" * (step.candidate.name != STOCK)


def _rivals(step: Step) -> list[Candidate[Any]]:
    """The one that ran may be in no list: a cuDNN engine can be named with any knobs."""
    listed = candidates_for(step.problem)
    return listed + [step.candidate] * all(each.name != step.candidate.name for each in listed)


def _trials(layer: Layer, step: Step, bench: Callable[[], Bench], timings: Timings) -> list[Trial]:
    """What the constraints say of each candidate now, with what is known from running it."""
    problem, rivals = step.problem, _rivals(step)
    raced = layer.races[problem].trials if problem in layer.races else []
    checked = {trial.name: trial for trial in [*layer.checked(problem), *raced]}
    constraints = layer.constraints(problem)
    if step.choice.narrow or layer.settings.bound:
        constraints = constraints._replace(narrow=frozenset(NARROW))
    trials = [constraints.screen(candidate, problem) for candidate in rivals]
    for candidate, trial in zip(rivals, trials, strict=True):
        if known := checked.get(trial.name):
            trial.seconds, trial.error = known.seconds, known.error
            if trial.status == "ok" and known.status in ("failed", "wrong"):
                trial.reject(known.status, *known.reasons)
        elif trial.status == "ok" and is_registered(candidate):
            bench().check(candidate, trial)
    if layer.plan.choices and not raced:  # a plan from a file
        narrow = problem.op == "linear" and bench().has_narrow_weights
        stored = timings.get(key_of(problem, step.conditions, narrow))
        for candidate, trial in zip(rivals, trials, strict=True):
            trial.seconds = stored.get(stored_name(candidate))
    return trials


def _warm_time(bench: Bench, candidate: Any) -> float:
    bench.run(candidate)
    return min(bench.time(candidate) for _ in range(_REPEATS))


def _determinism_cost(row: Row, step: Step, bench: Callable[[], Bench]) -> float:
    pairs = zip(_rivals(step), row.candidates, strict=True)
    rivals = [c for c, t in pairs if t.deterministic is False and len(t.reasons) == 1]
    times = []
    for rival in rivals:
        trial = Trial(rival.name)
        bench().check(rival, trial)
        times += [_warm_time(bench(), rival)] if trial.status == "ok" else []
    return max(_warm_time(bench(), step.candidate) - min(times), 0.0) if times else 0.0
