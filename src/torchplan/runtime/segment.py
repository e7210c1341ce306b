"""Segment: a stretch of a graph that is one native call, lowered once for a range of sizes."""

import copy
import functools
import logging
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads
from torch.fx import Graph, Node
from torch.profiler import record_function

from torchplan.common import accuracy
from torchplan.common.shapes import Shape
from torchplan.common.text import layer_label
from torchplan.errors import summarize
from torchplan.graph import composites, readers
from torchplan.graph.program import Binding, Sized
from torchplan.graph.sizes import decoded
from torchplan.native import memory, private
from torchplan.native.denormals import flushing
from torchplan.nouns.rules import DEFAULT_TOLERANCE
from torchplan.planning.constraints import name_layer
from torchplan.runtime import caches, turns
from torchplan.runtime.channels_last import hold
from torchplan.runtime.choosing import Choosing, Lowered
from torchplan.runtime.inputs import describe
from torchplan.runtime.ranges import Range

_MOST_SIZES, _MOST_PROGRAMS = 64, 16
_FAR_OFF = 1e-2  # of the largest result. Rounding is for the checks of layers and of the model
_FAR_OFF_IN_16_BITS = 1e-1  # where a sum in another order changes every later rounding
_DRIFT, _NEVER_RIGHT = 10, 0.5  # the same in narrow formats, in multiples of their tolerance

_log = logging.getLogger("torchplan")
_may_attend = torch.backends.cuda.flash_sdp_enabled  # which holds for the CPU too

Runner = Callable[..., Any]  # for a program, `_Bound._run` at one size


class _Made(NamedTuple):
    """What was made for one call, and may serve others of its kind."""

    kind: tuple[Any, ...]
    range: Range
    at: Callable[[list[int]], Runner]


class Segment:
    """`executable(graph, outside=...)` runs it with some nodes as torch calls."""

    def __init__(self, graph: Graph, layers: Any, executable: Callable[..., Any]) -> None:
        self._graph, self._layers, self._executable = graph, layers, executable
        self._inputs = sum(
            not readers.is_constant(it, {}) for it in graph.find_nodes(op="placeholder")
        )
        self._runners: dict[Any, Runner] = {}
        self._made: list[_Made] = []

    def __call__(self, *arguments: Any) -> Any:
        with private.without_subclasses():
            given = (*map(describe, arguments[: self._inputs]),)
        infers = private.forward_gradients() or torch.is_inference_mode_enabled()
        switches = (private.choice_switches(), _may_attend(), infers)
        signature = (given, get_num_threads(), switches)
        runner = self._runners.get(signature)
        if runner is None:
            runner = self._find(signature, arguments)
            if len(self._runners) >= _MOST_SIZES:
                self._runners = dict([*self._runners.items()][_MOST_SIZES // 4 :])
            self._runners[signature] = runner
        return runner(*arguments)

    def _find(self, signature: tuple[Any, ...], arguments: tuple[Any, ...]) -> Runner:
        kind = (*signature[1:], *map(type, arguments[: self._inputs]))
        for made in self._made:
            if made.kind == kind and (sizes := made.range.sizes_for(signature[0])) is not None:
                return made.at(sizes)
        made = _Made(kind, *self._prepare(arguments))
        if not made.range.is_one_call:
            self._made = [made, *self._made[: _MOST_PROGRAMS - 1]]
        return made.at(made.range.values)

    def _prepare(self, arguments: tuple[Any, ...], on_copies: bool = False) -> tuple[Range, Any]:
        with private.without_subclasses():
            choosing = Choosing(self._graph, self._layers, arguments, exact=on_copies)
        if outside := choosing.outside:
            return choosing.range(), self._cut(outside)
        try:
            with private.unobserved():
                bound = _Bound(lowered := choosing.lower(), self._layers, self._inputs)
                sizes = choosing.range()
                results = bound.results(bound.call_at(sizes.values), arguments, False)
                error = accuracy.joint_error(results, choosing.expected)
            if error <= far_off(self._graph, lowered):
                return sizes, bound.at
            reason = f"its program was off by {error:.0e} of the largest result"
        except Exception as failure:
            _log.debug("A segment was not lowered.", exc_info=True)
            reason = f"making its program raised {summarize(failure)}"
        if not on_copies:  # another thread may have been writing to the weights
            copies = map(copy.deepcopy, arguments[self._inputs :])
            return self._prepare((*arguments[: self._inputs], *copies), True)
        root = self._layers.root
        root.warn_once(
            f"{root.name} program",
            f"Part of {name_layer(root.name)} runs layer by layer, because {reason}.",
        )
        return choosing.range(), self._cut(dict.fromkeys(self._graph.nodes, reason))

    def _cut(self, outside: dict[Node, str]) -> Callable[[list[int]], Runner]:
        runner = self._executable(self._graph, outside=outside)
        return lambda _: runner


def far_off(graph: Graph, lowered: Lowered) -> float:
    """The error from which a program is wrong, beside the same calls made one by one."""
    rounds = any(it.target is composites.rounded for it in graph.nodes)
    formats = (it.candidate.lowers_to or "float32" for it in lowered.steps.values())
    narrow = max((DEFAULT_TOLERANCE[it] for it in formats), default=0.0)
    return max(_FAR_OFF_IN_16_BITS if rounds else _FAR_OFF, min(_DRIFT * narrow, _NEVER_RIGHT))


class _Call(NamedTuple):
    """A program, and its results' sizes and strides, for one call's sizes."""

    sized: Sized
    results: list[tuple[Shape, Shape]]
    checked: list[Any]  # gets an item once the program is known to stay inside its buffers


class _Bound:
    """A program with its weights, which all sizes share."""

    def __init__(self, lowered: Lowered, layers: Any, inputs: int) -> None:
        self._lowered, self._layers, self._inputs = lowered, layers, inputs
        self._binding: Binding | None = None

    def call_at(self, sizes: list[int]) -> _Call:
        results = [(decoded(it, sizes), decoded(its, sizes)) for it, its in self._lowered.results]
        return _Call(self._lowered.program.at(sizes), results, [])

    def at(self, sizes: list[int]) -> Runner:
        return functools.partial(self._run, self.call_at(sizes))

    def _run(self, call: _Call, *arguments: Any) -> list[Tensor]:
        results = self.results(call, arguments, True)
        for at in self._lowered.held:
            hold(results[at])
        return results

    def results(self, call: _Call, arguments: tuple[Any, ...], watched: bool) -> list[Tensor]:
        lowered, binding, weights = self._lowered, self._binding, arguments[self._inputs :]
        if not (
            binding
            and all(map(operator.is_, weights, binding.weights))
            and binding.guard.holds(None, get_num_threads())
        ):
            if binding:
                self._layers.root.warn_of_other_weights()
            self._binding = binding = None  # so that old and new packed weights do not add up
            given = dict(zip(lowered.weights, weights, strict=True))
            binding = lowered.program.bind(given)
            self._binding = binding if binding.guard.holds() else None  # as in PackedWeights
        results = [
            caches.grown(arguments[lowered.caches[at]], *it)
            if at in lowered.caches
            else memory.in_huge_pages(torch.empty_strided(*it, dtype=torch.float32, device="cpu"))
            for at, it in enumerate(call.results)
        ]
        with private.without_subclasses():
            inputs = [
                arguments[at].contiguous() if at in lowered.dense else arguments[at]
                for at in lowered.inputs
            ]
            addresses = [*map(Tensor.data_ptr, inputs + results)]
            if not call.checked:
                extents = [memory.extent(it)[1] for it in inputs + results]
                call.checked.append(call.sized.core.check(extents, len(inputs), binding.addresses))
        turns.end()
        run: Runner = functools.partial(lowered.program.run, call.sized)
        run = flushing(run) if lowered.flushes else run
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
