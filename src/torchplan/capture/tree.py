"""A module and its descendants as stock PyTorch would have them, and what can change in them."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from torchplan.native import extension, private
from torchplan.nouns.candidate import FUSED
from torchplan.nouns.choice import AUTO
from torchplan.runtime.dispatcher import DISPATCHER, Dispatcher
from torchplan.runtime.fallback import PLAIN_TYPES

Reads = Mapping[str, set[str]]  # for each module, the attributes whose values a graph depends on

WEIGHT_TABLES = ("_parameters", "_buffers")
TABLES = ("_modules", *WEIGHT_TABLES)
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_ON_THE_WAY = ("forward", "_call_impl", "_wrapped_call_impl")  # from a call to its forward method
_PATCHED_BY_DYNAMO = ("__init__", "__setstate__")  # on nn.Module, by anyone's torch.compile


def is_immutable(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(is_immutable, value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype, torch.device)


def is_method_of(module: nn.Module, value: Any) -> bool:
    return type(value) is MethodType and value.__self__ is module


class Tree:
    """Names are from the root. A guard made first fails if anything changes while it is read."""

    def __init__(self, root: nn.Module) -> None:
        self.modules: dict[str, nn.Module] = dict(root.named_modules())
        found = ((name, vars(it).get(DISPATCHER)) for name, it in self.modules.items())
        self.dispatchers: dict[str, Dispatcher] = {
            name: dispatcher for name, dispatcher in found if dispatcher
        }

    def _state(self, name: str) -> dict[str, Any]:
        dispatcher = self.dispatchers.get(name)
        return vars(dispatcher.stock_twin() if dispatcher else self.modules[name])

    def weights(self) -> dict[int, Tensor]:
        """By their ids."""
        tables = (vars(it)[table] for it in self.modules.values() for table in WEIGHT_TABLES)
        return {id(it): it for table in tables for it in table.values() if it is not None}

    def obstacle(self) -> str:
        """Why the root cannot be captured as it is now, or nothing."""
        for name, module in self.modules.items():
            where = repr(name) if name else "the module"
            if private.is_compiled(module) and name:
                return f"{where} is scripted or compiled"
            if isinstance(module, nn.RNNBase):  # which Dynamo refuses
                return f"{where} is a {type(module).__name__}"
            if name and any(vars(module)[table] for table in HOOK_TABLES):
                return f"a hook on {where}"
            if name in self.dispatchers and _has_narrow_pin(self.dispatchers[name], module):
                return f"a pin on {where}, which has 16 bits"
            state = self._state(name)
            for method in _ON_THE_WAY:
                if method in state and not (
                    method == "forward" and is_method_of(module, state[method])
                ):
                    return f"other code has replaced {method} on {where}"
            if hidden := [key for table in TABLES for key in state[table] if key in state]:
                return f"an attribute hides {hidden[0]!r} of {where}"
        usual = all(map(_is_usual, self.weights().values()))
        return "" if usual else "weights that are not plain tensors on the CPU"

    def guard(self, reads: Reads | None) -> Any:
        """A quick test, on the root as its subject, that `describe` and `obstacle` are as now.

        Without `reads`, it is that no attribute has been set.
        """
        guard = extension.core.Guard()
        for name, module in self.modules.items():
            state = vars(module)
            keys = {*TABLES, *(self._state(name) if reads is None else reads.get(name, ()))}
            # An attribute would hide these. A scripted module's tables cannot be iterated.
            keys.update(*(state[table].keys() for table in TABLES))
            if not name:  # whose own methods lead back to the guard
                guard.entries(None, state, [*keys - {"forward"}])
            else:
                keys.update(_ON_THE_WAY, HOOK_TABLES, [DISPATCHER, "_compiled_call_impl"])
                guard.entries(state, state, None if reads is None else [*keys])
            guard.kind(module if name else None, type(module))
            tables = [state.get(table) for table in TABLES + HOOK_TABLES * bool(name)]
            for table in filter(lambda it: isinstance(it, dict), tables):
                guard.entries(table, table, None)
            if name and name in self.dispatchers:
                guard.entries(vars(self.dispatchers[name]), vars(self.dispatchers[name]), ["flags"])
        for weight in filter(_is_usual, self.weights().values()):
            guard.tensor(weight, False)
        return guard

    def describe(self, reads: Reads) -> list[Any]:
        """Equal for trees that a graph cannot tell apart. The values of weights play no part."""
        weights, kinds = self.weights(), dict.fromkeys(map(type, self.modules.values()))
        numbers = {key: at for at, key in enumerate([*map(id, self.modules.values()), *weights])}
        facts: list[Any] = [[*self.modules], *map(_methods_of, kinds)]
        facts += [
            (type(w), w.dtype, w.shape, w.stride(), w.requires_grad) for w in weights.values()
        ]
        for name, module in self.modules.items():
            state = self._state(name)
            facts.append(type(module))
            facts += ([(k, numbers.get(id(v))) for k, v in state[it].items()] for it in TABLES)
            keys = sorted({*reads.get(name, ()), "forward"} & state.keys())
            facts += ((key, _essence(module, state[key])) for key in keys)
        return facts

    def stock_copy(self) -> tuple[dict[str, nn.Module], list[Tensor]]:
        """Modules to trace, with nothing of ours on them, and their weights, which have no values.

        A tracer that saw the real weights would keep references to them.
        """
        with torch.inference_mode(False):
            weights = {key: _blank_like(weight) for key, weight in self.weights().items()}
        twins = {name: object.__new__(type(it)) for name, it in self.modules.items()}
        copies: defaultdict[int, Any] = defaultdict(lambda: None, weights)
        copies.update((id(self.modules[name]), twin) for name, twin in twins.items())
        for name, twin in twins.items():
            state = vars(twin)
            state.update(self._state(name))
            for table in TABLES:
                state[table] = copy.copy(state[table])
                state[table].update((key, copies[id(it)]) for key, it in [*state[table].items()])
            for key, value in state.items():
                if is_method_of(self.modules[name], value):
                    state[key] = MethodType(value.__func__, twin)
        return twins, [*weights.values()]


def _has_narrow_pin(dispatcher: Dispatcher, module: nn.Module) -> bool:
    """A graph would pose float32 problems, which the pin was not meant for."""
    pinned = any(pin.candidate not in (AUTO, FUSED) for pin in dispatcher.layer.plan.pins)
    return pinned and any(it.itemsize == 2 for it in module.parameters())


def _is_usual(weight: Tensor) -> bool:
    plain = type(weight) in PLAIN_TYPES and weight.is_cpu and weight.layout is torch.strided
    return plain and not (weight.is_quantized or weight.is_nested or weight.is_neg())


def _blank_like(weight: Tensor) -> Tensor:
    blank = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device="cpu")
    blank = nn.Parameter(blank, False) if type(weight) is nn.Parameter else blank
    vars(blank).update(vars(weight))
    return blank.requires_grad_(weight.requires_grad)


def _essence(module: nn.Module, value: Any) -> Any:
    if is_method_of(module, value):
        return value.__func__
    return repr(value) if is_immutable(value) else id(value)  # which tells 1 from 1.0 and True


def _methods_of(kind: type) -> list[tuple[str, Any]]:
    def own(base: type) -> Iterator[tuple[str, Any]]:
        for name, value in vars(base).items():
            if hasattr(type(value), "__get__") and name not in _PATCHED_BY_DYNAMO:
                yield name, value

    return [item for base in kind.__mro__ for item in own(base)]
