"""Wrote the files beside it, with release 0.1.0 on the path. They are never to be written again.

Later releases must open them as they are. To add a release, write new files next to these.
TORCHPLAN_ISA and ATEN_CPU_CAPABILITY were avx2, so that the package runs on most processors.
"""

import copy
import lzma
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import torchplan

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))

from support import Block, tune_regardless  # noqa: E402

CHOICES = {
    "0": "direct.pixels",
    "3": "simd",
    "4.conv1": "winograd.f2.small",
    "4.conv2": "winograd.f4.large",
    "5": "depthwise",
    "7": "direct.channels",
    "9": "simd",
    "11": "gemm.rows",
}


def network():
    stem = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    neck = [nn.Conv2d(16, 16, 3, groups=16), nn.Hardswish(), nn.Conv2d(16, 32, 1), nn.ReLU6()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    return nn.Sequential(*stem, Block(16), *neck, *head).eval()


def tuned(model, x):
    """Pins decide the races, and then leave their winners behind as plain choices."""
    for layer, candidate in CHOICES.items():
        torchplan.pin(model, layer, candidate)
    tune_regardless(model, x)
    torchplan.pin(model, "*", "auto")
    return model


@torch.no_grad()
def main(folder):
    os.environ["TORCHPLAN_CACHE"] = str(folder)
    torch.manual_seed(0)
    stock, x = network(), torch.randn(1, 3, 32, 32)
    torch.save({"weights": stock.state_dict(), "x": x, "y": stock(x)}, HERE / "stock.pt")

    model = tuned(copy.deepcopy(stock), x)
    model(x)
    torchplan.plan_of(model).save(HERE / "plan.json")
    torch.save(model, HERE / "tuned.pt")
    shutil.move(folder / "timings.sqlite", HERE / "timings.sqlite")

    placed = copy.deepcopy(stock)
    torchplan.pin(placed, "4", "winograd.f2.large")
    torchplan.pin(placed, "11", "gemm.columns")
    torchplan.require(placed, "0", exclude="onednn")
    torchplan.place(placed, "cpu")
    placed(x)
    torchplan.plan_of(placed).save(HERE / "placed.json")
    torch.save(placed, HERE / "placed.pt")

    print(torchplan.export(model, x, folder / "model.pt2"))
    (HERE / "model.pt2.xz").write_bytes(lzma.compress((folder / "model.pt2").read_bytes()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
