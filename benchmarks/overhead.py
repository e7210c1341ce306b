"""What torchplan adds to a layer and to a model, on kernels so small that they hardly count."""

import copy
import functools
from collections.abc import Callable

import harness
import torch
import torchvision
from torch import nn

import torchplan
from torchplan.nouns.candidate import Kernel
from torchplan.nouns.machine import Machine

CALLS = 50


class Passthrough(torchplan.Candidate):
    """Stock's kernel, reached as any candidate is."""

    name, ops = "passthrough", ("conv2d",)

    def prepare(self, problem, layout):
        steps = (problem.stride, problem.padding, problem.dilation, problem.groups)
        return Kernel(lambda *operands: torch.conv2d(*operands, *steps), exact_strides=True)


def repeated(layer: nn.Module, x: torch.Tensor) -> None:
    for _ in range(CALLS):
        layer(x)


def in_scoped_model(layer: nn.Module) -> nn.Module:
    """A model that has scopes must keep them away from its stock layers."""

    class Parent(nn.Module):
        def forward(self) -> None:
            pass

    parent = Parent()
    parent.child = layer
    torchplan.pin(parent, "*", "aten")
    torchplan.pin(parent, "child", "auto")
    return layer


def pinned_to(name: str) -> Callable[[nn.Module], object]:
    return lambda layer: torchplan.pin(layer, "*", name)


def hollow_resnet50() -> nn.Module:
    """Its calls on one channel and a few pixels: the host's work for a GPU at batch 1."""
    model = torchvision.models.resnet50()
    for name, old in [*model.named_modules()]:
        if isinstance(old, nn.Conv2d):
            model.set_submodule(name, nn.Conv2d(1, 1, 1, old.stride, bias=False))
        elif isinstance(old, nn.BatchNorm2d):
            model.set_submodule(name, nn.BatchNorm2d(1))
    model.fc = nn.Linear(1, 1)
    return model.eval()


def whole_model() -> None:
    stock, x = hollow_resnet50(), torch.randn(1, 1, 2, 2)
    torchplan.pin(dispatched := copy.deepcopy(stock), nn.Conv2d, "passthrough")
    seconds = harness.in_turn(
        {"stock": lambda: stock(x), "dispatched": lambda: dispatched(x)}, turns=1000
    )
    added = seconds["dispatched"] / seconds["stock"] - 1
    print(
        f"\nresnet50 with empty kernels: {1e3 * seconds['stock']:.2f} ms, "
        f"{added:+.1%} with every convolution dispatched."
    )


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    torchplan.register(Passthrough)
    stock, x = nn.Conv2d(8, 8, 1).eval(), torch.randn(1, 8, 2, 2)
    set_ups = {
        "stock": lambda layer: None,
        "left on stock": pinned_to("torch"),
        "left on stock, in a model with scopes": in_scoped_model,
        "dispatched to stock's own kernel": pinned_to("passthrough"),
        "dispatched to our kernel, with the check of packed weights": pinned_to("direct"),
    }
    contenders = {}
    for name, set_up in set_ups.items():
        layer = copy.deepcopy(stock)
        set_up(layer)
        contenders[name] = functools.partial(repeated, layer, x)
    seconds = harness.in_turn(contenders, turns=400)
    print(f"{Machine.here()}. Microseconds for a call.\n")
    harness.print_header(["layer", "call", "added"])
    for name, total in seconds.items():
        added = total - seconds["stock"]
        harness.print_row([name, f"{1e6 * total / CALLS:.1f}", f"{1e6 * added / CALLS:+.1f}"])
    whole_model()


if __name__ == "__main__":
    main()
