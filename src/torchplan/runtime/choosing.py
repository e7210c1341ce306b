"""Runs a segment one call at a time, on live tensors, so that each layer can choose its kernel.

That also gives the sizes of all values, stock's strides for the results, and results to check the
program against.
"""

import functools
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torchplan.candidates import HANDLERS, through_handler
from torchplan.common.shapes import Shape
from torchplan.graph import ops, readers
from torchplan.graph.facts import facts_of
from torchplan.graph.fuse import fuse
from torchplan.graph.lower import Chosen, lower
from torchplan.graph.ops import Op, Value
from torchplan.graph.partition import BETWEEN_SEGMENTS, ORDER, recognise, writes_in_place
from torchplan.graph.program import Program, Weights, call
from torchplan.graph.sizes import Dims, computed, now
from torchplan.graph.strided import Strided
from torchplan.native import private
from torchplan.native.layout import layouts_differ, relayout, strides_of
from torchplan.nouns.operation import Operands, Operation, Options
from torchplan.nouns.problem import Problem
from torchplan.planning.solver import pack_anew
from torchplan.runtime.cached_call import problem_of
from torchplan.runtime.channels_last import ChannelsLast
from torchplan.runtime.inputs import Inputs
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import CallContext, Step
from torchplan.runtime.packed import base_of
from torchplan.runtime.ranges import PlannedCall, Range

_LEAST_ROOM = 64  # positions in a cache


class Lowered(NamedTuple):
    program: Program
    inputs: list[int]  # the positions of the arguments that it reads
    dense: list[int]  # those of them that it wants contiguous
    weights: list[Node]
    results: list[tuple[Shape, Shape]]  # sizes and strides, encoded
    caches: dict[int, int]  # for the results that start with an argument, its position
    held: list[int]  # the results that are channels_last where stock's are not
    flushes: bool  # denormal numbers count as zero
    steps: dict[Node, Step]
    absorbed: dict[Node, Problem]  # planned calls that no candidate runs


class Choosing:
    """`layers(node)` is a node's Layer. `outside` gets the nodes that the executor cannot run."""

    def __init__(self, graph: Graph, layers: Any, arguments: tuple[Any, ...], exact: bool) -> None:
        self._layers, self._arguments = layers, arguments
        self._placeholders = graph.find_nodes(op="placeholder")
        self._inputs = Inputs(self._placeholders, arguments, exact)
        self.sizes = self._inputs.sizes
        self._calls: list[PlannedCall] = []
        self._checked: set[Any] = set()
        self._results = graph.output_node().all_input_nodes
        self._between = graph.output_node().meta[BETWEEN_SEGMENTS]
        self._known: dict[Node, Any] = {}
        self._ops: dict[Node, Op] = {}
        self._steps: dict[Node, Step] = {}
        self._absorbed: dict[Node, Problem] = {}
        self._holds: set[Node] = set()  # the plan would keep these channels_last
        self._laid_out: set[Node] = set()  # and these are so, inside the program
        self._fused = _fused_calls(graph, self._results)
        self.outside: dict[Node, str] = {}
        self.expected = self._run(graph)
        flushing = [node for node, it in self._steps.items() if it.conditions.flush_denormals]
        self._flushes = bool(flushing)
        if len(flushing) < len(self._steps):
            self.outside |= dict.fromkeys(flushing, "it alone flushes denormal numbers")

    def _run(self, graph: Graph) -> list[Tensor]:
        values = dict(zip(self._placeholders, self._arguments, strict=True))
        last_user = {it: node for node in graph.nodes for it in node.all_input_nodes}
        for node in [*graph.nodes][:-1]:
            self.sizes.user = node
            if node.op != "placeholder":
                values[node] = self._call(node, *map_arg((node.args, node.kwargs), values.get))
            elif type(values[node]) is ChannelsLast:
                values[node] = relayout(values[node].detach(), "contiguous")
                self._holds.add(node)
                self._laid_out.add(node)
            self._note(node, values[node])
            for dead in (it for it in node.all_input_nodes if last_user[it] is node):
                del values[dead]
        return [values[node] for node in self._results]

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        if facts_of(node).shape is None or readers.is_constant(node, self._known):
            return call(node, args, kwargs)
        if op := readers.read(node, self._known):
            self._ops[node] = op
        else:
            self.outside[node] = "the executor does not take these sizes"
        if writes_in_place(node):
            args = (args[0].clone(), *args[1:])
        if node.target in HANDLERS:
            dispatch = functools.partial(self._dispatch, node, args[0] if args else None)
            result = through_handler(node.target, dispatch, args, kwargs)
            if result is not NotImplemented:
                return result
        if isinstance(op, ops.Planned):
            self.outside[node] = "unusual arguments"
        return call(node, args, kwargs)

    def _note(self, node: Node, value: Any) -> None:
        op, shape = self._ops.get(node), self._inputs.sizes_of(node, value)
        if facts_of(node).shape is None:
            self._known[node] = shape
        elif isinstance(op, ops.Reshape) and op.input.shape == shape:
            self._known[node] = self._ops.pop(node).input
        else:
            self._known[node] = Value(node, shape, readers.is_constant(node, self._known))
            if op:
                op.result = self._known[node]
        if isinstance(value, Tensor) and node.op == "placeholder":
            usual = facts_of(node).weight or value.dtype in (torch.float32, torch.bool, torch.int64)
            if not (usual and value.data_ptr()):
                users = (it for it in node.users if facts_of(it).shape is not None)
                self.outside |= dict.fromkeys(users, "it reads an empty or unusual tensor")
        elif not isinstance(op, ops.Planned):
            for nodes in (self._holds, self._laid_out):
                if not nodes.isdisjoint(node.all_input_nodes):
                    nodes.add(node)

    def _dispatch(
        self,
        node: Node,
        given: Any,
        operation: Operation[Any],
        operands: Operands,
        options: Options,
    ) -> Any:
        layer: Layer = self._layers(node)
        first, problem = operands[0], problem_of(layer, operation, operands, options)
        op = self._ops.get(node)
        if not isinstance(op, ops.Planned):
            if problem and op:
                self._absorbed[node] = problem
            return operation.stock(operands, options)
        if problem is None or first is not given or _has_narrow_mask(op):
            self.outside[node] = "unusual arguments"
            return operation.stock(operands, options)
        if op.weight:  # it is a constant, even if it is computed
            problem = msgspec.structs.replace(problem, changing_weights=False)
        images = operation.kind in ("conv", "pool") and problem.layout == "contiguous"
        held = images and layouts_differ(first.shape) and node.args[0] in self._laid_out
        operands = (relayout(first, "channels_last") if held else first, *operands[1:])
        feeds, names = self._fused.get(node, (True, ()))
        context = CallContext(held, feeds, names, private.infers())
        step = self._steps[node] = layer.step(problem, context, operands)
        self._calls.append(PlannedCall(layer, step, [it.shape for it in op.operands()][:2]))
        if not (step.kernel.fused or step.kernel.pooling or step.kernel.attends):
            self.outside[node] = f"it runs on {step.candidate.name}"
        elif not (self._inputs.exact or now(self._calls[-1].shapes[0]) != problem.input):
            self._check_range(layer, step, operation, (first, *operands[1:]), options)
        else:
            self._inputs.exact = True
        if not isinstance(op, ops.Attend):
            self._laid_out.add(node)
        if step.choice.hold:
            self._holds.add(node)
        result = step.solver(*operands)
        if (
            op.weight
            and not facts_of(op.weight.node).weight
            and base_of(operands[1]) is operands[1]
        ):
            layer.packed.forget({id(operands[1])})
        return relayout(result, "contiguous") if step.conditions.hold_output else result

    def _check_range(
        self, layer: Layer, step: Step, operation: Operation[Any], operands: Operands, options: Any
    ) -> None:
        """Later calls check nothing, so each kind of layer meets some other sizes now."""
        kind = (step.problem.sizeless(), step.candidate.name)
        if layer.observer or kind in self._checked or not self._calls[-1].varies():
            return
        self._checked.add(kind)
        for others in operation.at_other_sizes(operands):
            if problem := operation.problem(others, options):
                self._inputs.exact |= not layer.is_right(step, problem, others)

    def range(self) -> Range:
        return Range(self.sizes, self._calls, self._inputs.exact)

    def lower(self, packs: bool = True) -> Lowered:
        """Unless it `packs`, the program is a package's, with plain filters among its constants."""
        known, steps = self._known, self._steps
        chosen = {
            self._ops[node]: Chosen(step.kernel, self._packer(node, step, packs))
            for node, step in steps.items()
        }
        values = [known[node] for node in self._results]
        kernels = {op: it.kernel.fused for op, it in chosen.items() if it.kernel.fused}
        groups = fuse([*self._ops.values()], values, kernels)
        tensors = [
            (at, it) for at, it in enumerate(self._placeholders) if facts_of(it).shape is not None
        ]
        caches = self._caches()
        read = {it for op in self._ops.values() for it in op.operands()} | {*values}
        read -= {known[self._placeholders[at]] for at in caches.values()}
        inputs = {at: it for at, node in tensors if (it := known[node]) in read and not it.constant}
        masks = (at for at, it in inputs.items() if facts_of(it.node).boolean)
        dense = [at for at in masks if self._arguments[at].stride(-1) != 1]
        dense += (at for at, it in inputs.items() if facts_of(it.node).indices)
        held = [
            at
            for at, (node, result) in enumerate(zip(self._results, self.expected, strict=True))
            if (node in self._holds or (self._between[at] and node in self._laid_out))
            and ORDER not in node.meta
            and result.dim() == 4
            and layouts_differ(result.shape)
            and result.stride() == strides_of(result.shape, "contiguous")
        ]
        layouts = [
            _with_room(value.shape)
            if at in caches
            else Strided.ordered(value.shape, order)
            if (order := self._results[at].meta.get(ORDER)) is not None
            else self._inputs.result(
                value.shape, strides_of(it.shape, "channels_last") if at in held else it.stride()
            )
            for at, (value, it) in enumerate(zip(values, self.expected, strict=True))
        ]
        program = lower(
            groups,
            chosen,
            [(it, self._layout(at, it, at in dense)) for at, it in inputs.items()],
            [*zip(values, layouts, strict=True)],
            self.sizes,
            in_bands=not any(self._layers(node).limits_memory() for node in steps),
        )
        for node, problem in self._absorbed.items():
            if observer := self._layers(node).observer:
                observer.absorbed(self._layers(node), problem)
        weights = [node for _, node in tensors if known[node].constant]
        results = self.sizes.encoded([(it.shape, it.strides) for it in layouts])
        arguments = ([*inputs], dense, weights, results, caches, held)
        return Lowered(program, *arguments, self._flushes, steps, self._absorbed)

    def _layout(self, at: int, value: Value, dense: bool) -> Strided:
        if dense:
            return Strided.dense(value.shape)
        return self._inputs.layout(value.node, value.shape, self._arguments[at].stride())

    def _caches(self) -> dict[int, int]:
        found = {}
        for at, node in enumerate(self._results):
            op = self._ops.get(node)
            if node.meta.get(ops.CACHE) and op and self.expected[at].is_contiguous():
                old = op.input.node
                alone = all(it is node or facts_of(it).shape is None for it in old.users)
                if old in self._placeholders and alone and not self._layers(node).limits_memory():
                    found[at] = self._placeholders.index(old)
        return found

    def _packer(self, node: Node, step: Step, packs: bool) -> Any:
        op, layer = self._ops[node], self._layers(node)
        assert isinstance(op, ops.Planned)
        source = op.weight and op.weight.node

        def packed(weights: Weights) -> Tensor:
            assert source
            origins = weights.origins(source)
            if source.op != "placeholder":  # they are watched from before it is computed
                for each in origins:
                    layer.packed.watch(each, 1, layer.settings.weight_check, weights.guard)
            weight, pack = weights.unwatched(source), step.kernel.pack
            kernel = step.kernel._replace(pack=pack and (lambda it: pack(it.float())))
            if any(it is weight or it is base_of(weight) for it in origins):
                return layer.packer(step.problem)(kernel, weight, weights.guard)
            return layer.packed.counted(pack_anew(kernel, weight))

        def plain(weights: Weights) -> Tensor:
            assert source and step.kernel.fused
            return step.kernel.fused.plain_filters(weights.unwatched(source))

        return packed if packs else plain


def _has_narrow_mask(op: Op) -> bool:
    """Of bool, and with one entry for all keys."""
    if not (isinstance(op, ops.Attend) and op.mask and facts_of(op.mask.node).boolean):
        return False
    return op.mask.shape[-1] < op.key.shape[2]


def _with_room(shape: Dims) -> Strided:
    """A cache's, with up to a quarter more positions."""
    batch, heads, length, depth = shape
    step = computed(f"max({_LEAST_ROOM}, 1 << ({{}}).bit_length() >> 3)", length)
    room = (length + step - 1) // step * step
    return Strided.dense((batch, heads, room, depth)).narrow(2, 0, length)


def _fused_calls(graph: Graph, results: list[Node]) -> dict[Node, tuple[bool, tuple[str, ...]]]:
    """For each layer, whether the graph goes on from its group, and what is fused after it."""
    known, found = recognise(graph, without_identities=True)
    groups = fuse([*found.values()], [known[node] for node in results], {})
    return {
        it.op.result.node: (any(user.op != "output" for user in it.result.node.users), it.names())
        for it in groups
        if it.op
    }
