"""FusedLayer: runs one fused group of a training graph, with the kernels that the plan gives it."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, get_num_threads

from torchplan.candidates import OPERATION_OF, OPERATIONS, through_handler
from torchplan.errors import Error
from torchplan.graph.relayout import order_with_innermost
from torchplan.graph.training import Description
from torchplan.native import fused, private
from torchplan.native.fused import (
    BIAS,
    GATE,
    INPUT,
    RESIDUAL,
    SCALE,
    SHIFT,
    WEIGHT,
    NativeFused,
    Parts,
    pixel_stride,
)
from torchplan.native.layout import layouts_differ
from torchplan.native.private import switches
from torchplan.nouns.operation import Operands, Operation, Options
from torchplan.runtime.cached_call import make_cached_call, problem_of
from torchplan.runtime.channels_last import as_stock_sees
from torchplan.runtime.fused_autograd import Bound, FusedNode
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import CallContext, Step
from torchplan.runtime.relayout import in_order

_MOST_SIGNATURES = 128

Runner = Callable[..., Any]
_apply = private.bare_apply(FusedNode)


class FusedLayer:
    """`norm` is the layer of its batch norm."""

    def __init__(self, description: Description, layer: Layer, norm: Layer | None) -> None:
        self._it, self._layer, self._norm = description, layer, norm
        self._runners: dict[Any, tuple[bool, Runner]] = {}

    def __call__(self, *operands: Any) -> Any:
        """The graph's guards fix all about the operands but the sizes and strides of these two."""
        image, residual = operands[:2]
        with private.without_subclasses():
            lies = residual is not None and (residual.stride(), type(residual))
            signature = (
                image.shape,
                image.stride(),
                type(image),
                lies,
                get_num_threads(),
                switches(),
            )
        runner = self._runners.get(signature)
        if runner is None:
            given = self._readable(*operands)
            converts = self._it.parts.has_gate or any(map(operator.is_not, given, operands))
            runner = converts, self._prepare(given)
            if len(self._runners) >= _MOST_SIGNATURES:
                self._runners = {}
            self._runners[signature] = runner
        if self._norm and self._norm.observer:
            self._tell_of_norm(self._readable(*operands))
        converts, run = runner
        return run(*(self._readable(*operands) if converts else operands))

    def _readable(self, *operands: Any) -> list[Any]:
        given, axis, shape = [*operands], self._it.axis, operands[0].shape
        order, channels = order_with_innermost(axis, shape), shape[axis]
        for at in (it for it in range(8) if given[it] is not None):
            if at in (INPUT, RESIDUAL):
                is_slice = type(given[at]) is Tensor and pixel_stride(given[at], axis) > channels
                given[at] = given[at] if is_slice else in_order(given[at], order)
            elif at == GATE:
                given[at] = given[at].flatten(1).expand(shape[0], channels).contiguous()
            elif at in (SCALE, SHIFT) and given[at].shape != (channels,):
                given[at] = given[at].expand(channels).contiguous()
            elif at != WEIGHT or not self._it.convolution:
                given[at] = given[at].contiguous()
        return given

    def _bound(self, parts: Parts, operands: Any, target: Any = None) -> Bound:
        source = tuple(operands[0].shape)
        strides = (0 if it is None else pixel_stride(it, self._it.axis) for it in operands[:2])
        native = NativeFused(parts, self._it.axis, source, target or source, (*strides,))
        return Bound(native, _tracked(operands), operands[8] is not None, self._it.momentum)

    def _prepare(self, given: Any) -> Runner:
        if not self._it.convolution:
            return functools.partial(_apply, self._bound(self._it.parts, given))
        layer, steps, tracked = self._layer, None, _tracked(given)
        if not (layer.observer or layer.limits_memory()):
            choose = functools.partial(
                self._choose, given[0], any(tracked[:WEIGHT]), tracked[WEIGHT]
            )
            function, rest, keywords = self._it.convolution
            operands = (given[0], given[WEIGHT], given[BIAS], *rest)
            steps = through_handler(function, choose, operands, keywords)
        if not isinstance(steps, list):
            return functools.partial(self._in_parts, {}, {})
        forward, for_input, for_weight = steps
        problem: Any = forward.problem
        bound = self._bound(self._it.parts, given, problem.output)
        convs = (forward.kernel.fused, for_input and for_input.kernel.fused)
        packs = problem.changing_weights
        bound.native.convolve_with(
            convs, for_weight and for_weight.kernel.gradient, given[WEIGHT], packs
        )
        bound.convolve = functools.partial(_convolve, self._it, layer)
        if not packs:
            bound.packers = [
                it and functools.partial(layer.packer(it.problem), it.kernel) for it in steps[:2]
            ]
        for step in filter(None, steps if private.is_profiling() else ()):
            way = "forward" if step is forward else "backward"  # both gradients are one call
            setattr(bound, way, layer.labelled(step.problem, step.candidate, getattr(bound, way)))
        return functools.partial(_apply, bound)

    def _choose(
        self,
        image: Tensor,
        for_input: bool,
        for_weight: bool,
        operation: Operation[Any],
        operands: Operands,
        options: Options,
    ) -> list[Step | None] | None:
        """A step for each direction that is wanted, if all of them are kernels of ours."""
        layer, (first, weight, _), held = self._layer, operands, _is_held(self._it, image)
        seen = (as_stock_sees(first) if held else first, *operands[1:])
        problem: Any = problem_of(layer, operation, seen, options)
        if problem is None or first is not image:
            return None
        # A check takes noise in the place of a constant.
        backward = (first.new_zeros(()).expand(problem.output), weight, first)
        held = held and problem.layout == "contiguous"
        steps: list[Any] = [layer.step(problem, CallContext(held, True, ()), operands)]
        try:
            for direction, wanted in (("grad_input", for_input), ("grad_weight", for_weight)):
                context = CallContext(held, held and direction == "grad_input", ())
                steps.append(
                    layer.step(problem.towards(direction), context, backward) if wanted else None
                )
        except Error:  # which is for a pin to raise now, and for anything else in the backward pass
            return None
        ours = (it.kernel.fused or it.kernel.gradient for it in steps if it)
        flushes = any(it.conditions.flush_denormals for it in steps if it)
        return steps if all(ours) and not flushes else None

    def _in_parts(
        self, nodes: dict[Parts, Bound], cached_calls: dict[Any, Runner], *given: Any
    ) -> Any:
        """Around a call of the layer by itself. The first call fills in both caches."""

        def node(parts: Parts, *operands: Any) -> Any:
            if parts not in nodes:
                nodes[parts] = self._bound(parts, operands)
            return _apply(nodes[parts], *operands)

        parts, image = self._it.parts, given[0]
        if parts.has_prologue:
            alone = parts._replace(kernel=fused.NO_KERNEL, statistics=fused.NO_STATISTICS)
            image, _ = node(alone, *given[:WEIGHT], None, None, given[8], None, None)
        output = _convolve(
            self._it, self._layer, image, given[WEIGHT], given[BIAS], cached_calls=cached_calls
        )
        if not parts.statistics:
            return output, None
        return node(Parts(statistics=parts.statistics), output, *[None] * 8, *given[9:])

    def _tell_of_norm(self, given: Any) -> None:
        assert self._norm and self._norm.observer
        module: Any = self._norm.module()
        running = getattr(module, "running_mean", None), getattr(module, "running_var", None)
        operands = (as_stock_sees(given[0]), given[SCALE], given[SHIFT], *running, 0.0, 0.0)
        if problem := OPERATIONS["batch_norm"].problem(operands, (self._it.norm_trains,)):
            self._norm.observer.absorbed(self._norm, problem, calls=1)


def _tracked(operands: Any) -> list[bool]:
    return [it is not None and it.requires_grad for it in operands[:8]]


def _is_held(description: Description, image: Tensor) -> bool:
    return description.stock_is_contiguous and layouts_differ(image.shape)


def _convolve(
    it: Description,
    layer: Layer,
    image: Tensor,
    weight: Tensor,
    bias: Any,
    to_stock: str = "",
    cached_calls: Any = None,
) -> Tensor:
    """As a node of its own. `to_stock` is a reason why the plan cannot hold."""
    function, rest, keywords = it.convolution

    def in_pixels(tensor: Tensor) -> Tensor:
        return in_order(tensor, order_with_innermost(it.axis, tensor.shape))

    def dispatch(operation: Operation[Any], operands: Operands, options: Options) -> Tensor:
        first, (_, *others) = in_pixels(operands[0]), operands
        key = (*((t.shape, t.stride(), t.requires_grad) for t in (first, weight)), switches())
        if not (cached := cached_calls and cached_calls.get(key)):
            context = CallContext(_is_held(it, first), True, ())
            cached = make_cached_call(layer, operation, (first, *others), options, context)
            if cached_calls is not None:
                cached_calls[key] = cached
        return cached(first, *others)

    arguments = (image, weight, bias, *rest)
    if to_stock:
        layer.fall_back(OPERATION_OF[function], image, to_stock)
    elif (result := through_handler(function, dispatch, arguments, keywords)) is not NotImplemented:
        return in_pixels(result)
    return function(*arguments, **keywords)
