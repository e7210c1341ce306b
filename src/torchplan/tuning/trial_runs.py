"""TrialRuns: runs of a model on its examples, each from the same state."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from torchplan.attaching import installation
from torchplan.common import accuracy
from torchplan.native import private
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import Observer
from torchplan.tuning import copies, model_digest
from torchplan.tuning.answers import Answers, values_in
from torchplan.tuning.examples import Example, wants_backward
from torchplan.tuning.memory_tracker import bytes_held
from torchplan.tuning.reachable import is_unborn
from torchplan.tuning.snapshot import Snapshot

_SAMPLE = 256  # elements that are kept of each gradient, under max_memory


class TrialRuns:
    """The examples call `callee`. It is the model, unless a working copy stands in for that."""

    def __init__(
        self,
        model: nn.Module,
        layers: installation.Layers,
        examples: list[Example],
        backward: bool,
        snapshot: Snapshot,
        callee: nn.Module,
    ) -> None:
        self.model, self.layers, self.examples, self.backward = model, layers, examples, backward
        self._snapshot, self._callee = snapshot, callee
        self.out_of_reach: list[str] = []  # parts whose copies ran, and will not get the plan

    def install(
        self, observer: Observer | None = None, holding: bool = False, capturing: Any = None
    ) -> None:
        for layer in self.layers.values():
            layer.observer = observer
        installation.install(self.model, self.layers, holding, capturing)

    def time(self, example: Example, warm: bool = False) -> float:
        """With `warm`, it is the second of two runs in a row that counts."""
        try:
            if warm:
                example.run_from(self._snapshot, self._callee, self.backward)
                self._snapshot.rewind(weights=False)
            return example.run_from(self._snapshot, self._callee, self.backward).seconds
        finally:
            self._snapshot.rewind()

    @contextlib.contextmanager
    def unattended(self) -> Iterator[Callable[[], None]]:
        """Gives what runs all examples, on any thread. The state is put back only at the end."""

        def run() -> None:
            for example in self.examples:
                example.run(self._callee, self.backward)

        try:
            yield run
        finally:
            self._snapshot.rewind()

    def run(self, example: Example) -> tuple[float, Answers]:
        try:
            run = example.run_from(self._snapshot, self._callee, self.backward)
            gradients = [self._kept(it) for it in run.gradients if _is_plain(it)]
            return run.seconds, Answers([*values_in(run.result)], gradients)
        finally:
            self._snapshot.rewind()

    def result_of(self, example: Example, keep: Callable[[Any], Any]) -> Any:
        """`keep` copies it, before the model's state is put back."""
        try:
            return keep(example.run_from(self._snapshot, self._callee, self.backward).result)
        finally:
            self._snapshot.rewind()

    def capturing(self, more: list[Layer]) -> list[str]:
        """The layers that want a graph by the plan, or would if `more` had a narrow candidate."""
        hopeful = {
            it for it in more if it.settings.capture and any(map(it.may_fuse, it.plan.choices))
        }
        return [name for name, it in self.layers.items() if it in hopeful or it.wants_graph()]

    def _kept(self, gradient: Tensor) -> Tensor:
        frugal = self.layers[""].settings.max_memory is not None
        return accuracy.sample_of(gradient, _SAMPLE) if frugal else gradient.detach()

    def digest(self, example: Example) -> str:
        """Another model or example has another."""
        return model_digest.digest(
            self._callee, [example.given, (self.backward, private.any_autocast())]
        )

    def resident_bytes(self) -> int:
        inputs = (tensor for example in self.examples for tensor in example.tensors())
        return bytes_held([*self.model.parameters(), *self.model.buffers(), *inputs])

    def run_all(self) -> list[Answers]:
        return [self.run(example)[1] for example in self.examples]

    def find_working_copies(self) -> dict[str, nn.Module]:
        """If the model makes and keeps some, it is left as that call has left it."""
        model, existing = self.model, copies.held_by(self.model)
        unusual = bool(existing) or type(model).__call__ is not nn.Module.__call__
        if any(map(private.is_compiled, model.modules())):  # a hook would have it compiled anew
            return {}
        for example in (it for it in self.examples if it.function or unusual):
            self.install(scout := copies.Scout())
            with scout.watching():
                example.run_from(self._snapshot, model, self.backward)
            held, others = scout.copies_that_ran(model)
            rebuilt = (n for n, it in held.items() if not (it in existing or copies.inherits(it)))
            self.out_of_reach += [*others, *rebuilt]
            if held:
                return held
            self._snapshot.rewind()
        return {}


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not (tensor.is_sparse or tensor.is_nested or tensor.is_meta)


@contextlib.contextmanager
def trial_runs(
    model: nn.Module,
    layers: installation.Layers,
    given: Sequence[Any],
    backward: bool | None,
    keep: bool = True,
) -> Iterator[TrialRuns]:
    """`keep` is as in `installation.editing`, for the model's working copies."""
    examples = [Example(example, number, model) for number, example in enumerate(given, 1)]
    functions = [example.function for example in examples if example.function]
    _materialize(model, examples[0], functions)
    frugal = layers[""].settings.max_memory is not None
    with (
        tempfile.TemporaryFile() if frugal else contextlib.nullcontext() as spill,
        Snapshot(model.modules(), functions, spill) as snapshot,
    ):
        backward = wants_backward(model, examples, backward)
        runs = TrialRuns(model, layers, examples, backward, snapshot, model)
        working = {} if frugal else runs.find_working_copies()
        if not working:
            yield runs
            return
        with (
            copies.standing_in(model, layers, working, keep) as (subject, standing),
            Snapshot(model.modules(), functions) as settled,
        ):
            on_copies = TrialRuns(subject, standing, examples, backward, settled, model)
            on_copies.out_of_reach = runs.out_of_reach
            yield on_copies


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
