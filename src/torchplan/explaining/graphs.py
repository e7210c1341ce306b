"""Notes what graphs do: their programs' instructions, and what stays outside them."""

from collections import defaultdict
from typing import Any

from torchplan.common.trees import tensors_in
from torchplan.common.units import format_shape
from torchplan.explaining.draws import DrawRecorder
from torchplan.graph.program import Work
from torchplan.nouns.candidate import FUSED, STOCK
from torchplan.nouns.timing import Trial
from torchplan.report.rows import Graph, Row, TorchCall
from torchplan.runtime.choosing import Lowered
from torchplan.runtime.layer import Layer

EXECUTOR = "executor"  # what ran a call that has no candidates
_IN_BANDS = "in bands with its neighbours, whose time it shares"
_TOGETHER = "in one pass with other layers on its input, whose time it shares"


class GraphRecorder(DrawRecorder):
    def __init__(self, kernels: bool) -> None:
        super().__init__(kernels)
        self.graphs: dict[str, Graph] = {}
        self.outside_kernels: float | None = None
        self._runs: list[tuple[Any, Lowered, list[float]]] = []  # that are not in the rows yet
        self._others: dict[tuple[Any, ...], Row] = {}  # of calls that are no planned operation

    def _graph(self, layer: Layer) -> Graph:
        return self.graphs.setdefault(layer.name, Graph(layer=layer.name))

    def entered(self, layer: Layer, reason: str) -> None:
        self._graph(layer).uncaptured = reason

    def left_outside(self, root: Layer, layer: Layer, op: str, reason: str) -> None:
        calls, call = self._graph(root).torch_calls, TorchCall(layer.name, op, reason)
        calls += [call] * (call not in calls)

    def torch_call(self, layer: Layer, op: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        shape = next((tuple(it.shape) for it in tensors_in(args)), None)
        key = self._other_row(layer, op, shape, STOCK)
        return self._timing(key, "cpu", self.other_call)(layer, func, args, kwargs)

    def program_ran(self, layers: Any, lowered: Lowered, seconds: list[float]) -> None:
        self._runs.append((layers, lowered, seconds))

    def start_pass(self, discard_times: bool) -> None:
        self._count_runs()
        super().start_pass(discard_times)
        for graph in self.graphs.values():
            graph.native_calls = graph.instructions = 0

    def _count_runs(self) -> None:
        """After the pass, whose time this is no part of."""
        for layers, lowered, seconds in self._runs:
            graph = self._graph(layers.root)
            graph.native_calls += 1
            graph.instructions += len(seconds)
            for node, problem in lowered.absorbed.items():
                self._calls[layers(node).name, problem, FUSED] += 1
            seconds_of: defaultdict[tuple[Any, ...], float] = defaultdict(float)
            for works, taken in zip(lowered.program.work, seconds, strict=True):
                steps = [lowered.steps.get(work.node) for work in works]
                sizes = [max(step.problem.work(), 1) if step else 1 for step in steps]
                for work, size in zip(works, sizes, strict=True):
                    key = self._key_of(layers(work.node), work, lowered)
                    seconds_of[key, work.node] += taken * size / sum(sizes)
                    note = _TOGETHER if (row := self.rows[key]).op == "linear" else _IN_BANDS
                    if works[1:] and note not in row.note:
                        row.note = ", ".join(filter(None, [row.note, note]))
            for (key, _), taken in seconds_of.items():
                self._samples[key].append(taken)
                self._calls[key] += key[2] != FUSED
        self._runs.clear()

    def _key_of(self, layer: Layer, work: Work, lowered: Lowered) -> tuple[Any, ...]:
        """A layer's row has the time of the copies that it needs too."""
        step, problem = lowered.steps.get(work.node), lowered.absorbed.get(work.node)
        planned = (step.problem, step.candidate.name) if step else (problem, FUSED)
        if (key := (layer.name, *planned)) in self.rows:
            return key
        return self._other_row(layer, work.name, work.shape, EXECUTOR)

    def _other_row(self, layer: Layer, op: str, shape: Any, ran: str) -> tuple[Any, ...]:
        key = (layer.name, op, ran, shape)
        if key not in self.rows:
            self.rows[key] = self._others[key] = Row(
                layer=layer.name,
                type=type(layer.module()).__name__,
                op=op,
                direction="forward",
                shape=shape,
                problem=format_shape(shape) if shape else "",
                ran=ran,
                backend=ran,
                candidates=[Trial(ran)],
            )
        return key

    def finish(self, seconds: float) -> list[Row]:
        """With a graph, a last row has what the others leave of the pass."""
        self._count_runs()
        rows = super().finish(seconds)
        if not any(graph.native_calls for graph in self.graphs.values()):
            return rows
        others = {*map(id, self._others.values())}
        rows = sorted((row for row in rows if row.calls), key=lambda row: id(row) in others)
        rest = self.outside_kernels = max(seconds - sum(row.total for row in rows), 0.0)
        python = Row(
            layer="",
            type="",
            op="outside kernels",
            direction="forward",
            shape=None,
            problem="",
            ran="python",
            backend="python",
            calls=1,
            seconds=rest,
            share=rest / seconds,
            note="guards, the check of weights, views, and code that is in no graph",
        )
        return [*rows, python]
