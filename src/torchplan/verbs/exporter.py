"""Exporter: the runs of a model that lead from its example to an exported program."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from torchplan import accuracy
from torchplan.attaching.attach import router_of, suspended
from torchplan.compiling import admission, axes, capturing, schemas
from torchplan.compiling.axes import Arguments, Axis
from torchplan.compiling.carrying import Carrier, Fate, Recurrences
from torchplan.compiling.replaying import Replayer
from torchplan.errors import Error, ExampleError, summarize
from torchplan.native import private
from torchplan.trees import tensors_in
from torchplan.verbs import load

_SUSPICIOUS = {torch.float16: 0.1, torch.bfloat16: 0.2}  # as a share of the largest output
_SUSPICIOUS_OTHERWISE = 1e-2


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


class Exporter:
    """`rewind` puts the model's state and the generators back."""

    def __init__(
        self, model: nn.Module, example: Arguments, varying: set[Axis], rewind: Callable[[], None]
    ) -> None:
        self._model, self._example, self._varying, self._rewind = model, example, varying, rewind
        tensors = [*tensors_in(example)]
        # The tracer would fix a size of 1.
        self._widened = {it: 2 for it in varying if tensors[it[0]].shape[it[1]] == 1}
        state = [private.version(it) for it in model.state_dict().values() if torch.is_tensor(it)]
        with as_example():
            self._expected = _results(model, copies := axes.resized(example, {}))
            again = _results(model, axes.resized(example, {}))
        self._written = [private.version(it) > 1 for it in tensors_in(copies)]
        self._repeats = accuracy.joint_error(again, self._expected) == 0
        after = [private.version(it) for it in model.state_dict().values() if torch.is_tensor(it)]
        self._is_pure = self._repeats and state == after
        self._terms = axes.terms_of([*tensors_in(axes.resized(example, self._widened))])

    def allowance(self) -> float:
        """For a difference from the model. Narrow kernels round otherwise in another program."""
        usual = (_SUSPICIOUS.get(it.dtype, _SUSPICIOUS_OTHERWISE) for it in self._expected)
        bound = (router := router_of(self._model)) and router.layer.settings.bound
        return max(usual, default=0) + (2 * bound.max_error if bound else 0)

    def trace(self) -> tuple[Any, list[Fate]]:
        arguments = axes.resized(self._example, self._widened)
        given = {id(it): at for at, it in enumerate(tensors_in(arguments))}

        def varying(tensor: Tensor) -> list[int]:
            if (at := given.get(id(tensor))) is None:
                return [*range(tensor.dim())] if self._varying else []
            return [axis for own, axis in self._varying if own == at]

        carrier, replayer = Carrier(bool(self._varying)), Replayer(varying)
        self._rewind()
        complaint = "The model rejects the example" + " with 2 for its dynamic sizes of 1." * bool(
            self._widened
        )
        # The mode shuts the gate.
        with (
            capturing.captured_by(carrier.settle, replayer),
            BaseTorchFunctionMode(),
            as_example(complaint.rstrip(".") + "."),
        ):
            self._model(*arguments[0], **arguments[1])
        self._rewind()
        replayer.finish(bool(self._widened))
        for layer, step in (it for bundler in replayer.bundlers for it in bundler.steps()):
            carrier.note(layer, step)
        with capturing.captured_by(carrier.trace, replayer):
            return self._export(), carrier.fates

    def _export(self) -> Any:
        def admit(_: nn.Module, *arguments: Any) -> Any:
            """It gives copies, so an input that the model writes to has to go past them."""
            tensors = [*tensors_in(arguments)]
            copies = tensors and schemas.admit_all(tensors, self._terms.text())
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
            Recurrences(),
        ):
            return torch.export.export(
                self._model,
                *arguments,
                dynamic_shapes=shapes if self._varying else None,
                strict=False,
            )

    def restrict(self, program: Any, insists: bool) -> str:
        """Has the program refuse the sizes that it is not right for. Gives those that it takes."""
        if not (admits := program.graph.find_nodes(op="call_function", target=schemas.admit_all)):
            return ""
        assumed = axes.Assumptions([it.meta["val"] for it in admits[0].args[0]])
        fixed = self._varying.difference(*assumed.symbols.values())
        if refused := sorted(fixed if insists else fixed & self._widened.keys()):
            at, axis = refused[0]
            raise ExampleError(
                f"The model's code fixes the size of axis {axis} of input {at}, so a package cannot "
                "let it vary. Leave it out of `dynamic`."
            )
        usual = self._error(program, self._widened)
        limit, ones = max(self.allowance(), 3 * usual if usual < math.inf else 0), set[Axis]()
        for same in assumed.alike():
            if (
                not ones >= same
                and self._error(program, self._widened | dict.fromkeys(same, 1)) <= limit
            ):
                ones |= same
        if not ones >= self._widened.keys():
            raise ExampleError(
                "The model treats a size of 1 otherwise than larger ones, so no package takes both. "
                "Give an example with 2 or more along each dynamic axis."
            )
        terms = assumed.applied_to(self._terms, ones)
        admits[0].update_arg(1, terms.text())
        program.graph_module.recompile()
        return terms.described

    def _error(self, program: Any, sizes: dict[Axis, int]) -> float:
        """Against stock, on the example at other sizes."""
        self._rewind()
        try:
            with suspended(self._model):
                expected = _results(self._model, axes.resized(self._example, sizes))
            self._rewind()
            actual = _run(program, axes.resized(self._example, sizes))
        except Exception:
            return math.inf
        finally:
            self._rewind()
        if not self._repeats:
            return 0 if [it.shape for it in actual] == [it.shape for it in expected] else math.inf
        return accuracy.joint_error(actual, expected)

    def metadata(self, program: Any, fates: list[Fate]) -> dict[str, str]:
        choices = [it._asdict() for it in fates]
        inputs = [
            {"sizes": it.shape, "dtype": admission.kind_of(it)[0], "device": it.device.type}
            for it in tensors_in(self._example)
        ]
        try:  # where a package would crash on zeros, this raises
            _run(program, axes.mapped(lambda _, it: torch.zeros_like(it), self._example))
        except Exception:
            inputs = []
        self._rewind()
        warm_up = json.dumps(inputs if self._is_pure else [])
        return {"torchplan.choices": json.dumps(choices), load.WARM_UP: warm_up}

    def try_out(self, package: Path) -> float | None:
        """The difference from the model on the example, unless its results are random."""
        try:
            results = _results(load.load_package(package), axes.resized(self._example, {}))
        except Exception as error:
            raise Error(f"The package was built, and does not run. {summarize(error)}") from error
        return accuracy.joint_error(results, self._expected) if self._repeats else None


def _run(program: Any, arguments: Arguments) -> list[Tensor]:
    return _results(program.module(check_guards=False), arguments)
