"""Bench: one problem's live operands, set up for checking and timing candidates."""

import contextlib
import functools
import math
import time
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchplan.candidates import OPERATIONS, is_registered, stock_for
from torchplan.common import accuracy
from torchplan.errors import Error, UsageError, summarize
from torchplan.native import memory, private
from torchplan.native.cudnn.gpu import is_capturing
from torchplan.native.denormals import flushing
from torchplan.nouns.candidate import STOCK, Candidate, Kernel
from torchplan.nouns.operation import Bilinear, Judge, Operands
from torchplan.nouns.problem import Problem
from torchplan.nouns.timing import Conditions, Trial
from torchplan.planning.constraints import Constraints
from torchplan.planning.evidence import attempt_of
from torchplan.planning.fusing import Epilogue
from torchplan.planning.screening import screen_one
from torchplan.planning.solver import Packer, Solver, make_solver, pack_anew, prepare

# On data that cancels badly even stock PyTorch misses the default tolerance. Up to this many times
# the tolerance, that counts as the data's fault, and a candidate may be twice as far off as stock.
_ILL_CONDITIONED, _NEVER_RIGHT = 100, 0.1
_SAMPLE = 512
_PACKS_NARROW = ("linear", "cpu", "float32")
_QUEUED_SECONDS, _MOST_QUEUED = 1e-3, 8  # for one sample on a GPU
_STARTS_SLOWLY = ("cuda",)  # a first call there loads kernels, or compiles them
_CAN_BE_LOST = ("cuda",)  # after a bad access there, every call fails until the process ends
_CRASHED = "ended an earlier run, which 'torchplan cache clear' forgets"

clock: Callable[[], float] = time.perf_counter


def _waiter(device: str) -> Callable[[], object]:
    """A split model works on cards other than the current one, and some devices have no queue."""
    if device == "cuda" and torch.cuda.device_count() > 1:
        cards = [*filter(torch.cuda.memory_reserved, range(torch.cuda.device_count()))]
        return lambda: [*map(torch.cuda.synchronize, cards)]
    return getattr(getattr(torch, device, None), "synchronize", lambda: None)


def timed(device: str, function: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds on the host's clock, with the device idle at both ends, and the result."""
    wait = _waiter(device)
    wait()
    start = clock()
    result = function()
    wait()
    return clock() - start, result


def timed_in_a_queue(function: Callable[[], Any], calls: int) -> float:
    """What a call costs a GPU that is kept fed: its own time or the host's, whichever is longer."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    began = clock()
    for _ in range(calls):
        function()
    on_host = clock() - began
    end.record()
    end.synchronize()
    return max(on_host, start.elapsed_time(end) / 1e3) / calls


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Keeps our work out of the model's graph, and out of sight of its modes and checkpoints."""
    own_saving = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
    with private.unobserved(), torch.no_grad(), own_saving:
        yield


def _telling(operand: Any, position: int, flushed: bool) -> Any:
    """The operand, or noise if on its values a wrong kernel could look right."""
    if not isinstance(operand, Tensor):
        return operand
    tracked, operand = operand.requires_grad, operand.detach()
    if operand.is_floating_point() and operand.numel() > 0:
        low, high = float(operand.amin()), float(operand.amax())
        finite = math.isfinite(low) and math.isfinite(high)
        vanishes = max(-low, high) <= flushed * torch.finfo(operand.dtype).tiny ** 0.5
        sample = accuracy.sample_of(operand, _SAMPLE)  # sampled outputs could all be zero
        sparse = position != 1 and int(sample.count_nonzero()) < len(sample) // 16
        if not finite or vanishes or sparse or (low == high and position == 0):
            operand = accuracy.noise_like(operand, position)
    return operand.requires_grad_() if tracked and not operand.is_inference() else operand


class Bench:
    """Use it inside `aside()`. Without a `packer`, packed weights last as long as the bench."""

    def __init__(
        self,
        problem: Problem,
        conditions: Conditions,
        operands: Operands,
        constraints: Constraints,
        packer: Packer | None = None,
    ) -> None:
        self.problem, self.conditions, self.constraints = problem, conditions, constraints
        self._operation, self._given, self._given_packer = OPERATIONS[problem.op], operands, packer
        self._packed: dict[str, Tensor] = {}
        self._packing_seconds = 0.0
        self._weights_read: dict[str, Tensor] = {}
        self._kernels: dict[str, Kernel] = {}
        self._solvers: dict[str, Solver] = {}
        self._stock_result: Any = None
        self._frugal = (
            constraints.room is not None
        )  # it keeps nothing of one candidate for the next
        self.first_runs: dict[str, float] = {}  # of those checked: seconds without packing

    @cached_property
    def _operands(self) -> Operands:
        """Only when they are needed, since looking at them waits for the device."""
        if self.problem.device == "cuda" and is_capturing():
            raise UsageError(
                f"{self.problem} is new, and no candidate can be checked while a CUDA graph is "
                "captured. Run the model once on such an input before the capture."
            )
        operands, flushed = (
            self._operation.trial_operands(self.problem, self._given),
            self.conditions.flush_denormals,
        )
        # The others may be masks, variances or indices.
        data = len(operands) if isinstance(self._operation, Bilinear) else 1
        return tuple(
            _telling(each, at, flushed) if at < data else _detached(each)
            for at, each in enumerate(operands)
        )

    @cached_property
    def _weight(self) -> Tensor | None:
        return self._operands[1] if isinstance(self._operation, Bilinear) else None

    @cached_property
    def _packer(self) -> Packer | None:
        packer, given = self._given_packer, self._given
        if packer and self._weight is not None and self._weight.is_set_to(given[1]):
            return lambda kernel, _: packer(kernel, given[1])
        return None

    def on_copies(self) -> "Bench":
        operands = tuple(map(_copied, self._operands))
        twin = Bench(self.problem, self.conditions, self._given, self.constraints)
        twin._operands = operands
        return twin

    @cached_property
    def has_denormals(self) -> bool:
        tensors = [each for each in self._operands if isinstance(each, Tensor)]
        return not self.conditions.flush_denormals and any(map(accuracy.has_denormals, tensors))

    @cached_property
    def has_narrow_weights(self) -> bool:
        """Whether a float32 linear layer's seem exact in 16 bits, which halves what ours read."""
        problem, weight = self.problem, self._weight
        if weight is None or (problem.op, problem.device, problem.dtype) != _PACKS_NARROW:
            return False
        sample = accuracy.sample_of(weight, _SAMPLE)
        return any(sample.to(it).float().equal(sample) for it in (torch.bfloat16, torch.float16))

    @cached_property
    def _judge(self) -> Judge | None:
        """None if float64 does not fit."""
        try:
            return self._operation.judge(self.problem, self._operands)
        except torch.OutOfMemoryError:
            return None

    def _pack(self, name: str, kernel: Kernel, weight: Tensor) -> Tensor:
        if self._packer or self.problem.packs_in_each_call:
            return (self._packer or pack_anew)(kernel, weight)
        if kernel.packing not in self._packed:
            start = clock()
            self._packed[kernel.packing] = pack_anew(kernel, weight)
            self._packing_seconds += clock() - start
        self._weights_read[name] = self._packed[kernel.packing]
        return self._weights_read[name]

    def _solver(self, candidate: Candidate[Any]) -> Solver:
        name = candidate.name
        if self._frugal and name not in self._weights_read:
            self._packed.clear()
            self._weights_read.clear()
            memory.release_scratch()
        if name not in self._solvers:
            kernel = self._kernels[name] = prepare(candidate, self.problem, self.conditions)
            packer = functools.partial(Bench._pack, weakref.proxy(self), name)
            arguments = (self.problem, self.conditions, self._operands, packer)
            solver = make_solver(candidate, kernel, *arguments)
            self._solvers[name] = flushing(solver) if self.conditions.flush_denormals else solver
        return self._solvers[name]

    @cached_property
    def _epilogue(self) -> Epilogue | None:
        problem: Any = self.problem
        axis = -1 if self._operation.kind == "linear" else 1
        return (
            Epilogue(self.conditions.fuse, problem.output, axis) if self.conditions.fuse else None
        )

    def _run_fused(self, candidate: Candidate[Any], epilogue: Epilogue) -> Tensor:
        solver, kernel = self._solver(candidate), self._kernels[candidate.name]
        if kernel.fused is None:
            return epilogue.as_a_pass(solver(*self._operands))
        packed = self._pack(candidate.name, kernel, self._operands[1])
        inside = flushing(epilogue.inside) if self.conditions.flush_denormals else epilogue.inside
        return inside(kernel.fused, packed, self._operands)

    def _run(self, candidate: Candidate[Any], operands: Operands) -> tuple[float, Any]:
        solver, exercise = self._solver(candidate), self._operation.exercise
        return timed(self.problem.device, lambda: exercise(self.problem, solver, operands))

    def time(self, candidate: Candidate[Any]) -> float:
        if self._frugal:
            self._run(candidate, self._operands)  # packs the weights again
        if self.problem.device == "cuda":
            # As many for all, or only some would hide the host's time behind the GPU's.
            calls = _QUEUED_SECONDS / min(self.first_runs.values(), default=_QUEUED_SECONDS)
            return timed_in_a_queue(lambda: self.run(candidate), min(int(calls) + 1, _MOST_QUEUED))
        if self.conditions.cold_weights and self._weight is not None:
            memory.evict(self._weights_read.get(candidate.name, self._weight))
        if epilogue := self._epilogue:
            return timed("cpu", lambda: self._run_fused(candidate, epilogue))[0]
        return self._run(candidate, self._operands)[0]

    def run(self, candidate: Candidate[Any], around: Any = None) -> None:
        """`around` is a decorator for the candidate's own call."""
        solver = self._solver(candidate)
        self._operation.exercise(self.problem, around(solver) if around else solver, self._operands)

    def check(self, candidate: Candidate[Any], trial: Trial) -> None:
        """Runs a candidate once, and rejects it if it is wrong."""
        if refusal := candidate.refusal_of(self.problem, self._given):
            return trial.reject("unsupported", refusal)
        if self._judge is None and candidate.name != STOCK:
            return trial.reject("failed", "cannot be checked in the memory that is free")
        if self.problem.device not in _CAN_BE_LOST or candidate.name == STOCK:
            return self._check(candidate, trial)
        wait, attempt = _waiter(self.problem.device), attempt_of(candidate, self.problem)
        wait()  # an earlier fault is not this candidate's
        with attempt.under_way() as fatal:
            if fatal:
                return trial.reject("failed", _CRASHED)
            self._check(candidate, trial)
            try:
                wait()
            except RuntimeError as error:
                attempt.was_fatal()
                raise Error(
                    f"{candidate.name} broke the device's context on {self.problem} "
                    f"({summarize(error)}). Start the program again: it is barred from now on."
                ) from error

    def _check(self, candidate: Candidate[Any], trial: Trial) -> None:
        guarded = is_registered(candidate)
        operands = tuple(map(_copied, self._operands)) if guarded else self._operands
        judge, tolerance = (
            self._judge or (lambda _: 0.0),
            self.constraints.tolerance(self.problem, candidate),
        )
        try:
            self._packing_seconds = 0.0
            seconds, result = self._run(candidate, operands)  # whose memory cuDNN's fill with NaN
            if self.problem.device in _STARTS_SLOWLY:
                self._packing_seconds = 0.0
                seconds = self._run(candidate, operands)[0]
            self.first_runs[candidate.name] = seconds - self._packing_seconds
            trial.error = judge(result)
            if guarded and (breach := _breach(result, operands, self._operands)):
                trial.reject("wrong", breach)
            elif trial.error > tolerance and not self._as_good_as_stock(candidate, trial.error):
                trial.reject("wrong", too_far(trial.error, tolerance))
            elif isinstance(result, Tensor):
                self._compare_in_full(candidate, trial, result, tolerance)
            if trial.status == "ok" and candidate.fuses and (epilogue := self._epilogue):
                error_of = epilogue.judge(result)
                del result
                if (error := error_of(self._run_fused(candidate, epilogue))) > tolerance:
                    trial.reject("wrong", too_far(error, tolerance))
        except Exception as error:
            trial.reject("failed", f"raised {summarize(error)}")

    def _compare_in_full(
        self, candidate: Candidate[Any], trial: Trial, result: Tensor, tolerance: float
    ) -> None:
        """The judge samples. Where stock has run and passed, it vouches for every element."""
        if candidate.name == STOCK:
            vouches = not self._frugal and (trial.error or 0.0) <= tolerance
            self._stock_result = (result, trial.error) if vouches else None
        elif self._stock_result:
            expected, its_error = self._stock_result
            difference = accuracy.relative_error(result, expected)
            if difference > tolerance + 4 * its_error:
                trial.reject("wrong", too_far(difference, tolerance))
            trial.error = max(trial.error or 0.0, difference - its_error)

    def _as_good_as_stock(self, candidate: Candidate[Any], error: float) -> bool:
        if self.constraints.rules.tolerance is not None:
            return False
        limit = min(_ILL_CONDITIONED * self.constraints.tolerance(self.problem), _NEVER_RIGHT)
        if error > limit or candidate.name == STOCK:
            return error <= limit
        return error <= 2 * self._stock_error

    @cached_property
    def _stock_error(self) -> float:
        stock = stock_for(self.problem)
        able = screen_one(self.constraints._replace(pin=None), stock, self.problem).status == "ok"
        return self._judge(self._run(stock, self._operands)[1]) if able and self._judge else 0.0


def too_far(error: float, tolerance: float) -> str:
    if math.isinf(error):
        return "gave a result of the wrong shape or type, or one that is not finite"
    return f"is off by {error:.1e} of the largest output, over the tolerance of {tolerance:.0e}"


def _detached(operand: Any) -> Any:
    tracked = isinstance(operand, Tensor) and operand.requires_grad
    return operand.detach().requires_grad_(not operand.is_inference()) if tracked else operand


def _copied(operand: Any) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    return operand.detach().clone().requires_grad_(operand.requires_grad)


def _breach(result: Any, given: Operands, original: Operands) -> str:
    """How a user's kernel broke the rules that no value shows."""
    pairs = [pair for pair in zip(given, original, strict=True) if isinstance(pair[0], Tensor)]
    if any(accuracy.relative_error(*pair) for pair in pairs):
        return "wrote to one of its operands"
    storages = {tensor.untyped_storage().data_ptr() for tensor, _ in pairs}
    if isinstance(result, Tensor) and result.untyped_storage().data_ptr() in storages:
        return "returned the memory of one of its operands"
    return ""
