"""Rehearsal: runs of a model on its examples, each from the same state."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from torchplan.attaching import wiring
from torchplan.runtime.observer import Observer
from torchplan.tuning.examples import Example, wants_backward
from torchplan.tuning.ledger import bytes_held
from torchplan.tuning.reach import is_unborn
from torchplan.tuning.snapshot import Snapshot


class Rehearsal:
    def __init__(
        self,
        model: nn.Module,
        layers: wiring.Layers,
        examples: list[Example],
        backward: bool,
        snapshot: Snapshot,
    ) -> None:
        self.model, self.layers, self.examples, self.backward = model, layers, examples, backward
        self._snapshot = snapshot

    def install(
        self, observer: Observer | None = None, holding: bool = False, capturing: Any = None
    ) -> None:
        for layer in self.layers.values():
            layer.observer = observer
        wiring.install(self.model, self.layers, holding, capturing)

    def run(self, example: Example, warm: bool = False) -> tuple[float, list[Tensor]]:
        """With `warm`, it is the second of two runs in a row that counts."""
        try:
            if warm:
                example.run_from(self._snapshot, self.model, self.backward)
                self._snapshot.rewind(weights=False)
            seconds, outputs = example.run_from(self._snapshot, self.model, self.backward)
            return seconds, [output.clone() for output in outputs]  # one may be a buffer
        finally:
            self._snapshot.rewind()

    def resident_bytes(self) -> int:
        inputs = (tensor for example in self.examples for tensor in example.tensors())
        return bytes_held([*self.model.parameters(), *self.model.buffers(), *inputs])

    def run_all(self) -> list[list[Tensor]]:
        return [self.run(example)[1] for example in self.examples]


@contextlib.contextmanager
def rehearsing(
    model: nn.Module, layers: wiring.Layers, given: Sequence[Any], backward: bool | None
) -> Iterator[Rehearsal]:
    examples = [Example(example, number) for number, example in enumerate(given, 1)]
    functions = [example.function for example in examples if example.function]
    _materialize(model, examples[0], functions)
    frugal = layers[""].settings.max_memory is not None
    with (
        tempfile.TemporaryFile() if frugal else contextlib.nullcontext() as spill,
        Snapshot(model.modules(), functions, spill) as snapshot,
    ):
        yield Rehearsal(
            model, layers, examples, wants_backward(model, examples, backward), snapshot
        )


def _materialize(model: nn.Module, example: Example, functions: list[Any]) -> None:
    """Lazy modules get their weights from their first call, which cannot be undone."""
    lazy = {m: m.training for m in model.modules() if is_unborn(m)}
    if not lazy:
        return
    with Snapshot(model.modules(), functions) as snapshot:
        try:
            for module in lazy:
                module.training = False
            example.run_from(snapshot, model, backward=False)
        finally:
            for module, training in lazy.items():
                module.training = training
