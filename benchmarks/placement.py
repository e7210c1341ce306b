"""What placement adds to a call of resnet18, and how long a split of 1,000 layers takes."""

import contextlib
import copy
import functools
import io

import harness
import torch
import torchvision
from torch import nn

import torchplan
from torchplan.comparing.timing import interleaved
from torchplan.nouns.machine import Machine
from torchplan.placement import partition
from torchplan.placement.assignment import Outline
from torchplan.verbs import splitting


def call(model: nn.Module, x: torch.Tensor) -> None:
    model(x)
    if not x.is_cpu:
        torch.accelerator.synchronize()


@torch.no_grad()
def overhead(turns: int) -> None:
    device = torchplan.best_device()
    stock = torchvision.models.resnet18().eval().to(device)
    x, tuned = torch.randn(1, 3, 224, 224, device=device), copy.deepcopy(stock)
    torchplan.tune(tuned, x)
    harness.print_header([f"resnet18 on {device}, batch 1", "ms", "placed, ms", "added"])
    for name, model in {"stock": stock, "tuned": tuned}.items():
        placed = copy.deepcopy(model)
        torchplan.place(placed, device)
        calls = {"plain": functools.partial(call, model, x)}
        calls["placed"] = functools.partial(call, placed, x)
        before, after = harness.in_turn(calls, turns).values()
        harness.print_row(
            [name, f"{1e3 * before:.2f}", f"{1e3 * after:.2f}", f"{after / before - 1:+.1%}"]
        )


def splits(rounds: int) -> None:
    model = nn.Sequential(*(it for _ in range(500) for it in (nn.Linear(64, 64), nn.ReLU())))
    x, devices = torch.randn(8, 64), ["cpu"] * 4
    profile = splitting.sizes_of(Outline(model), x, None).profile
    steps = {
        "the search alone": lambda: partition.best_cuts(profile, [1 << 30] * len(devices)),
        "place, by weights": lambda: torchplan.place(model, devices),
        "place, with an example": lambda: torchplan.place(model, devices, example=x),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        seconds = interleaved(steps, rounds, seconds=0)
    harness.print_header(["1,000 layers over 4 devices", "seconds"])
    for name, taken in seconds.items():
        harness.print_row([name, f"{taken:.2f}"])


def main() -> None:
    print(f"{Machine.here()}\n")
    overhead(turns=150)
    print()
    splits(rounds=3)


if __name__ == "__main__":
    main()
