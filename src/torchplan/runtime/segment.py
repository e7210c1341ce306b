"""Segment: a stretch of a graph that is one native call, lowered once for each set of sizes."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, get_num_threads
from torch.fx import Graph
from torch.profiler import record_function

from torchplan import accuracy
from torchplan.errors import summarize
from torchplan.graph import ops
from torchplan.graph.program import Binding
from torchplan.native import memory, private
from torchplan.native.denormals import flushing
from torchplan.planning.terms import name_layer
from torchplan.runtime.choosing import Choosing, Lowered
from torchplan.runtime.standins import hold
from torchplan.text import layer_label

_MOST_PROGRAMS = 64
_FAR_OFF = 1e-2  # of the largest result. Rounding is for the checks of layers and of the model


class Segment:
    """`executable(graph, outside=...)` runs it with some nodes as torch calls."""

    def __init__(self, graph: Graph, layers: Any, executable: Callable[..., Any]) -> None:
        self._graph, self._layers, self._executable = graph, layers, executable
        self._inputs = sum(not ops.is_constant(it, {}) for it in graph.find_nodes(op="placeholder"))
        self._runners: dict[Any, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        with private.without_subclasses():
            key = [get_num_threads(), private.choice_switches()]
            for it in arguments[: self._inputs]:
                key.append((type(it), it.shape, it.stride()) if isinstance(it, Tensor) else it)
        runner = self._runners.get(signature := tuple(key))
        if runner is None:
            runner = self._prepare(arguments)
            if len(self._runners) >= _MOST_PROGRAMS:
                self._runners = dict([*self._runners.items()][_MOST_PROGRAMS // 4 :])
            self._runners[signature] = runner
        return runner(*arguments)

    def _prepare(self, arguments: tuple[Any, ...], on_copies: bool = False) -> Callable[..., Any]:
        with private.without_subclasses():
            choosing = Choosing(self._graph, self._layers, arguments)
        if outside := choosing.outside:
            return self._executable(self._graph, outside=outside)
        try:
            with private.unobserved():
                runner = _Runner(choosing.lower(), self._layers, self._inputs)
                error = accuracy.joint_error(runner.results(arguments, False), choosing.expected)
            if error <= _FAR_OFF:
                return runner
            reason = f"its program was off by {error:.0e} of the largest result"
        except Exception as failure:
            reason = f"making its program raised {summarize(failure)}"
        if not on_copies:  # another thread may have been writing to the weights
            copies = map(copy.deepcopy, arguments[self._inputs :])
            return self._prepare((*arguments[: self._inputs], *copies), True)
        root = self._layers.root
        root.warn_once(
            f"{root.name} program",
            f"Part of {name_layer(root.name)} runs layer by layer, because {reason}.",
        )
        return self._executable(self._graph, outside=dict.fromkeys(self._graph.nodes, reason))


class _Runner:
    def __init__(self, lowered: Lowered, layers: Any, inputs: int) -> None:
        self._lowered, self._layers, self._inputs = lowered, layers, inputs
        self._binding: Binding | None = None

    def __call__(self, *arguments: Any) -> list[Tensor]:
        results = self.results(arguments, True)
        for at in self._lowered.held:
            hold(results[at])
        return results

    def results(self, arguments: tuple[Any, ...], watched: bool) -> list[Tensor]:
        lowered, binding, weights = self._lowered, self._binding, arguments[self._inputs :]
        if not (
            binding
            and all(map(operator.is_, weights, binding.weights))
            and binding.guard.holds(None, get_num_threads())
        ):
            self._binding = binding = None  # so that old and new packed weights do not add up
            given = dict(zip(lowered.weights, weights, strict=True))
            binding = lowered.program.bind(given)
            self._binding = binding if binding.guard.holds() else None  # as in PackedWeights
        results = [
            memory.in_huge_pages(torch.empty_strided(*it, dtype=torch.float32, device="cpu"))
            for it in lowered.results
        ]
        with private.without_subclasses():
            addresses = [
                *map(Tensor.data_ptr, [*map(arguments.__getitem__, lowered.inputs), *results])
            ]
        run = flushing(lowered.program.run) if lowered.flushes else lowered.program.run
        if watched and (observer := self._layers.root.observer):
            seconds = run(addresses, binding, timed=True)
            observer.program_ran(self._layers, lowered, seconds)
        elif watched and private.is_profiling():
            for at in range(len(lowered.program.work)):
                with record_function(self._label(at)):
                    run(addresses, binding, at)
        else:
            run(addresses, binding)
        return results

    def _label(self, instruction: int) -> str:
        labels = []
        for work in self._lowered.program.work[instruction]:
            step = self._lowered.steps.get(work.node)
            ran = step.candidate.name if step and work.name != "copy" else work.name
            labels.append(f"{layer_label(self._layers(work.node).name)} forward: {ran}")
        return f"torchplan {' + '.join(labels)}"
