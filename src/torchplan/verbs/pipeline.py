"""pipeline_stage: one rank's part of a split, for the schedules of torch.distributed.pipelining."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from torchplan.attaching import installation, placing
from torchplan.attaching.attach import suspended
from torchplan.errors import ExampleError, UsageError, summarize
from torchplan.nouns.example import decode
from torchplan.placement import partition
from torchplan.placement.assign_rules import ancestors
from torchplan.placement.assignment import Outline
from torchplan.placement.devices import Device, best_device, resolve
from torchplan.verbs import splitting
from torchplan.verbs.place import place


def pipeline_stage(
    model: nn.Module,
    example: Any = None,
    *,
    after: splitting.Cuts | None = None,
    device: Device | None = None,
    group: Any = None,
) -> Any:
    """This rank's `PipelineStage` of the model. Every rank of the group calls it alike.

    The stage's `submod` has this rank's layers under their own names. Where the cuts go through
    Sequentials alone, those are the model's own layers, with their plan. Any other model is traced
    by torch.distributed.pipelining, and runs on stock kernels.

    Args:
        example: One microbatch: a tensor, a tuple of arguments or a mapping of keyword arguments.
        after: The layers after which to cut, one fewer than the ranks. By default, the cuts of the
            model's placement, or else those that `place` would choose for equal devices.
        device: Where this rank's stage runs. By default, `best_device()`.
        group: The process group. By default, all ranks.
    """
    installation.named_layers(model)
    if not (dist.is_available() and dist.is_initialized()):
        raise UsageError(
            "A pipeline needs torch.distributed.init_process_group to be called first."
        )
    from torch.distributed import pipelining  # which takes seconds to import

    outline, rank, ranks = Outline(model), dist.get_rank(group), dist.get_world_size(group)
    where = best_device() if device is None else resolve(device)
    order, cuts = _cuts(outline, example, splitting.cut_layers(model, after, None), ranks)
    stages = {unit: sum(cut <= at for cut in cuts) for at, unit in enumerate(order)}
    for tied in outline.tied_groups():
        if len(set().union(*(_stages_in(name, stages) for name in tied))) > 1:
            raise UsageError(
                f"{tied[0]!r} and {tied[-1]!r} share a weight, and two stages would train their "
                "copies apart. Cut so that both are in one stage, or untie them."
            )
    if order != outline.units or not _is_chain(outline, stages):
        pipe = _traced(outline, example, [_ending_at(order, cut) for cut in cuts])
        return pipe.build_stage(rank, where, group)
    part = _slice(model, "", stages, rank)
    place(part, where, output=where)
    return pipelining.PipelineStage(part, rank, ranks, where, group=group)


def _cuts(
    outline: Outline, example: Any, layers: list[object] | None, ranks: int
) -> tuple[list[str], list[int]]:
    placement = placing.placement_of(outline.model)
    if layers is not None:
        order, cuts = outline.units, outline.cuts_after(layers, outline.units)
    elif placement and len(placement.devices) > 1:
        stage = {it: placement.devices.index(placement.device_of(it)) for it in outline.units}
        order = sorted(stage, key=stage.__getitem__)
        cuts = [at for at in range(1, len(order)) if stage[order[at - 1]] != stage[order[at]]]
    else:
        order, profile, _ = splitting.sizes_of(outline, example, None)
        best = partition.best_cuts(profile, [1] * ranks)
        cuts = _filled(best, len(order))
    if len(cuts) != ranks - 1:
        raise UsageError(
            f"The model is in {len(cuts) + 1} parts, and there are {ranks} ranks. Give one cut "
            "fewer than there are ranks with after=."
        )
    return order, cuts


def _filled(cuts: list[int], count: int) -> list[int]:
    """A device may go without layers, and a rank may not: the longest stretches are halved."""
    bounds = sorted({0, *cuts, count})
    while len(bounds) < min(len(cuts) + 2, count + 1):
        start, end = max(itertools.pairwise(bounds), key=lambda pair: pair[1] - pair[0])
        bounds = sorted([*bounds, (start + end) // 2])
    return bounds[1:-1]


def _stages_in(name: str, stages: dict[str, int]) -> set[int]:
    return {stage for unit, stage in stages.items() if unit == name or name in ancestors(unit)}


def _is_chain(outline: Outline, stages: dict[str, int]) -> bool:
    """Whether every container that is cut only calls its children in turn."""
    cut = [it for name, it in outline.modules.items() if len(_stages_in(name, stages)) > 1]
    shared = len(outline.aliases) > len(outline.modules)
    hooked = any(
        it._forward_hooks or it._forward_pre_hooks or installation.is_replaced(it) for it in cut
    )
    return all(map(_is_sequential, cut)) and not (hooked or (cut and shared))


def _slice(module: nn.Module, name: str, stages: dict[str, int], wanted: int) -> nn.Module:
    if _stages_in(name, stages) == {wanted}:
        return module
    children = ((key, f"{name}.{key}".lstrip("."), it) for key, it in module.named_children())
    parts = collections.OrderedDict(
        (key, _slice(child, path, stages, wanted))
        for key, path, child in children
        if wanted in _stages_in(path, stages)
    )
    part = nn.Sequential(parts)
    part.training = module.training
    return part


def _ending_at(order: Sequence[str], cut: int) -> str:
    """The largest module that ends at a cut, so that its own last calls come before it too."""
    open_ = {name for unit in order[cut:] for name in ancestors(unit)}
    last = order[cut - 1]
    return [name for name in (last, *ancestors(last)) if name not in open_][-1]


def _traced(outline: Outline, example: Any, layers: list[str]) -> Any:
    from torch.distributed import pipelining

    model = outline.model
    call = None if example is None else decode(example, model)
    if call is None or call.function:
        raise UsageError(
            f"A {type(model).__name__} must be traced to be cut into stages. Give the arguments of "
            "one microbatch as the example."
        )
    if len({weight.device for weight in model.parameters()}) > 1:
        raise UsageError(
            "A model must be on one device to be traced. Place it on the CPU, and give the cuts "
            "with after=."
        )
    points = {}
    for name in layers:
        module = outline.modules[name]
        while type(module).forward is nn.Module.forward and module._modules:  # a ModuleList
            module = [*module.children()][-1]
        points[outline.names[module]] = pipelining.SplitPoint.END
    with suspended(model, placed=False):
        saved = [(vars(each), dict(vars(each))) for each in map(outline.modules.get, points)]
        try:
            pipe = pipelining.pipeline(model, call.args, dict(call.kwargs), split_spec=points)
        except Exception as error:
            raise ExampleError(
                f"torch.distributed.pipelining cannot trace the model. {summarize(error)} A "
                "Sequential needs no tracing."
            ) from error
        finally:
            for state, before in saved:  # tracing leaves its marks on these
                state.clear()
                state.update(before)
    if pipe.num_stages != len(layers) + 1:
        raise UsageError(
            f"The cuts after {', '.join(map(repr, layers))} give {pipe.num_stages} stages. Cut "
            "after layers that run once in each call."
        )
    return pipe


def _is_sequential(module: nn.Module) -> bool:
    """Whether calling it does just what nn.Sequential does."""
    methods = ("forward", "__call__", "__iter__")
    return all(getattr(type(module), it, None) is getattr(nn.Sequential, it) for it in methods)
