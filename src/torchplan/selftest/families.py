"""One family of candidates on every case, direction and dtype, against float64."""

import itertools
from collections.abc import Callable

import torch

from torchplan.attaching import installation
from torchplan.candidates import OPERATIONS, candidates_for, operation_of, stock_for
from torchplan.errors import ExampleError
from torchplan.nouns.candidate import STOCK, Candidate
from torchplan.nouns.operation import FLOATS, Operands
from torchplan.nouns.problem import Problem
from torchplan.nouns.timing import Conditions, Trial
from torchplan.planning.bench import Bench
from torchplan.planning.constraints import Constraints
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import CallContext, Observer
from torchplan.selftest.cases import cases
from torchplan.selftest.result import Result
from torchplan.tuning.trial_runs import trial_runs

Report = Callable[[Result | str], None]  # a text says what is about to run

_MOST_MEMBERS = 12  # of a family that lists its own for each problem, as cuDNN does


def families() -> list[str]:
    return list(dict.fromkeys(it.family for op in OPERATIONS.values() for it in op.candidates))


class _Checker(Observer):
    def __init__(self, device: str, family: str, report: Report) -> None:
        self._device, self._family, self._report = device, family, report
        self._seen: set[Problem] = set()
        self._ran: set[str] = set()
        self._refusals: dict[str, str] = {}  # the first, by candidate, kind, direction and dtype

    def choose(
        self, layer: Layer, problem: Problem, context: CallContext, operands: Operands
    ) -> None:
        if problem in self._seen:
            return
        self._seen.add(problem)
        members = candidates_for(problem, self._family)
        constraints = Constraints(narrow=frozenset(it.name for it in members))
        able = [it for it in members if self._is_able(constraints, it, problem)]
        if not able:
            return
        bench = Bench(problem, Conditions(), operands, constraints)
        if self._family != STOCK:  # whose result then vouches for every element
            bench.check(stock_for(problem), Trial(STOCK))
        listed = OPERATIONS[problem.op].candidates
        varying = [it for it in able if it not in listed]
        step = max(len(varying) // _MOST_MEMBERS, 1)
        for candidate in [*(it for it in able if it in listed), *varying[::step]]:
            self._report(what := f"{candidate.name} on {problem}")
            bench.check(candidate, trial := Trial(candidate.name))
            self._ran.add(self._topic(candidate, problem))
            status = "passed" if trial.status == "ok" else "failed"
            facts = (what, "; ".join(trial.reasons), trial.error)
            self._report(Result(self._device, self._family, status, *facts))  # type: ignore[arg-type]

    def _topic(self, candidate: Candidate[Problem], problem: Problem) -> str:
        listed = candidate in OPERATIONS[problem.op].candidates or candidate.family != "cudnn"
        name = candidate.name if listed else candidate.family
        return f"{name} on {OPERATIONS[problem.op].kind} {problem.direction} {problem.dtype}"

    def _is_able(
        self, constraints: Constraints, candidate: Candidate[Problem], problem: Problem
    ) -> bool:
        trial = constraints.screen(candidate, problem)
        if trial.status == "failed":
            what = f"{candidate.name} on {problem}"
            self._report(Result(self._device, self._family, "failed", what, trial.reasons[0]))
        elif trial.status != "ok":
            self._refusals.setdefault(self._topic(candidate, problem), trial.reasons[0])
        return trial.status == "ok"

    def finish(self) -> None:
        for topic, reason in self._refusals.items():
            if topic not in self._ran:
                self._report(Result(self._device, self._family, "skipped", topic, reason))


def check_family(device: str, family: str, report: Report) -> None:
    checker = _Checker(device, family, report)
    dtypes = sorted(FLOATS, key=lambda it: it is not torch.float32)  # whose refusals say most
    for dtype, backward in itertools.product(dtypes, (False, True)):
        torch.manual_seed(0)
        for module, shape in cases():
            operation = operation_of(type(module))
            if operation and not any(it.family == family for it in operation.candidates):
                continue
            normalizes = isinstance(module, torch.nn.BatchNorm2d) and dtype is torch.float32
            module = module.to(device, dtype).train(backward or normalizes)
            x = torch.randn(shape).to(device, dtype).requires_grad_(backward)
            report(what := f"stock PyTorch on {type(module).__name__} {FLOATS[dtype]}")
            try:
                with (
                    installation.editing(module, keep=False) as layers,
                    trial_runs(module, layers, [x], backward, keep=False) as runs,
                ):
                    runs.run_all()  # stock lacks some operations in some types
                    runs.install(checker)
                    runs.run_all()
            except ExampleError as error:
                lacks = isinstance(error.__cause__, NotImplementedError)
                report(Result(device, family, "skipped" if lacks else "failed", what, str(error)))
    checker.finish()
