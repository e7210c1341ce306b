"""CallExporter: settles each planned call on a real run, and then puts it in the exported graph.

A package runs where there is no Python. So a candidate goes in by name if cpp/src/candidates.cpp
has it, or as the ATen operators that it is written with. Otherwise stock PyTorch takes its place.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchplan.candidates import OPERATION_OF, is_registered, stock_for, through_handler
from torchplan.candidates.conv.native import NativeCandidate, geometry_of
from torchplan.compiling import emitting
from torchplan.compiling.call import Call, encoded_options
from torchplan.compiling.call_sites import LayerCallSite
from torchplan.compiling.planned_uses import PlannedUses, uses_of
from torchplan.errors import RuleError
from torchplan.native import private, private_compiler
from torchplan.nouns.candidate import STOCK, Candidate, original_name
from torchplan.nouns.operation import Bilinear, ForwardBackward, Operands, Operation, Options
from torchplan.nouns.problem import Problem
from torchplan.planning.constraints import name_layer
from torchplan.runtime.dispatcher import Dispatcher
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import CallContext, Step

_POOLS = r"torch|simd\.windows|onednn|aten\.(plain|channels_last)"
_IN_CPP = {
    "conv": r"(upcast\.)?(torch|depthwise|direct\.(pixels|columns)|winograd\.f4\.large)"
    r"|nnpack|aten\.(im2col|depthwise)|onednn\.(plain|channels_last|prepacked|post_ops)"
    r"|cudnn\.(plain|channels_last|deterministic|e\d+(\.k\d+=-?\d+)*(\.cl)?)",
    "linear": r"(upcast\.)?(torch|gemm\.(rows|columns))"
    r"|(int16|bfloat16|int8|weights8|weights4)\.gemm|int8\.vnni"
    r"|gemm\.adaptive|strassen\.linear|aten\.blas|onednn\.(plain|prepacked)|mkl\.prepacked",
    "rnn": r"torch|onednn|aten\.native|gemm\.cell|cudnn(\.\w+)?",
    "attention": r"simd\.attention",
    **dict.fromkeys(("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"), _POOLS),
}
_KEPT_BY_INDUCTOR = ("conv", "linear", "attention")  # it writes kernels of its own for the others


class ExportResult(NamedTuple):
    """What became of one of the plan's choices."""

    layer: str
    problem: str
    candidate: str
    reason: str = ""  # why it is not in the package

    def __str__(self) -> str:
        return f"{self.candidate} for {self.problem} in {name_layer(self.layer)}: {self.reason}"


class CallExporter:
    def __init__(self, dynamic: bool) -> None:
        self._dynamic = dynamic
        self.results: list[ExportResult] = []
        self._cached_calls: dict[Any, Callable[[Operands, Options], Any] | None] = {}

    def choose(
        self,
        dispatcher: Dispatcher,
        operation: Operation[Any],
        operands: Operands,
        options: Options,
    ) -> Any:
        """A Dispatch for the real run."""
        key = _key(dispatcher, operation, operands, options)
        if key not in self._cached_calls:
            cast = emitting.as_autocast_would(operation, operands)
            with private.without_overrides(), private.without_autocast():
                self._cached_calls[key] = self._cached_call(dispatcher, operation, cast, options)
        return operation.stock(operands, options)

    def trace(
        self,
        dispatcher: Dispatcher,
        operation: Operation[Any],
        operands: Operands,
        options: Options,
    ) -> Any:
        """A Dispatch for torch.export."""
        key, layer = _key(dispatcher, operation, operands, options), dispatcher.layer
        if key not in self._cached_calls and uses_of(dispatcher, operation) & PlannedUses.INFERENCE:
            reason = "its sizes depend on the data, or the model makes it only while being exported"
            if layer.pinned_away(operation):
                raise RuleError(
                    f"The pin on {name_layer(layer.name)} cannot be exported: {reason}."
                )
            self.results.append(ExportResult(layer.name, operation.name, "the choice", reason))
        if cached := self._cached_calls.get(key):
            return cached(emitting.as_autocast_would(operation, operands), options)
        return operation.stock(operands, options)

    def _cached_call(
        self,
        dispatcher: Dispatcher,
        operation: Operation[Any],
        operands: Operands,
        options: Options,
    ) -> Callable[[Operands, Options], Any] | None:
        layer, uses, site = (
            dispatcher.layer,
            uses_of(dispatcher, operation),
            LayerCallSite(dispatcher.layer),
        )
        call = emitting.call_for(operation, operands, options, uses)
        problem = site.problem(call, operands)
        if problem is None:
            return None
        candidate = site.candidate(call, problem, CallContext(infers=True), operands)
        if site.flushes(call):
            reason = "a package leaves denormal numbers as they are"
            self.results.append(ExportResult(layer.name, str(problem), "flush_denormals", reason))
        if candidate.name == STOCK and not (isinstance(operation, Bilinear) and call.held):
            return None
        or_stock = self._dynamic and not layer.constraints(problem).pin
        or_stock = (
            or_stock and not layer.constraints(problem).screen(stock_for(problem), problem).reasons
        )
        named = named_for_cpp(call.but(or_stock=or_stock), candidate, problem)
        fixes_sizes = self._dynamic and operation.kind != "attention"
        inlined = (
            None if named or fixes_sizes else _inlined(candidate, problem, operation, operands)
        )
        if named or inlined:
            self.results.append(ExportResult(layer.name, str(problem), candidate.name))
            return functools.partial(_named, named, uses) if named else inlined
        self._leave_out(layer, problem, candidate)
        return None

    def note(self, layer: Layer, step: Step) -> None:
        """Of a call that is in a program."""
        self.results.append(ExportResult(layer.name, str(step.problem), step.candidate.name))

    def _leave_out(self, layer: Layer, problem: Problem, candidate: Candidate[Any]) -> None:
        reason = (
            "it is a kernel of your own, written in Python"
            if is_registered(candidate)
            else "the C++ library does not have it"
        )
        result, constraints = (
            ExportResult(layer.name, str(problem), candidate.name, reason),
            layer.constraints(problem),
        )
        if constraints.pin:
            raise RuleError(
                f"The pin {constraints.pin!r} cannot be exported. {result}. Pin 'auto' to unpin."
            )
        if objections := constraints.screen(stock_for(problem), problem).reasons:
            raise RuleError(
                f"The rules leave nothing to export. {result}. Stock PyTorch: "
                f"{'; '.join(objections)}. Pin another candidate, or loosen the rules."
            )
        self.results.append(result)


class StockOperators(TorchFunctionMode):
    """Makes operators of the calls on stock for which Inductor would fix the sizes: recurrent
    layers, which it unrolls, and adaptive pooling."""

    def __init__(self, dynamic: bool) -> None:
        self._ops = {"lstm", "gru", "rnn", *["adaptive_avg_pool2d"] * dynamic}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation, result = OPERATION_OF.get(func), NotImplemented
        if operation and operation.name in self._ops and not private.any_autocast():
            result = through_handler(func, self._dispatch, args, kwargs or {})
        return func(*args, **kwargs or {}) if result is NotImplemented else result

    def _dispatch(self, operation: Operation[Any], operands: Operands, options: Any) -> Any:
        call = Call(operation.name, encoded_options(options), candidate=STOCK)
        if operation.kind == "rnn":
            usual = operands[1] is None and not options.dropout
        else:
            usual = operands[0].dim() == 4 and options.size != (1, 1)
        return _named(call, PlannedUses.NONE, operands, options) if usual else NotImplemented


def _named(call: Call, uses: PlannedUses, operands: Operands, options: Options) -> Any:
    if isinstance(call.operation, ForwardBackward):
        return emitting.named_joint(call, operands, options)
    # Strides may differ between calls of one signature, so the layout is found again.
    now = emitting.call_for(call.operation, operands, options, uses)
    return emitting.chain(call.but(layout=now.layout, held=now.held), operands, None)


def _key(
    dispatcher: Dispatcher, operation: Operation[Any], operands: Operands, options: Options
) -> Any:
    """As text, because a size that depends on the data cannot be compared."""
    kinds = [(it.shape, it.dtype) if isinstance(it, Tensor) else it for it in operands]
    return dispatcher, operation, repr(private_compiler.hints((options, kinds)))


def named_for_cpp(call: Call, candidate: Candidate[Any], problem: Any) -> Call | None:
    """The call with its candidate in it, if C++ has that."""
    unusual = any(getattr(problem, it, False) for it in ("indices", "packed", "dropout"))
    if is_registered(candidate) or unusual:
        return None
    name = original_name(candidate.name)  # a package may meet any processor
    call = call.but(candidate=name, changing=problem.changing_weights)
    plainly_native = type(candidate).prepare is NativeCandidate.prepare
    if isinstance(candidate, NativeCandidate) and plainly_native:
        conv = candidate.convolution(problem, geometry_of(problem), "channels_last")
        return call.but(schedule=conv.schedule)
    names = _IN_CPP.get(call.op) or _IN_CPP.get(call.operation.kind)
    return call if names and re.fullmatch(names, name) else None


def _inlined(
    candidate: Candidate[Any], problem: Problem, operation: Operation[Any], operands: Operands
) -> Callable[[Operands, Options], Any] | None:
    """The candidate's own code, if that can be traced."""
    if is_registered(candidate) or candidate.native or operation.kind not in _KEPT_BY_INDUCTOR:
        return None
    kernel = candidate.prepare(problem, problem.layout)
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}

    def run(*operands: Any) -> Any:
        if kernel.pack:
            operands = (operands[0], kernel.pack(operands[1]), operands[2])
        result = kernel.run(*operands)
        if isinstance(operation, ForwardBackward):
            return result
        last = problem.layout == "channels_last" and result.dim() in formats
        return (
            result.contiguous(memory_format=formats[result.dim()]) if last else result.contiguous()
        )

    def on_tensors(*tensors: Tensor) -> Any:
        given = iter(tensors)
        return run(*(next(given) if isinstance(it, Tensor) else it for it in operands))

    tensors = [it.detach() for it in operands if isinstance(it, Tensor)]
    traces = private_compiler.runs_without_values(on_tensors, tensors)
    return (lambda operands, _: run(*operands)) if traces else None
