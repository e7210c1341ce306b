"""Layers on which stock PyTorch is far slower than it needs to be: stock, tuned, and by hand.

The shapes are those of public bug reports. A name says where one is scaled down.
"""

import copy
import itertools
from collections.abc import Callable
from typing import NamedTuple

import by_hand
import click
import harness
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

import torchplan
from torchplan.common.accuracy import relative_error
from torchplan.common.trees import tensors_in
from torchplan.comparing.timing import interleaved
from torchplan.nouns.machine import Machine


class Case(NamedTuple):
    layer: Callable[[], nn.Module]
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    training: bool = False
    threads: int = 0
    channels_last: bool = False
    new_lengths: bool = False  # the last axis is one longer in every call


class Attention(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.scaled_dot_product_attention(x, x, x)


def vocoder() -> nn.Module:
    return nn.ConvTranspose1d(1026, 1, 1024, 256, bias=False)


class DilatedStack(nn.Module):
    """One stage of HiFi-GAN's generator."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.up = weight_norm(nn.ConvTranspose1d(2 * width, width, 16, 8, 4))
        sizes = ((taps, gap) for taps in (3, 7, 11) for gap in (1, 5))
        layers = (nn.Conv1d(width, width, n, 1, n // 2 * gap, gap) for n, gap in sizes)
        self.stack = nn.ModuleList(map(weight_norm, layers))

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(nn.functional.leaky_relu(x, 0.1))
        for layer in self.stack:
            x = x + layer(nn.functional.leaky_relu(x, 0.1))
        return x


BF16, F16, F64 = torch.bfloat16, torch.float16, torch.float64
CASES = {
    "67x67 filter": Case(lambda: nn.Conv2d(1, 1, 67, padding=1, bias=False), (1, 1, 1410, 1280)),
    "1024 taps, length 8000": Case(lambda: nn.Conv1d(64, 64, 1024), (1, 64, 8000)),
    "float64 65x65 blur, a quarter": Case(
        lambda: nn.Conv2d(3, 3, 65, groups=3, bias=False), (1, 3, 320, 320), F64
    ),
    "31x31 depthwise": Case(
        lambda: nn.Conv2d(128, 128, 31, padding=15, groups=128), (1, 128, 56, 56)
    ),
    "127x127 filters, side 400 of 4222": Case(
        lambda: nn.Conv2d(1, 30, 127, bias=False), (1, 1, 400, 400)
    ),
    "bfloat16 dilated 7x7, batch 1 of 8": Case(
        lambda: nn.Conv2d(16, 32, 7, dilation=2, bias=False), (1, 16, 112, 112), BF16
    ),
    "float16 1x1": Case(lambda: nn.Conv2d(16, 16, 1), (1, 16, 176, 320), F16),
    "bfloat16 linear": Case(lambda: nn.Linear(1000, 1000), (1000, 1000), BF16),
    "bfloat16 attention": Case(Attention, (1, 8, 256, 64), BF16),
    "transposed 1-D, long filter": Case(vocoder, (1, 1026, 224)),
    "transposed 1-D, new lengths": Case(vocoder, (1, 1026, 500), new_lengths=True),
    "transposed 1-D, short filter": Case(
        lambda: nn.ConvTranspose1d(128, 64, 4, 2, 1), (1, 128, 4000)
    ),
    "5x5 on 8 channels, training": Case(
        lambda: nn.Conv2d(8, 8, 5, padding=2), (32, 8, 32, 32), training=True
    ),
    "grouped 3-D": Case(
        lambda: nn.Conv3d(32, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3), groups=8), (1, 32, 4, 112, 112)
    ),
    "3x3x3": Case(lambda: nn.Conv3d(32, 32, 3, padding=1), (1, 32, 16, 48, 48)),
    "1x1 of YOLOv3": Case(lambda: nn.Conv2d(64, 32, 1), (1, 64, 192, 256)),
    "transposed 3x3, training, batch 8 of 32": Case(
        lambda: nn.ConvTranspose2d(16, 16, 3), (8, 16, 200, 200), training=True, channels_last=True
    ),
    "9x9 to 3 channels, batch 4 of 16": Case(
        lambda: nn.Conv2d(64, 3, 9, padding=4), (4, 64, 224, 224)
    ),
    "3 taps, training, batch 16 of 300": Case(
        lambda: nn.Conv1d(100, 200, 3), (16, 100, 3000), training=True
    ),
    "3x3 on a 4x4 map": Case(lambda: nn.Conv2d(512, 512, 3, padding=1), (1, 512, 4, 4)),
    "patch embedding": Case(lambda: nn.Conv2d(3, 768, 16, 16), (1, 3, 224, 224)),
    "reflection padding": Case(
        lambda: nn.Conv2d(64, 64, 3, padding=1, padding_mode="reflect"), (1, 64, 128, 128)
    ),
    "circular padding, training": Case(
        lambda: nn.Conv2d(64, 64, 3, padding=1, padding_mode="circular"),
        (4, 64, 64, 64),
        training=True,
    ),
    "transposed 3-D": Case(lambda: nn.ConvTranspose3d(64, 32, 2, 2), (1, 64, 16, 24, 24)),
    "3x3x3, training": Case(
        lambda: nn.Conv3d(32, 32, 3, padding=1), (1, 32, 16, 48, 48), training=True
    ),
    "vocoder stage": Case(DilatedStack, (1, 256, 256)),
    "vocoder stage, training": Case(DilatedStack, (4, 256, 64), training=True),
    "spectral norm": Case(
        lambda: spectral_norm(nn.Conv2d(256, 256, 3, padding=1)), (1, 256, 16, 16)
    ),
    "max pooling, large": Case(lambda: nn.MaxPool2d(3, 2), (1, 16, 3000, 2000)),
    "max pooling, one thread": Case(lambda: nn.MaxPool2d(3, 2, 1), (1, 64, 112, 112), threads=1),
    "average pooling": Case(lambda: nn.AvgPool2d(3, 2, 1), (1, 64, 112, 112)),
    "LSTM, 2000 steps": Case(lambda: nn.LSTM(256, 256, 2, batch_first=True), (8, 2000, 256)),
    "LSTM, 15 steps": Case(lambda: nn.LSTM(250, 200), (15, 1, 250)),
    "LSTM, one step": Case(lambda: nn.LSTM(512, 512), (1, 1, 512)),
    "GRU, batch 1": Case(lambda: nn.GRU(128, 128), (100, 1, 128)),
    "GRU, batch 32": Case(lambda: nn.GRU(256, 256), (100, 32, 256)),
}


def caller(
    layer: nn.Module, case: Case, x: Tensor, way: by_hand.Way | None = None
) -> Callable[[], Tensor]:
    lengths = itertools.count(x.shape[-1] + 1)

    def call() -> Tensor:
        image = x.new_ones(*x.shape[:-1], next(lengths)) if case.new_lengths else x
        with torch.set_grad_enabled(case.training):
            output = next(tensors_in((way or layer)(image)))
        if case.training:
            torch.autograd.grad(output, [x, *layer.parameters()], output.detach())
        return output

    return call


@click.command(help=__doc__)
@click.option(
    "--only", default="", help="Cases whose names hold one of these, with commas between."
)
@click.option("--rounds", default=3)
def main(only: str, rounds: int) -> None:
    print(f"{Machine.here()}. Milliseconds.\n")
    harness.print_header(
        ["layer", "input", "stock", "tuned", "gain", "by hand", "ran", "difference"]
    )
    threads = torch.get_num_threads()
    for name, case in CASES.items():
        if not any(word in name for word in only.split(",")):
            continue
        torch.manual_seed(0)
        torch.set_num_threads(case.threads or threads)
        stock, x = (
            case.layer().to(case.dtype).train(case.training),
            torch.randn(case.shape).to(case.dtype),
        )
        if case.channels_last:
            stock, x = (each.to(memory_format=torch.channels_last) for each in (stock, x))
        tuned, x = copy.deepcopy(stock), x.requires_grad_(case.training)
        torchplan.tune(tuned, x)
        rows = torchplan.explain(tuned, x).to_dict()["rows"]
        calls = {"stock": caller(stock, case, x), "tuned": caller(tuned, case, x)}
        difference = relative_error(calls["tuned"](), calls["stock"]())
        for way, module, run in by_hand.ways(stock, x):
            calls[way] = caller(module, case, x, run)
            assert relative_error(caller(module, case, x, run)(), caller(stock, case, x)()) < 0.02
        seconds = interleaved(calls, rounds, 0.1)
        before, after = seconds["stock"], seconds.pop("tuned")
        best = min(seconds, key=seconds.__getitem__)
        times = [f"{1e3 * it:.3g}" if it < 0.1 else f"{1e3 * it:.0f}" for it in (before, after)]
        facts = [
            f"{seconds[best] / after:.1f}x ({best})",
            ", ".join(dict.fromkeys(row["ran"] for row in rows)),
            f"{difference:.0e}",
        ]
        harness.print_row(
            [name, "x".join(map(str, case.shape)), *times, f"{before / after:.1f}x", *facts]
        )


if __name__ == "__main__":
    main()
