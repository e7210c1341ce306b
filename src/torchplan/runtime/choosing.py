"""Runs a segment one call at a time, on live tensors, so that each layer can choose its kernel.

That also gives the sizes of all values, stock's strides for the results, and results to check the
program against.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torchplan.candidate import Kernel
from torchplan.candidates import FRONTS, through_front
from torchplan.graph import ops
from torchplan.graph.facts import facts_of
from torchplan.graph.fuse import fuse
from torchplan.graph.lower import Chosen, lower
from torchplan.graph.ops import Op, Value
from torchplan.graph.partition import BETWEEN_SEGMENTS, recognise, writes_in_place
from torchplan.graph.program import Program, Weights, call
from torchplan.native.layout import layouts_differ, relayout, strides_of
from torchplan.operation import Bilinear, Operands, Operation, Options
from torchplan.problem import Problem, Shape
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import Arrival, Step
from torchplan.runtime.route import problem_of
from torchplan.runtime.standins import Held


class Lowered(NamedTuple):
    program: Program
    inputs: list[int]  # the positions of the arguments that it reads
    weights: list[Node]
    results: list[tuple[Shape, Shape]]  # sizes and strides
    held: list[int]  # the results that are channels_last where stock's are not
    flushes: bool  # denormal numbers count as zero
    steps: dict[Node, Step]
    absorbed: dict[Node, Problem]  # planned calls that no candidate runs


class Choosing:
    """`layers(node)` is a node's Layer. `outside` gets the nodes that the executor cannot run."""

    def __init__(self, graph: Graph, layers: Any, arguments: tuple[Any, ...]) -> None:
        self._layers, self._arguments = layers, arguments
        self._placeholders = graph.find_nodes(op="placeholder")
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
            if node.op != "placeholder":
                values[node] = self._call(node, *map_arg((node.args, node.kwargs), values.get))
            elif type(values[node]) is Held:
                values[node] = relayout(values[node].detach(), "contiguous")
                self._holds.add(node)
                self._laid_out.add(node)
            self._note(node, values[node])
            for dead in (it for it in node.all_input_nodes if last_user[it] is node):
                del values[dead]
        return [values[node] for node in self._results]

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        if facts_of(node).shape is None or ops.is_constant(node, self._known):
            return call(node, args, kwargs)
        if op := ops.read(node, self._known):
            self._ops[node] = op
        else:
            self.outside[node] = "the executor does not take these sizes"
        if writes_in_place(node):
            args = (args[0].clone(), *args[1:])
        if node.target in FRONTS:
            dispatch = functools.partial(self._dispatch, node, args[0] if args else None)
            result = through_front(node.target, dispatch, args, kwargs)
            if result is not NotImplemented:
                return result
        if isinstance(op, ops.Planned):
            self.outside[node] = "unusual arguments"
        return call(node, args, kwargs)

    def _note(self, node: Node, value: Any) -> None:
        op, shape = self._ops.get(node), tuple(value.shape) if isinstance(value, Tensor) else ()
        if facts_of(node).shape is None:
            self._known[node] = value
        elif isinstance(op, ops.Reshape) and op.input.shape == shape:
            self._known[node] = self._ops.pop(node).input
        else:
            self._known[node] = Value(node, shape, ops.is_constant(node, self._known))
            if op:
                op.result = self._known[node]
        if isinstance(value, Tensor) and node.op == "placeholder":
            if value.dtype is not torch.float32 or not value.data_ptr():
                self.outside |= dict.fromkeys(node.users, "it reads an empty or unusual tensor")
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
        if not isinstance(self._ops.get(node), ops.Planned):
            if problem and node in self._ops:
                self._absorbed[node] = problem
            return operation.stock(operands, options)
        if problem is None or first is not given:
            self.outside[node] = "unusual arguments"
            return operation.stock(operands, options)
        images = operation.kind != "linear" and problem.layout == "contiguous"
        held = images and layouts_differ(first.shape) and node.args[0] in self._laid_out
        operands = (relayout(first, "channels_last") if held else first, *operands[1:])
        feeds, names = self._fused.get(node, (True, ()))
        step = self._steps[node] = layer.step(problem, Arrival(held, feeds, fuse=names), operands)
        if not (step.kernel.fused or step.kernel.pooling):
            self.outside[node] = f"it runs on {step.candidate.name}"
        elif isinstance(operation, Bilinear) and problem.changing_weights:
            self.outside[node] = "its weights change in every call"
        self._laid_out.add(node)
        if step.choice.hold:
            self._holds.add(node)
        result = step.solver(*operands)
        return relayout(result, "contiguous") if step.conditions.hold_output else result

    def lower(self) -> Lowered:
        known, steps = self._known, self._steps
        chosen = {
            self._ops[node]: Chosen(step.kernel, self._packer(node, step))
            for node, step in steps.items()
        }
        values = [known[node] for node in self._results]
        groups = fuse([*self._ops.values()], values, lambda op: _gathers(chosen[op].kernel))
        tensors = [
            (at, it) for at, it in enumerate(self._placeholders) if facts_of(it).shape is not None
        ]
        inputs = {at: known[node] for at, node in tensors if not known[node].constant}
        held = [
            at
            for at, (node, result) in enumerate(zip(self._results, self.expected, strict=True))
            if (node in self._holds or (self._between[at] and node in self._laid_out))
            and result.dim() == 4
            and layouts_differ(result.shape)
            and result.stride() == strides_of(result.shape, "contiguous")
        ]
        strides = [
            strides_of(it.shape, "channels_last") if at in held else it.stride()
            for at, it in enumerate(self.expected)
        ]
        program = lower(
            groups,
            chosen,
            [(value, self._arguments[at].stride()) for at, value in inputs.items()],
            [*zip(values, strides, strict=True)],
            in_bands=not any(self._layers(node).limits_memory() for node in steps),
        )
        for node, problem in self._absorbed.items():
            if observer := self._layers(node).observer:
                observer.absorbed(self._layers(node), problem)
        weights = [node for _, node in tensors if known[node].constant]
        results = [(value.shape, it) for value, it in zip(values, strides, strict=True)]
        return Lowered(
            program, [*inputs], weights, results, held, self._flushes, steps, self._absorbed
        )

    def _packer(self, node: Node, step: Step) -> Any:
        op, layer = self._ops[node], self._layers(node)
        assert isinstance(op, ops.Planned)
        source = op.weight and op.weight.node

        def packed(weights: Weights) -> Tensor:
            assert source
            return layer.packer(step.problem)(step.kernel, weights.unwatched(source), weights.guard)

        return packed


def _fused_calls(graph: Graph, results: list[Node]) -> dict[Node, tuple[bool, tuple[str, ...]]]:
    """For each layer, whether the graph goes on from its group, and what is fused after it."""
    known, found = recognise(graph, without_identities=True)
    groups = fuse([*found.values()], [known[node] for node in results], lambda _: False)
    return {
        it.op.result.node: (any(user.op != "output" for user in it.result.node.users), it.names())
        for it in groups
        if it.op
    }


def _gathers(kernel: Kernel) -> bool:
    return kernel.fused is not None and kernel.fused.gathers
