"""Working copies: some models serve their calls from a copy of themselves, or of a part.

A copy is often fused or converted, and so poses problems of its own. It stands in for its original
while it is tuned. The original then takes its plan, and passes that on to the copies to come.
"""

import contextlib
from collections.abc import Iterable, Iterator

from torch import nn

from torchplan.attaching import installation
from torchplan.attaching.attach import dispatcher_of
from torchplan.native import private
from torchplan.nouns.operation import Operands
from torchplan.planning.solver import Solver
from torchplan.runtime.layer import Layer
from torchplan.runtime.observer import Observer, Step
from torchplan.tuning import reachable

Copies = dict[nn.Module, str]  # each with the name of its original


def held_by(model: nn.Module) -> Copies:
    """Those that the model refers to, and that are not among its submodules."""
    held = (it for it in reachable.everything_from([model], ()) if isinstance(it, nn.Module))
    return _copies_among(held, model)


def _copies_among(modules: Iterable[nn.Module], model: nn.Module) -> Copies:
    own = set(map(id, model.modules()))
    others = {id(it): it for it in modules if id(it) not in own and not private.is_compiled(it)}
    sizes = {key: set(map(id, it.modules())) for key, it in others.items()}
    copies: Copies = {}
    passed: set[int] = set()
    for key in sorted(others, key=lambda key: -len(sizes[key])):
        if id(model) in sizes[key]:  # its parent, whose other children are no copies
            passed |= sizes[key]
        elif key not in passed:
            originals = (n for n, it in model.named_modules() if _is_copy(others[key], it))
            if (name := next(originals, None)) is not None:
                copies[others[key]] = name
                passed |= sizes[key]
    return copies


def _is_copy(module: nn.Module, original: nn.Module) -> bool:
    """Fusing takes layers away, and may add a few."""

    def weights(of: nn.Module) -> set[object]:
        known = (it for it in of.named_parameters() if not nn.parameter.is_lazy(it[1]))
        return {(name, weight.shape) for name, weight in known if weight.dim() > 1}

    if type(module) is not type(original):
        return False
    return 2 * len(weights(module) & weights(original)) > len(weights(module))


class Scout(Observer):
    """Notes which of the model's layers make a planned call, and which modules run at all."""

    def __init__(self) -> None:
        self._busy: set[str] = set()
        self._called: dict[int, nn.Module] = {}

    def watch(self, layer: Layer, step: Step, operands: Operands) -> Solver:
        self._busy.add(layer.name)
        return step.solver

    def watching(self) -> contextlib.AbstractContextManager[object]:
        def note(module: nn.Module, _: object) -> None:
            self._called[id(module)] = module

        return nn.modules.module.register_module_forward_pre_hook(note)

    def copies_that_ran(self, model: nn.Module) -> tuple[dict[str, nn.Module], list[str]]:
        """In the place of their originals: those that the model holds, and the names of others."""

        def stood_in(copies: Copies) -> dict[str, nn.Module]:
            return {
                name: copy
                for copy, name in copies.items()
                if any(id(it) in self._called for it in copy.modules())
                and not any(_is_inside(it, name) for it in self._busy)
            }

        held = stood_in(held_by(model))
        containers = (it for it in self._called.values() if it._modules)
        others = stood_in(_copies_among(containers, model))
        return held, [name for name in others if not any(_is_inside(name, it) for it in held)]


def _is_inside(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def _pass_on(source: Layer, target: Layer) -> None:
    target.plan, target.settings = source.plan.copy(), source.settings
    target.races = dict(source.races)


def _by_whole_name(own: installation.Layers, original: str) -> installation.Layers:
    return {f"{original}.{name}".strip("."): layer for name, layer in own.items()}


@contextlib.contextmanager
def following(
    layers: installation.Layers, copy: nn.Module, original: str, keep: bool = True
) -> Iterator[installation.Layers]:
    """A copy's layers under the original's names, and with its plans if changes are to be kept."""
    with installation.editing(copy, keep) as own:
        named = _by_whole_name(own, original)
        for name, layer in named.items() if keep else ():
            layer.settings = layers[original].settings
            if name in layers:
                _pass_on(layers[name], layer)
        yield named


def pass_plan_on(model: nn.Module) -> None:
    """To the copies that the model has made already."""
    for copy, original in held_by(model).items():
        with following(installation.layers_of(model), copy, original) as layers:
            for layer in layers.values():
                layer.packed.clear()


@contextlib.contextmanager
def standing_in(
    model: nn.Module, layers: installation.Layers, copies: dict[str, nn.Module], keep: bool
) -> Iterator[tuple[nn.Module, installation.Layers]]:
    """The model and its layers, with the copies in the place of their originals."""
    with contextlib.ExitStack() as stack:
        standing = dict(layers)
        for original, copy in copies.items():
            standing = {name: it for name, it in standing.items() if not _is_inside(name, original)}
            standing |= stack.enter_context(following(layers, copy, original, keep))
            if original:
                parent, _, key = original.rpartition(".")
                children = model.get_submodule(parent)._modules
                stack.callback(children.__setitem__, key, children[key])
                children[key] = copy
        yield copies.get("", model), standing
        for name in layers.keys() & standing.keys():
            _pass_on(standing[name], layers[name])


def inherits(copy: nn.Module) -> bool:
    """Whether a copy that was made while the model was watched has what its layers had."""
    leaves = (it for it in copy.modules() if not it._modules and installation.operations_in(it))
    return all(map(dispatcher_of, leaves))
