"""Real peak memory, each figure from a fresh process, against estimates and limits. Linux only.

glibc is told to return freed blocks at once, so that the resident size is what is in use.
"""

import copy
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import click
import harness
import torch
import training
from models import build
from torch import nn

import torchplan
from torchplan.native import memory
from torchplan.nouns.machine import Machine

MIB = 1 << 20
LAYERS = {
    "3x3": (lambda: nn.Conv2d(64, 64, 3, padding=1), (4, 64, 160, 160)),
    "21x21": (lambda: nn.Conv2d(8, 8, 21), (1, 8, 400, 400)),
    "patches": (lambda: nn.Conv2d(32, 32, 2, 2), (4, 32, 320, 320)),
}
CANDIDATES = {
    "3x3": "torch aten.im2col onednn.prepacked direct.pixels winograd.f4.large chunked.large",
    "21x21": "fft.large fft.small",
    "patches": "gemm.patches",
}
LIMITS = [
    ("resnet18", 1, 140),
    ("resnet18", 8, 115),
    ("resnet18", 8, 160),
    ("vgg19", 1, 130),
    ("vgg19", 1, 260),
    ("unet", 4, 250),
    ("resnet18", "training", 260),
    ("mobilenet_v2", "training", 480),
]


def status(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def in_use() -> int:
    """Without the libraries' own pages."""
    return status("RssAnon")


def peak_of(action: Callable[[], object]) -> int:
    Path("/proc/self/clear_refs").write_text("5")
    action()
    return status("VmHWM") - status("RssFile")


@torch.no_grad()
def one_candidate(layer_name: str, candidate: str) -> list[int]:
    make, shape = LAYERS[layer_name]
    layer, x = make().eval(), torch.randn(shape)
    torchplan.pin(layer, "*", candidate)
    (row,) = torchplan.explain(layer, x).to_dict()["rows"]
    result = layer(x).nbytes
    memory.give_back()
    before = in_use()
    declared = next(it["workspace"] for it in row["candidates"] if it["name"] == candidate)
    return [declared, peak_of(lambda: layer(x)) - before - result]


def under_a_limit(name: str, batch: int | str, limit: int) -> list[float]:
    model, x = build(name, batch, None) if isinstance(batch, int) else training.prepared(name)
    call = training.stepper(model, x) if model.training else torch.no_grad()(lambda: model(x))
    torchplan.tune(nn.Conv2d(3, 8, 3).eval(), x[:1, :, :32, :32])  # loads the libraries
    memory.give_back()
    others = in_use() - sum(it.nbytes for it in (x, *model.state_dict().values()))
    plans = []
    tuning = peak_of(lambda: plans.append(torchplan.tune(model, x, max_memory=limit * MIB)))
    return [plans[0].outcome.peak, peak_of(call) - others, tuning - others]


def steady(name: str, trains: bool) -> list[int]:
    """Stock's peak, the tuned model's, and its packed weights."""
    model, x = training.prepared(name) if trains else build(name, 1, None)
    tuned = copy.deepcopy(model)
    plan, peaks = torchplan.tune(tuned, x, backward=trains), []
    torchplan.reset(tuned)
    for each in (model, tuned):
        call = training.stepper(each, x) if trains else torch.no_grad()(lambda it=each: it(x))
        memory.give_back()
        others = in_use() - sum(it.nbytes for it in (x, *each.state_dict().values()))
        if each is tuned:
            torchplan.apply(tuned, plan)
        call(), call()
        peaks.append(peak_of(call) - others)
        each.zero_grad()
    return [*peaks, plan.outcome.packed]


def fresh(function: Callable[..., object], *arguments: object) -> list[str]:
    command = [sys.executable, __file__, "--child", json.dumps([function.__name__, *arguments])]
    settings = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}
    done = subprocess.run(command, env=settings, stdout=subprocess.PIPE, check=True)
    return [f"{size / MIB:.1f}" for size in json.loads(done.stdout)]


@click.command(help=__doc__)
@click.argument("tables", nargs=-1, type=click.Choice(["candidates", "limits", "steady"]))
@click.option("--child", hidden=True)
def main(tables: tuple[str, ...], child: str | None) -> None:
    if child:
        name, *arguments = json.loads(child)
        print(json.dumps(globals()[name](*arguments)))
        return
    print(f"{Machine.here()}\n")
    if "candidates" in tables or not tables:
        harness.print_header(["layer", "candidate", "declared MiB", "measured"])
        for layer, names in CANDIDATES.items():
            for name in names.split():
                harness.print_row([layer, name, *fresh(one_candidate, layer, name)])
    if "limits" in tables or not tables:
        harness.print_header(["model", "batch", "limit MiB", "estimate", "a call", "while tuning"])
        for case in LIMITS:
            harness.print_row([*map(str, case), *fresh(under_a_limit, *case)])
    if "steady" in tables or not tables:
        harness.print_header(["model", "pass", "stock MiB", "tuned", "of which packed"])
        served = [(name, False) for name in ("resnet18", "unet", "mobilenet_v2")]
        for name, trains in served + [(name, True) for name in training.STEPS]:
            harness.print_row(
                [name, "training" if trains else "inference", *fresh(steady, name, trains)]
            )


if __name__ == "__main__":
    main()
