"""Single layers of real networks, NCHW in and out: stock against the best of each family."""

import contextlib
import copy
import functools

import harness
import torch
from torch import nn

import torchplan
from torchplan.comparing.timing import interleaved
from torchplan.nouns.machine import Machine

FAMILIES = ("winograd", "direct", "depthwise", "onednn", "aten", "nnpack")

# Input channels, output channels, filter, stride, groups, image side.
LAYERS = [
    (3, 64, 7, 2, 1, 224),
    (32, 32, 3, 1, 1, 256),
    (64, 64, 3, 1, 1, 56),
    (128, 128, 3, 1, 1, 28),
    (256, 256, 3, 1, 1, 56),
    (256, 256, 3, 1, 1, 14),
    (512, 512, 3, 1, 1, 7),
    (64, 192, 5, 1, 1, 27),
    (128, 256, 3, 2, 1, 28),
    (256, 64, 1, 1, 1, 56),
    (512, 2048, 1, 1, 1, 7),
    (144, 144, 3, 1, 144, 56),
]


@torch.no_grad()
def main() -> None:
    print(f"{Machine.here()}. Stock's milliseconds, and how many times as fast each family is.\n")
    harness.print_header(["layer", "stock", *FAMILIES])
    for inputs, outputs, size, stride, groups, side in LAYERS:
        stock = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups).eval()
        x = torch.randn(1, inputs, side, side)
        contenders = {"stock": functools.partial(stock, x)}
        for family in FAMILIES:
            with contextlib.suppress(torchplan.RuleError):
                layer = copy.deepcopy(stock)
                torchplan.pin(layer, "*", family)
                torchplan.tune(layer, x)
                contenders[family] = functools.partial(layer, x)
        seconds = interleaved(contenders, rounds=7, seconds=0.03)
        gains = [f"{seconds['stock'] / seconds[f]:.2f}x" if f in seconds else "" for f in FAMILIES]
        name = f"{inputs}x{side}x{side} ->{outputs} k{size} s{stride} g{groups}"
        harness.print_row([name, f"{1e3 * seconds['stock']:.2f}", *gains])


if __name__ == "__main__":
    main()
