"""The devices of this machine: their names, their free memory, and the best of them."""

import os
from typing import Any

import torch

from torchplan.errors import UsageError
from torchplan.nouns import machine

OVERRIDE = "TORCHPLAN_DEVICE"

Device = str | int | torch.device


def _accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator()
    module: Any = kind and torch.get_device_module(kind)
    if kind is None or not module.is_available():
        return []
    return [torch.device(kind.type, index) for index in range(module.device_count())]


def resolve(given: object, what: str = "") -> torch.device:
    """A device that exists, with its index. A number is an accelerator's."""
    if isinstance(given, str | torch.device) and str(given).strip().lower() in ("cpu", "cpu:0"):
        return torch.device("cpu")  # without waking a driver
    cards, device = _accelerators(), None
    if isinstance(given, str):
        given = int(given) if given.strip().isdecimal() else given.strip().lower()
    if isinstance(given, int) and not isinstance(given, bool):
        device = cards[given] if 0 <= given < len(cards) else None
    elif isinstance(given, str | torch.device):
        known = {str(each): each for each in (*cards, torch.device("meta"))}
        if cards and str(given) == cards[0].type:
            current = getattr(torch.get_device_module(cards[0]), "current_device", int)
            given = cards[current()]
        device = known.get(str(given))
    if device is None:
        names = ", ".join(["cpu", *map(str, cards)])
        raise UsageError(f"There is no device {given!r}{what}. This machine has {names}.")
    return device


def free_bytes(device: torch.device) -> int | None:
    """None if the device does not say."""
    if device.type == "cpu":
        return machine.free_bytes("cpu")
    module = getattr(torch, device.type, None)
    if not (module and hasattr(module, "mem_get_info")):
        return None
    try:
        return machine.free_on_card(device)
    except RuntimeError:  # too full, or too busy, even to be asked
        return 0


def best_device() -> torch.device:
    """The accelerator with the most free memory, or else the CPU.

    TORCHPLAN_DEVICE overrides the choice. Under torchrun, each process gets its own card.
    """
    override = os.environ.get(OVERRIDE, "").strip()
    if override.lower() not in ("", "auto"):
        return resolve(override, f", which {OVERRIDE} names")
    cards, rank = _accelerators(), os.environ.get("LOCAL_RANK", "")
    if len(cards) < 2:
        return cards[0] if cards else torch.device("cpu")
    if rank.isdecimal():  # they start together, and would all find the same card the emptiest
        return cards[int(rank) % len(cards)]
    try:
        return max(cards, key=_free_by_the_driver)
    except (ImportError, RuntimeError, AttributeError):
        return max(cards, key=lambda card: free_bytes(card) or 0)


def _free_by_the_driver(card: torch.device) -> int:
    """Through NVML, if that is installed. Asking CUDA leaves a context on every card."""
    module: Any = torch.get_device_module(card)
    return module.get_device_properties(card).total_memory - module.device_memory_used(card)
