"""Makes a captured graph a Python function: segments on the executor, and torch calls between."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, Node

from torchplan.candidates import HANDLERS, OPERATION_OF, through_handler
from torchplan.graph import relayout
from torchplan.graph.facts import facts_of
from torchplan.graph.partition import WHY, partition
from torchplan.graph.rewrite import RESPELT
from torchplan.graph.training import FUSED_LAYER, TRAINED
from torchplan.nouns.candidate import FUSED
from torchplan.nouns.choice import LayerPlan
from torchplan.nouns.operation import Bilinear, Dispatch
from torchplan.planning.constraints import Constraints
from torchplan.runtime.dispatcher import Dispatcher
from torchplan.runtime.fused import FusedLayer
from torchplan.runtime.layer import Layer
from torchplan.runtime.relayout import in_order
from torchplan.runtime.segment import Segment


class Layers:
    """Those of a captured module, for the nodes of its graph."""

    def __init__(self, modules: dict[str, nn.Module], dispatchers: dict[str, Dispatcher]) -> None:
        self.root = root = dispatchers[""].layer
        self._layers = {
            name: dispatchers[name].layer
            if name in dispatchers
            else Layer(module, f"{root.name}.{name}".lstrip("."), LayerPlan(), root.settings)
            for name, module in modules.items()
        }
        self._dispatchers = {
            name: weakref.proxy(it) for name, it in dispatchers.items() if it.flags.dispatches
        }

    def __call__(self, node: Node) -> Layer:
        return self._layers[facts_of(node).layer]

    def segment(self, graph: Graph, executable: Callable[..., Any]) -> Callable[..., Any]:
        return Segment(graph, self, executable)

    def dispatch_for(self, dispatcher: Dispatcher) -> Dispatch:
        return dispatcher.dispatch

    def objection(self, node: Node) -> str:
        """What the plan has against running a node on the executor."""
        if node.meta.get(TRAINED):
            return "it is part of training"
        return self.objection_in(facts_of(node).layer, node)

    def may_fuse(self, node: Node) -> bool:
        """Into a layer for training, which has no choice of kernels but for a weight."""
        name, operation = facts_of(node).layer, OPERATION_OF.get(node.target)  # type: ignore[arg-type]
        layer = self._layers[name]
        if isinstance(operation, Bilinear):
            return name in self._dispatchers and not self.objection_in(name, node)
        op = operation.name if operation else "conv2d"
        constraints = [
            Constraints.about(layer.plan, layer.settings, op, it) for it in ("forward", "backward")
        ]
        pins = {it.pin for it in constraints} - {None, FUSED} if operation else set()
        return not (self.objection_in(name, node) or pins)

    def objection_in(self, name: str, node: Node) -> str:
        layer, operation = self._layers[name], OPERATION_OF.get(node.target)  # type: ignore[arg-type]
        op = operation.name if operation else "conv2d"
        constraints = Constraints.about(layer.plan, layer.settings, op, "forward")
        if self.root.observer and self.root.observer.cuts_programs:
            return "each call is watched"
        if constraints.excludes_fusion():
            return "fusion is excluded"
        if node.meta.get(RESPELT) and operation and not layer.plans(op):
            return "the plan is from before such calls were planned"
        chooses = operation is None or operation.kind in ("conv", "linear", "pool", "attention")
        return "" if chooses or not constraints.pin else f"it is pinned to {constraints.pin}"

    def torch_call(self, node: Node) -> Callable[..., Any] | None:
        """What makes a torch call, unless that can be made as it is."""
        target, layer, dispatcher = (
            node.target,
            self(node),
            self._dispatchers.get(facts_of(node).layer),
        )
        if it := node.meta.get(FUSED_LAYER):
            return FusedLayer(it, layer, None if it.norm is None else self._layers[it.norm])
        if target is relayout.in_order:
            plans = [self._layers[name].plan for name in node.meta.get(relayout.ORIGINS, ())]
            holds = [any(it.hold for it in plan.choices.values()) for plan in plans]
            return functools.partial(in_order, may_hold=bool(holds) and all(holds))
        if (
            dispatcher
            and target in HANDLERS
            and (layer.plans(_name(target)) or RESPELT not in node.meta)
        ):
            if layer.observer and not node.meta.get(TRAINED):
                layer.observer.left_outside(self.root, layer, _name(target), node.meta.get(WHY, ""))
            return functools.partial(_planned_call, self.dispatch_for, dispatcher, target)
        if not (layer.observer and node.meta.get(WHY)) or node.meta.get(TRAINED):
            return None
        layer.observer.left_outside(self.root, layer, _name(target), node.meta[WHY])
        if isinstance(target, str) and not hasattr(Tensor, target):
            return None
        function = getattr(Tensor, target) if isinstance(target, str) else target
        return functools.partial(layer.observer.torch_call, layer, _name(target), function)


def _name(target: Any) -> str:
    operation = OPERATION_OF.get(target)
    return operation.name if operation else getattr(target, "__name__", str(target))


def _planned_call(
    dispatch_for: Any, dispatcher: Dispatcher, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    result = through_handler(function, dispatch_for(dispatcher), args, kwargs)
    return function(*args, **kwargs) if result is NotImplemented else result


def executable(graph: Graph, layers: Layers, outside: Any = None) -> Callable[..., Any]:
    """`outside` has reasons to keep some nodes off the executor.

    A graph's nodes refer to each other, and so wait for the cycle collector. All that leads to the
    weights is therefore an argument, and no part of the graph.
    """
    outer, segments = partition(graph, lambda it: (outside or {}).get(it) or layers.objection(it))
    again = functools.partial(executable, layers=layers)
    functions: list[Any] = [layers.segment(each, again) for each in segments]
    first = next(iter(outer.nodes))
    for node in [it for it in outer.nodes if it.op.startswith("call") and "facts" in it.meta]:
        if function := layers.torch_call(node):
            with outer.inserting_before(first):
                first = outer.placeholder(f"call{len(functions)}")
            functions.insert(0, function)
            node.op, node.target, node.args = "call_method", "__call__", (first, *node.args)
    code = outer.python_code("self")
    namespace = dict(code.globals)
    exec(code.src, namespace)
    return functools.partial(namespace.pop("forward"), None, *functions)
