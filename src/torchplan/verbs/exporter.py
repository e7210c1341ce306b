"""Exporter: the runs of a model that lead from its example to an exported program."""

import contextlib
import json
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from torchplan.attaching.attach import dispatcher_of, suspended
from torchplan.common import accuracy
from torchplan.common.trees import tensors_in
from torchplan.compiling import axes, capturing, input_check, packaging, schemas
from torchplan.compiling.axes import Arguments, Axis
from torchplan.compiling.call_export import CallExporter, ExportResult, StockOperators
from torchplan.compiling.replaying import Replayer
from torchplan.errors import Error, ExampleError, summarize
from torchplan.native import private, private_compiler
from torchplan.verbs import load

_SUSPICIOUS = {torch.float16: 0.1, torch.bfloat16: 0.2}  # as a share of the largest output
_SUSPICIOUS_OTHERWISE = 1e-2
_MOST_BUILDS = 3


@contextlib.contextmanager
def as_example(complaint: str = "The model rejects the example.", hint: str = "") -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise ExampleError(f"{complaint} {summarize(error)}{hint}") from error


def _results(function: Callable[..., Any], arguments: Arguments) -> list[Tensor]:
    return [it.clone() for it in tensors_in(function(*arguments[0], **arguments[1]))]


def _watch_state(model: nn.Module) -> Callable[[], set[nn.Module]]:
    """Gives what finds the modules whose own weights have been changed or replaced since."""

    def own(module: nn.Module) -> list[Tensor]:
        return [*module.parameters(recurse=False), *module.buffers(recurse=False)]

    def marks(module: nn.Module) -> list[tuple[int, int]]:
        return [(id(it), private.version(it)) for it in own(module)]

    before = {it: (marks(it), own(it)) for it in model.modules()}  # which keeps the ids taken
    values = {it: [each.clone() for each in it.buffers(recurse=False)] for it in before}

    def has_changed(module: nn.Module) -> bool:
        now = [*module.buffers(recurse=False)]  # a batch norm raises no version
        return marks(module) != before[module][0] or accuracy.joint_error(now, values[module]) > 0

    return lambda: {*filter(has_changed, before)}


class Exporter:
    """`rewind` puts the model's state and the generators back."""

    def __init__(
        self, model: nn.Module, example: Arguments, varying: set[Axis], rewind: Callable[[], None]
    ) -> None:
        self._model, self._example, self._varying, self._rewind = model, example, varying, rewind
        tensors = [*tensors_in(example)]
        # The tracer would fix a size of 1.
        self._widened = {it: 2 for it in varying if tensors[it[0]].shape[it[1]] == 1}
        stateful = _watch_state(model)
        with as_example():
            self._expected = _results(model, copies := axes.resized(example, {}))
            self._stateful = stateful()
            rewind()
            for device in {torch.device("cpu"), *(it.device for it in tensors)}:
                torch.rand(1, device=device)  # so that a random model gives other results
            again = _results(model, axes.resized(example, {}))
        self._written = [private.version(it) > 1 for it in tensors_in(copies)]
        self._repeats = accuracy.joint_error(again, self._expected) == 0
        self._ones = set(varying)  # the axes that may have the size 1
        self._inputs = axes.inputs_of([*tensors_in(axes.resized(example, self._widened))])

    def allowance(self) -> float:
        """For a difference from the model. Narrow kernels round otherwise in another program."""
        usual = (_SUSPICIOUS.get(it.dtype, _SUSPICIOUS_OTHERWISE) for it in self._expected)
        bound = (dispatcher := dispatcher_of(self._model)) and dispatcher.layer.settings.bound
        return max(usual, default=0) + (2 * bound.max_error if bound else 0)

    def trace(self) -> tuple[Any, list[ExportResult]]:
        arguments = axes.resized(self._example, self._widened)
        given = {id(it): at for at, it in enumerate(tensors_in(arguments))}

        def varying(tensor: Tensor) -> list[int]:
            if (at := given.get(id(tensor))) is None:
                return [*range(tensor.dim())] if self._varying else []
            return [axis for own, axis in self._varying if own == at]

        exporter, replayer = CallExporter(bool(self._varying)), Replayer(varying, self._stateful)
        self._rewind()
        complaint = "The model rejects the example" + " with 2 for its dynamic sizes of 1." * bool(
            self._widened
        )
        # Under the mode, planned layers fall back to stock.
        with (
            capturing.captured_by(exporter.choose, replayer),
            BaseTorchFunctionMode(),
            as_example(complaint.rstrip(".") + "."),
        ):
            self._model(*arguments[0], **arguments[1])
        self._rewind()
        replayer.finish(bool(self._widened))
        for layer, step in (it for bundler in replayer.bundlers for it in bundler.steps()):
            exporter.note(layer, step)
        with capturing.captured_by(exporter.trace, replayer):
            return self._export(), exporter.results

    def _export(self) -> Any:
        def admit(_: nn.Module, *arguments: Any) -> Any:
            """It gives copies, so an input that the model writes to has to go past them."""
            tensors = [*tensors_in(arguments)]
            copies = tensors and schemas.admit_all(tensors, self._inputs.text())
            return axes.mapped(lambda at, it: it if self._written[at] else copies[at], arguments)

        arguments = axes.resized(self._example, self._widened)
        shapes = torch.export.ShapesCollection()
        for at, tensor in enumerate(tensors_in(arguments)):
            own = (axis for position, axis in self._varying if position == at)
            shapes[tensor] = dict.fromkeys(own, torch.export.Dim.AUTO)
        hint = " The tuned model still runs eagerly and under torch.compile."
        with (
            self._model.register_forward_pre_hook(admit, with_kwargs=True, prepend=True),
            as_example("torch.export cannot trace the model.", hint),
            StockOperators(bool(self._varying)),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "The tensor attributes? .*_flat_weights")  # an RNN's
            return torch.export.export(
                self._model,
                *arguments,
                dynamic_shapes=shapes if self._varying else None,
                strict=False,
            )

    def _restrict(self, program: Any, insists: bool) -> str:
        """Has the program refuse the sizes that it is not right for. Gives those that it takes."""
        if not (admits := program.graph.find_nodes(op="call_function", target=schemas.admit_all)):
            return ""
        assumed = axes.Assumptions(admits[0])
        fixed = self._varying.difference(*assumed.symbols.values())
        if refused := sorted(fixed if insists else fixed & self._widened.keys()):
            at, axis = refused[0]
            raise ExampleError(
                f"The model's code, or the compiler's for it, fixes the size of axis {axis} of "
                f"input {at}, so a package cannot let it vary. Leave it out of `dynamic`."
            )
        expected = assumed.applied_to(self._inputs, self._ones)
        if not input_check.takes(expected.text(), tensors_in(self._example)):
            raise ExampleError(
                "The model treats a size of 1 otherwise than larger ones, so no package takes "
                "both. Give an example with 2 or more along each dynamic axis."
            )
        admits[0].update_arg(1, expected.text())
        program.graph_module.recompile()
        return expected.described

    def _right_at_one(self, package: Path, groups: list[set[Axis]]) -> set[Axis]:
        """Operators are traced for sizes of 2 or more. A few differ at 1, as `squeeze` does."""
        usual = self._error(package, self._widened) if groups else 0
        limit, ones = max(self.allowance(), 3 * usual if usual < math.inf else 0), set[Axis]()
        for same in groups:
            if (
                not ones >= same
                and self._error(package, self._widened | dict.fromkeys(same, 1)) <= limit
            ):
                ones |= same
        return ones

    def _error(self, package: Path, sizes: dict[Axis, int]) -> float:
        """Against stock, on the example at other sizes."""
        try:
            self._rewind()
            with suspended(self._model):
                expected = _results(self._model, axes.resized(self._example, sizes))
            self._rewind()
            run = load.load_package(package, warm_up=False)
            actual = _results(run, axes.resized(self._example, sizes))
        except Exception:
            return math.inf
        finally:
            self._rewind()
        if not self._repeats:
            return 0 if [it.shape for it in actual] == [it.shape for it in expected] else math.inf
        return accuracy.joint_error(actual, expected)

    def build(self, program: Any, results: list[ExportResult], insists: bool, path: Path) -> str:
        """It builds again if the package turns out to take fewer sizes than was thought."""
        admits = program.graph.find_nodes(op="call_function", target=schemas.admit_all)
        for admit in admits:
            self._inputs = axes.without_needless_copies(admit, self._inputs)
        program.graph_module.recompile()
        takes, metadata = self._restrict(program, insists), self._metadata(program, results)
        for attempt in range(_MOST_BUILDS):
            built_with = [it.args[1] for it in admits]
            packaging.build(program, path, metadata)
            for admit in () if attempt else admits:
                self._ones = self._right_at_one(path, axes.Assumptions(admit).alike())
            takes = self._restrict(program, insists)
            if built_with == [it.args[1] for it in admits]:
                return takes
        raise Error("The compiler keeps assuming more about the sizes. Make fewer axes dynamic.")

    def _metadata(self, program: Any, results: list[ExportResult]) -> dict[str, str]:
        choices = [it._asdict() for it in results]
        inputs = [
            {"sizes": it.shape, "dtype": input_check.kind_of(it)[0], "device": it.device.type}
            for it in tensors_in(self._example)
        ]
        try:  # where a package would crash on zeros, this raises
            _run(program, axes.mapped(lambda _, it: torch.zeros_like(it), self._example))
        except Exception:
            inputs = []
        self._rewind()
        warm_up = json.dumps(inputs if self._repeats and not self._stateful else [])
        return {
            "torchplan.choices": json.dumps(choices),
            load.WARM_UP: warm_up,
            load.CONSTANTS: json.dumps(private_compiler.constants_in(self._example)),
        }

    def try_out(self, package: Path) -> float | None:
        """The difference from the model on the example, unless its results are random."""
        try:
            results = _results(load.load_package(package), axes.resized(self._example, {}))
        except Exception as error:
            raise Error(f"The package was built, and does not run. {summarize(error)}") from error
        return accuracy.joint_error(results, self._expected) if self._repeats else None


def _run(program: Any, arguments: Arguments) -> list[Tensor]:
    return _results(program.module(check_guards=False), arguments)
