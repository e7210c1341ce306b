"""The options of a split, as `place` and `pipeline_stage` take them, and the sizes behind it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from torchplan.attaching import installation
from torchplan.attaching.attach import suspended
from torchplan.candidates import candidates_for
from torchplan.common.trees import tensors_in
from torchplan.common.units import format_size, parse_size
from torchplan.errors import UsageError
from torchplan.nouns.example import decode
from torchplan.placement import devices, partition, sizing
from torchplan.placement.assign_rules import own_weights
from torchplan.placement.assignment import Outline
from torchplan.placement.split import Share, Split
from torchplan.planning.constraints import Constraints
from torchplan.runtime.layer import Layer
from torchplan.tuning.examples import Example, wants_backward

Size = int | str
PerDevice = Size | Mapping[Any, Size]
Cuts = str | nn.Module | Sequence[str | nn.Module]


def cut_layers(model: nn.Module, after: object, strategy: object) -> list[object] | None:
    if strategy is None:
        if after is None:
            return None
        return list(after) if isinstance(after, list | tuple) else [after]
    if after is not None:
        raise UsageError("Give the cuts with after= or with multigpu_strategy=, not with both.")
    if not isinstance(model, nn.Sequential):
        raise UsageError(
            f"multigpu_strategy counts the layers of a Sequential, and this is a "
            f"{type(model).__name__}. Name the layers with after=."
        )
    text = ",".join(map(str, strategy)) if isinstance(strategy, list | tuple) else str(strategy)
    numbers, names = [part.strip() for part in text.split(",")], list(model._modules)
    if not all(re.fullmatch("[0-9]{1,9}", it) and 0 < int(it) < len(names) for it in numbers):
        raise UsageError(
            f"multigpu_strategy must be numbers from 1 to {len(names) - 1} with commas between "
            f"them, such as '3,7'. Got {strategy!r}."
        )
    return [names[int(number) - 1] for number in numbers]


def sizes_of(outline: Outline, example: Any, backward: bool | None) -> sizing.Sizes:
    if example is None:
        return sizing.by_weights(outline)
    model = outline.model
    backward = wants_backward(model, [Example(example, 1, model)], backward)
    layers = installation.layers_of(model)
    workspaces = {name: _workspace(it) for name, it in layers.items() if it.plan.choices}
    with suspended(model, placed=False):
        return sizing.by_example(outline, decode(example, model), backward, workspaces)


def _workspace(layer: Layer) -> int:
    trials = (
        Constraints().screen(candidate, problem)
        for problem, choice in layer.plan.choices.items()
        for candidate in candidates_for(problem, choice.candidate)
    )
    return max((trial.workspace or 0 for trial in trials), default=0)


def _per_device(given: PerDevice | None, listed: Sequence[str], what: str) -> dict[str, int]:
    if not isinstance(given, Mapping):
        given = {} if given is None else dict.fromkeys(listed, given)
    if any(isinstance(size, float) and 0 < size < 1 for size in given.values()):
        raise UsageError(f"{what} must be a size such as '256MiB', and not a share of the memory.")
    return {str(devices.resolve(key, f" in {what}")): parse_size(given[key], what) for key in given}


def capacities(
    model: nn.Module, listed: Sequence[str], max_memory: PerDevice | None, reserve: PerDevice | None
) -> list[int]:
    """A device that does not say what it has free is taken to be like the roomiest that does."""
    limits = _per_device(max_memory, listed, "max_memory")
    reserves = _per_device(reserve, listed, "reserve")
    weights = {id(it): it for module in model.modules() for _, it in own_weights(module)}.values()
    for name in set(listed) - limits.keys():
        device = torch.device(name)
        if (free := devices.free_bytes(device)) is not None:
            there = (it for it in weights if it.device == device and not nn.parameter.is_lazy(it))
            limits[name] = free + sum(it.numel() * it.element_size() for it in there)
    unknown = max(limits.values(), default=devices.free_bytes(torch.device("cpu")) or 0)
    rooms = {name: max(limits.get(name, unknown) - reserves.get(name, 0), 0) for name in listed}
    return [rooms[name] // listed.count(name) for name in listed]


def split_of(
    sizes: sizing.Sizes,
    cuts: Sequence[int],
    listed: Sequence[str],
    rooms: Sequence[int],
    example: Any,
    output: str | None,
) -> Split:
    shares, copied = [], 0
    bounds = zip([0, *cuts], [*cuts, len(sizes.order)], strict=True)
    for (start, end), device, room in zip(bounds, listed, rooms, strict=True):
        memory, traffic = partition.cost(sizes.profile, start, end)
        layers, copied = tuple(sizes.order[start:end]), copied + traffic
        shares.append(Share(device=device, layers=layers, memory=memory, capacity=room))
    if example is None:
        return Split(shares=tuple(shares), copied=None)
    used, inputs = [it.device for it in shares if it.layers], list(tensors_in(example))
    arriving = [tensor for tensor in inputs if str(tensor.device) != used[0]]
    copied += sum(it.numel() * it.element_size() * (1 + it.requires_grad) for it in arriving)
    if (output or (str(inputs[0].device) if inputs else used[-1])) != used[-1]:
        copied += sizes.output_bytes
    return Split(shares=tuple(shares), copied=copied)


def check_fit(split: Split, chosen: bool) -> None:
    """`chosen` says that the cuts are ours, and so that no others would do."""
    over = [
        f"{share.device} is short by {format_size(share.memory - share.capacity)}"
        for share in split.shares
        if share.memory > share.capacity
    ]
    if over:
        verdict = "No split fits. In the best one," if chosen else "This split does not fit:"
        raise UsageError(
            f"{verdict} {' and '.join(over)}.\n{split}\n"
            "Add a device, use a smaller input, or change max_memory or reserve."
        )
