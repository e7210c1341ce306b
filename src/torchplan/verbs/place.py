"""place: put a model on one device, or split it over several."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from torchplan.attaching import installation, placing
from torchplan.errors import UsageError
from torchplan.placement import assignment, partition
from torchplan.placement.assignment import Outline
from torchplan.placement.devices import Device, best_device, resolve
from torchplan.plan import Plan
from torchplan.verbs import arguments, splitting
from torchplan.verbs.plans import snapshot


def place(
    model: nn.Module,
    devices: Device | Sequence[Device] | Mapping[Any, Device] = "auto",
    *,
    after: splitting.Cuts | None = None,
    example: Any = None,
    output: Device | None = None,
    max_memory: splitting.PerDevice | None = None,
    reserve: splitting.PerDevice | None = None,
    multigpu_strategy: str | Sequence[int] | None = None,
    backward: bool | None = None,
) -> Plan:
    """Moves the model, and from then on each call's inputs and the tensors that its code makes.

    Args:
        devices: "auto" for `best_device()`, one device, a list to split the model over, or a
            mapping from the names of layers to devices.
        after: The layers after which to cut, one fewer than the devices. With no cuts, the model
            is split so that its fullest device is as empty as it can be.
        example: As in `tune`. Activations, gradients and workspace then count, beside the
            weights. The model is sized without running a kernel, and the split is printed.
        output: Where results go. By default, to the device of the call's first tensor.
        max_memory: Each device's capacity: one size, or a mapping from devices to sizes. By
            default, what is free.
        reserve: What to leave for the optimizer and the like, in the same form.
        multigpu_strategy: Cuts as neural-style takes them: "3,7" is after the 3rd and 7th layers.
        backward: Whether a step has a backward pass. By default, as in `tune`.
    """
    installation.named_layers(model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise UsageError(f"Place the model first, and then wrap it in {type(model).__name__}.")
    outline, backward = Outline(model), arguments.flag(backward, "backward")
    layers = splitting.cut_layers(model, after, multigpu_strategy)
    current = placing.placement_of(model)
    target = current.output if current else None
    if output is not None:
        target = str(resolve(output, " for output"))
    limited, split = max_memory is not None or reserve is not None, None

    if isinstance(devices, Mapping):
        if layers is not None or example is not None or limited or not devices:
            raise UsageError(
                "A mapping names each layer's device, so it cannot be empty or come with cuts, an "
                "example, max_memory or reserve. Those go with a list of devices."
            )
        mapping = {name: str(resolve(each, f" for {name!r}")) for name, each in devices.items()}
        listed, found = [], assignment.by_mapping(outline, mapping)
    else:
        listed = _listed(devices, layers)
        sizes, cuts = splitting.sizes_of(outline, example, backward), []
        if layers:
            cuts = outline.cuts_after(layers, sizes.order)
        chosen = layers is None and len(listed) > 1
        if chosen or limited or example is not None:
            rooms = splitting.capacities(model, listed, max_memory, reserve)
            cuts = partition.best_cuts(sizes.profile, rooms) if chosen else cuts
            split = splitting.split_of(sizes, cuts, listed, rooms, example, target)
            splitting.check_fit(split, chosen)
        found = assignment.by_cuts(outline, sizes.order, cuts, listed)

    with installation.editing(model) as all_layers:
        placing.move_to(
            model, all_layers, assignment.placement_from(outline, found, listed, target)
        )
    if example is not None:
        print(split)
    return snapshot(model, split=split)


def _listed(devices: object, cuts: list[object] | None) -> list[str]:
    if isinstance(devices, str) and "," in devices:
        devices = devices.split(",")
    given = devices if isinstance(devices, list | tuple) else [devices]
    if not given:
        raise UsageError("The list of devices is empty. Use 'auto' for the best one.")
    listed = [str(best_device() if each == "auto" else resolve(each)) for each in given]
    if cuts is not None and len(cuts) != len(listed) - 1:
        raise UsageError(
            f"There must be one device more than there are cuts. Got {len(cuts)} "
            f"cut{'s' * (len(cuts) != 1)} and {', '.join(listed)}."
        )
    return listed
