"""Finds what a model needs of its devices, by running it on tensors that have no memory."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchplan.common.trees import map_leaves, tensors_in
from torchplan.errors import Error, ExampleError, UsageError, summarize
from torchplan.native import private, private_devices
from torchplan.native.private_devices import DispatchMode
from torchplan.nouns.example import Call
from torchplan.placement.assign_rules import is_stateless, own_weights
from torchplan.placement.assignment import Outline
from torchplan.placement.nesting import Replacer
from torchplan.placement.partition import Flow, Profile


class Sizes(NamedTuple):
    order: list[str]  # the units
    profile: Profile
    output_bytes: int = 0  # with its gradient


def by_weights(outline: Outline) -> Sizes:
    order = outline.units
    position = _positions(outline, order)
    return Sizes(order, Profile(_weights(outline, position, False), [0] * len(order), []))


def _positions(outline: Outline, order: list[str]) -> dict[str, int]:
    places = {unit: at for at, unit in enumerate(order)}
    return {name: places[unit] for name, unit in outline.leaders(order).items()}


def _weights(outline: Outline, position: dict[str, int], gradients: bool) -> list[int]:
    totals, seen = [0] * len(outline.units), set()
    for name, module in outline.modules.items():
        for _, weight in own_weights(module):
            if id(weight) not in seen and not nn.parameter.is_lazy(weight):
                seen.add(id(weight))
                totals[position[name]] += _bytes(weight) * (1 + gradients * weight.requires_grad)
    return totals


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


@dataclasses.dataclass(eq=False)
class _Block:
    """The memory of one tensor and its views."""

    size: int
    owner: str = ""  # the module that holds or makes it
    born: int = -1  # in steps; what the model holds is there from the start
    freed: int | None = None
    is_weight: bool = False
    saved: bool = False


class _Step(NamedTuple):
    """An operator, or the arrival of a unit's inputs."""

    module: str
    reads: list[tuple[_Block, int, bool]]  # with the bytes read, and whether they have a gradient
    makes: list[_Block]
    convolves: bool = False


class _Tape(DispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.blocks: list[_Block] = []
        self.running = [""]
        self._live: dict[int, tuple[_Block, Any]] = {}

    def block_of(self, tensor: Tensor, owner: str = "", born: int = -1) -> _Block:
        if tensor.layout is not torch.strided:
            return _Block(0)
        storage = tensor.untyped_storage()
        if id(storage) not in self._live:
            self.blocks.append(_Block(storage.nbytes(), owner, born))
            free = functools.partial(self._free, id(storage))
            self._live[id(storage)] = self.blocks[-1], weakref.ref(storage, free)
        return self._live[id(storage)][0]

    def _free(self, key: int, _: object) -> None:
        self._live.pop(key)[0].freed = len(self.steps)

    def _reads(self, value: Any) -> list[tuple[_Block, int, bool]]:
        return [(self.block_of(it), _bytes(it), it.requires_grad) for it in tensors_in(value)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and (made := list(tensors_in(result))):
            module, now = self.running[-1], len(self.steps)
            reads = self._reads((args, kwargs))
            blocks = [self.block_of(tensor, module, now) for tensor in made]
            new = [block for block in blocks if block.born == now]
            self.steps.append(_Step(module, reads, new, "convolution" in func.__name__))
        return result

    def enter(self, name: str, is_unit: bool, _: nn.Module, args: Any, kwargs: Any) -> None:
        self.running.append(name)
        if is_unit:
            self.steps.append(_Step(name, self._reads((args, kwargs)), []))

    def leave(self, *_: Any) -> None:
        self.running.pop()

    def save(self, tensor: Tensor) -> None:
        """Nothing is differentiated, so the tensor itself can go."""
        self.block_of(tensor).saved = True


@contextlib.contextmanager
def _hollowed(outline: Outline, hollow: Callable[[Tensor, str], Tensor]) -> Iterator[None]:
    """Gives every module new containers with hollow tensors, and afterwards its own again."""
    saved = {name: dict(vars(module)) for name, module in outline.modules.items()}
    owner = ""
    replace = Replacer(lambda tensor, _: hollow(tensor, owner), copies="all")
    try:
        for owner, module in outline.modules.items():
            for key, value in saved[owner].items():
                is_table = isinstance(value, dict) and (key == "_modules" or "_hooks" in key)
                vars(module)[key] = value.copy() if is_table else replace(value)
        yield
    finally:
        for name, module in outline.modules.items():
            vars(module).clear()
            vars(module).update(saved[name])


def by_example(
    outline: Outline, call: Call, backward: bool, workspaces: Mapping[str, int]
) -> Sizes:
    """`workspaces` has what the plan says of some layers' scratch memory."""
    fakes = private_devices.fake_tensors()
    if fakes is None or DispatchMode is object:
        raise UsageError("This release of torch cannot size a model. Give the cuts with after=.")
    weights = {id(weight) for each in outline.modules.values() for _, weight in own_weights(each)}
    if any(map(nn.parameter.is_lazy, outline.model.parameters())):
        raise UsageError("The model has lazy layers, whose sizes are unknown. Call it once first.")
    tape, (mode, fake) = _Tape(), fakes

    def hollow(tensor: Tensor, owner: str) -> Tensor:
        strides = tensor.stride() if tensor.layout is torch.strided else [0] * tensor.dim()
        with torch.inference_mode(False):
            meta = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="meta")
            twin = fake(meta.requires_grad_(tensor.requires_grad))
        tape.block_of(twin, owner).is_weight = id(tensor) in weights
        return twin

    arguments = Replacer(lambda tensor, _: hollow(tensor, ""))((call.args, call.kwargs))
    args, kwargs = map_leaves(_expendable, arguments)
    with torch.inference_mode(False), _hollowed(outline, hollow):
        for name, module in outline.modules.items():
            if outline.unit_of.get(name, name) == name and not private.is_scripted(module):
                enter = functools.partial(tape.enter, name, name in outline.unit_of)
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                module.register_forward_hook(tape.leave)
        saving = torch.autograd.graph.saved_tensors_hooks(tape.save, lambda saved: saved)
        try:
            with torch.set_grad_enabled(backward), saving, mode, tape:
                outputs = list(tensors_in(Call(args, kwargs, call.function).on(outline.model)))
        except Error:
            raise
        except Exception as error:
            raise ExampleError(
                f"The model cannot be sized on the example. {summarize(error)} Sizing runs it "
                "without values. If its code depends on them, leave the example out, and give the "
                "cuts with after= or let the weights decide."
            ) from error
        finally:
            mode.allow_non_fake_inputs = False  # a tensor that got away must not pass for real
    order = _running_order(outline, tape.steps)
    profile = _profile(outline, tape, _positions(outline, order), backward, workspaces)
    return Sizes(order, profile, sum(_bytes(it) * (1 + it.requires_grad) for it in outputs))


def _expendable(value: Any) -> Any:
    """Models write to their arguments, such as caches."""
    if not (isinstance(value, Tensor) or callable(value)):
        with contextlib.suppress(Exception):
            return copy.deepcopy(value)
    return value


def _running_order(outline: Outline, steps: list[_Step]) -> list[str]:
    """A unit that never ran follows the one that is defined before it."""
    ran = dict.fromkeys(step.module for step in steps if step.module in outline.unit_of)
    followers: dict[str | None, list[str]] = {unit: [] for unit in (None, *ran)}
    previous = None
    for unit in outline.units:
        previous = unit if unit in ran else previous
        followers[previous].append(unit)
    return list(itertools.chain(*followers.values()))


def _profile(
    outline: Outline,
    tape: _Tape,
    position: dict[str, int],
    backward: bool,
    workspaces: Mapping[str, int],
) -> Profile:
    resident = _weights(outline, position, backward)
    transient = [0] * len(resident)
    home = {block: position[block.owner] for block in tape.blocks}
    readers: dict[_Block, dict[int, tuple[int, bool]]] = {}
    changes = [0] * (len(tape.steps) + 1)  # in the bytes of short-lived tensors
    for block in tape.blocks:
        if block.born >= 0 and not block.saved:
            changes[block.born] += block.size
            changes[-1 if block.freed is None else block.freed] -= block.size

    floating = {name for name, module in outline.modules.items() if is_stateless(module)}
    for step, live in zip(tape.steps, itertools.accumulate(changes), strict=False):
        at = position[step.module]
        if step.module in floating or step.module not in outline.unit_of:  # it follows its operands
            at = max([at, *(home.get(block, 0) for block, _, _ in step.reads)])
        home |= dict.fromkeys(step.makes, at)
        for block, size, tracked in step.reads:
            if block in home and home[block] != at:
                readers.setdefault(block, {})[at] = size, tracked
        made = sum(block.size for block in step.makes)
        gradients = sum(size for block, size, tracked in step.reads if tracked)
        # Unless the plan knows better: the libraries copy every operand into their own layouts.
        copies = (made + sum(size for _, size, _ in step.reads)) * step.convolves
        scratch = workspaces.get(step.module, copies)
        need = live + scratch + (gradients + made if backward and gradients else 0)
        transient[at] = max(transient[at], need)

    for block in tape.blocks:
        if not block.is_weight and (block.saved or block.born < 0):
            resident[home[block]] += block.size
    flows = []
    for block, reads in readers.items():
        sizes, tracked_ = zip(*reads.values(), strict=True)
        flows.append(Flow(max(sizes), home[block], tuple(reads), 1 + (backward and any(tracked_))))
    return Profile(resident, transient, flows)
