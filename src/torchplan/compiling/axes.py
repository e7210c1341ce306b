"""Which axes of a package's inputs may vary, and what its graph assumes about their sizes."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.fx import Node

from torchplan.common.trees import map_leaves, tensors_in
from torchplan.compiling import input_check, schemas
from torchplan.errors import ExampleError, UsageError
from torchplan.graph.strided import order_of
from torchplan.graph.words import Formulas
from torchplan.native import private_compiler

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Dynamic = bool | Sequence[int] | Mapping[str | int, Sequence[int]]
Axis = tuple[int, int]  # an input's position among the tensors, and its axis

_SIZE = re.compile(r"(L\['t(\d+)'\]\.size\(\)\[(\d+)\])")
_MOST_SHOWN = 8


def mapped(function: Callable[[int, Tensor], Any], arguments: Arguments) -> Arguments:
    """The function also gets each tensor's position."""
    positions = iter(range(len([*tensors_in(arguments)])))
    return map_leaves(
        lambda it: function(next(positions), it) if isinstance(it, Tensor) else it, arguments
    )


def wanted_axes(dynamic: Dynamic, arguments: Arguments, names: Sequence[str]) -> set[Axis]:
    """`names` are those of forward's parameters."""
    args, kwargs = arguments
    keys = [(at, *names[at : at + 1]) for at, it in enumerate(args) for _ in tensors_in(it)]
    keys += [(name,) for name, it in kwargs.items() for _ in tensors_in(it)]
    tensors = [*tensors_in(arguments)]
    if isinstance(dynamic, bool):
        sizes = (
            ((at, axis), n) for at, it in enumerate(tensors) for axis, n in enumerate(it.shape)
        )
        return {axis for axis, size in sizes if dynamic and (size > 1 or not axis[1])}
    given = dynamic if isinstance(dynamic, Mapping) else {it[0]: dynamic for it in keys}
    found = set[Axis]()
    for key, axes in given.items():
        if not (isinstance(axes, list | tuple) and all(type(it) is int for it in axes)):
            raise UsageError(
                "dynamic must be True, a list of axes such as [0, 2, 3], or a mapping from "
                f"arguments to such lists, got {dynamic!r}."
            )
        if not (positions := [at for at, it in enumerate(keys) if key in it]):
            known = ", ".join(dict.fromkeys(repr(it[-1]) for it in keys))
            raise UsageError(f"dynamic names {key!r}, and the example has tensors in {known}.")
        for at, axis in ((at, axis) for at in positions for axis in axes):
            if not -tensors[at].dim() <= axis < tensors[at].dim():
                raise UsageError(
                    f"dynamic names axis {axis} of {keys[at][-1]!r}, which has "
                    f"{tensors[at].dim()}. Give each argument its own axes, in a mapping."
                )
            found.add((at, axis % tensors[at].dim()))
    return found


def resized(arguments: Arguments, sizes: Mapping[Axis, int]) -> Arguments:
    """Copies, with their values repeated or cut along some axes."""

    def resize(position: int, tensor: Tensor) -> Tensor:
        values = tensor = tensor.detach()
        for (at, axis), size in sizes.items():
            if at == position:
                picks = torch.arange(size, device=tensor.device) % tensor.shape[axis]
                values = values.index_select(axis, picks)
        order = order_of(torch.empty_like(tensor, device="meta").stride())
        kind: Any = {"dtype": tensor.dtype, "device": tensor.device}
        return torch.empty_permuted(values.shape, order, **kind).copy_(values)

    return mapped(resize, arguments)


def inputs_of(tensors: Sequence[Tensor]) -> input_check.Inputs:
    """With no condition on their sizes."""
    inputs = [input_check.Input(*input_check.kind_of(it), order_of(it.stride())) for it in tensors]
    return input_check.Inputs(input_check.FORMAT, inputs)


def without_needless_copies(admit: Node, expected: input_check.Inputs) -> input_check.Inputs:
    """A program checks its inputs, and takes any strides. So it can read the caller's own."""
    originals: Any = admit.args[0]
    inputs, waits = [*expected.inputs], set[Node]()
    for copy in admit.users:
        at: Any = copy.args[1]
        if all(it.target in (schemas.program, torch.ops.aten.sym_size.int) for it in copy.users):
            inputs[at] = msgspec.structs.replace(inputs[at], copied=False)
            waits.add(copy)
            for user in copy.replace_all_uses_with(originals[at]):
                tensors: Any = user.args[0]
                if user.target is schemas.program and tensors[-1] not in waits:
                    user.update_arg(0, [*tensors, copy])
    expected = msgspec.structs.replace(expected, inputs=inputs)
    admit.update_arg(1, expected.text())
    return expected


class Assumptions:
    """Those of an exported graph, whose inputs go through `admit`."""

    def __init__(self, admit: Node) -> None:
        inputs: Any = admit.args[0]
        self._fakes = fakes = [it.meta["val"] for it in inputs]
        self.symbols: dict[str, list[Axis]] = {}  # axes that have the same size
        for at, fake in enumerate(fakes):
            for axis, size in enumerate(fake.shape):
                if not str(size).isdigit():
                    self.symbols.setdefault(str(size), []).append((at, axis))
        guards = private_compiler.input_guards(fakes)
        self._guards = [it for it in guards if "stride()" not in it and "offset()" not in it]

    def alike(self) -> list[set[Axis]]:
        """Groups of axes to change together. The tracer may not know that equal ones must be."""
        by_size = collections.defaultdict[int, set[Axis]](set)
        for (at, axis), *others in self.symbols.values():
            by_size[private_compiler.hints(self._fakes[at].shape[axis])] |= {(at, axis), *others}
        return [*by_size.values(), *map(set, self.symbols.values())]

    def applied_to(self, expected: input_check.Inputs, ones: set[Axis]) -> input_check.Inputs:
        """`ones` are the axes along which the graph was found right at the size 1."""
        axes = [(at, axis) for at, it in enumerate(self._fakes) for axis in range(it.dim())]
        sizes = {(at, axis): f"L['t{at}'].size()[{axis}]" for at, axis in axes}
        formulas = Formulas([*sizes.values()])
        conditions = [f"{sizes[it]} >= {2 - (it in ones)}" for it, *_ in self.symbols.values()]
        conditions += self._guards
        try:
            for condition in conditions:
                formulas.require(condition)
        except ValueError as error:
            raise ExampleError(
                f"A package could not check the sizes of its inputs: {error}. Make fewer axes "
                "dynamic."
            ) from None
        described = self._described(conditions)
        return input_check.Inputs(expected.format, expected.inputs, formulas.text(), described)

    def _described(self, conditions: list[str]) -> str:
        """With a letter for each size that varies."""
        letters = {
            axis: chr(ord("A") + number % 26) * (1 + number // 26)
            for number, same in enumerate(self.symbols.values())
            for axis in same
        }
        now = {
            letter: private_compiler.hints(self._fakes[at].shape[n])
            for (at, n), letter in letters.items()
        }
        shapes = [
            [letters.get((at, axis), size) for axis, size in enumerate(it.shape)]
            for at, it in enumerate(self._fakes)
        ]
        spelt = [_SIZE.sub(lambda it: str(shapes[int(it[2])][int(it[3])]), it) for it in conditions]
        kinds = [
            (*input_check.kind_of(it), own) for it, own in zip(self._fakes, shapes, strict=True)
        ]
        shown = ", ".join(_simplified(spelt, now)[:_MOST_SHOWN])
        return input_check.describe(kinds) + f", with {shown}" * bool(shown)


def _simplified(conditions: list[str], now: dict[str, int]) -> list[str]:
    """For people. Most conditions only say that a size is not too small."""

    def failing(letter: str, size: int) -> set[str]:
        values = now | {letter: size}
        return {it for it in conditions if not private_compiler.holds(it, **values)}

    bounds, others = list[str](), set[str]()
    for letter, size in now.items():
        least = next(it for it in range(1, size + 1) if not failing(letter, it))
        bounds += [f"{letter} >= {least}"] * (least > 1)
        others.update(*(failing(letter, it) for it in (*range(least, least + 64), size << 10)))
    return bounds + [it for it in dict.fromkeys(conditions) if it in others]
