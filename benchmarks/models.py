"""Whole models in inference: torchplan against eager PyTorch and the usual exporters."""

import copy
import os
import statistics
import sys
import tempfile
import time
from unittest import mock

import click
import harness
import torch
import torchvision
from torch import Tensor, nn

import torchplan
from torchplan.cli.unet import UNet
from torchplan.comparing.comparison import OURS, compare
from torchplan.comparing.peers import PEERS
from torchplan.comparing.task import Task
from torchplan.nouns.example import Call
from torchplan.nouns.machine import Machine

MODELS = (
    "mobilenet_v2,mobilenet_v3_large,shufflenet_v2_x1_0,efficientnet_b0,yolo11n,"
    "resnet18,resnet50,densenet121,convnext_tiny,vgg19,unet"
)
EXPORTERS = ("compile", "onnxruntime", "openvino", "ncnn")

# OpenVINO has a oneDNN of its own, and torch.compile follows ATen. The others have no such switch.
AVX2_ONLY = {
    "TORCHPLAN_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
UNRESTRICTED = ("onnxruntime", "ncnn")


def _yolo(name: str) -> nn.Module:
    """Importing ultralytics would go online, write settings, and change the environment."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")
        os.environ.update(YOLO_CONFIG_DIR=folder)
        from ultralytics.nn.tasks import DetectionModel

        model = DetectionModel(f"{name}.yaml", verbose=False)
    model.model[-1].export = True  # it then returns the decoded boxes and scores alone
    return model


def _architecture(name: str) -> tuple[nn.Module, int]:
    """With the usual side of its images."""
    if name == "unet":
        return UNet(), 256
    if name.startswith("yolo"):
        return _yolo(name), 640
    if name.startswith("timm:"):
        import timm

        model = timm.create_model(name.removeprefix("timm:"))
        return model, model.pretrained_cfg["input_size"][-1]
    model = torchvision.models.get_model(name)
    return model.features if name.startswith("vgg") else model, 224


def build(name: str, batch: int, side: int | None) -> tuple[nn.Module, Tensor]:
    """Random weights, with batch norm statistics that keep the activations of ordinary size."""
    torch.manual_seed(0)
    model, usual = _architecture(name)
    side = side or usual
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(torch.randn(2, 3, side, side))
    return model.eval(), torch.randn(batch, 3, side, side)


def _first_call(model: nn.Module, plan: torchplan.Plan, x: Tensor) -> float:
    fresh = copy.deepcopy(model)
    start = time.perf_counter()
    torchplan.apply(fresh, plan)
    fresh(x)
    return time.perf_counter() - start


def _restrict_to_avx2(peers: list[str]) -> None:
    """The libraries read their limits as they load, so this may start the program again."""
    if not AVX2_ONLY.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2_ONLY)
    if free := [name for name in peers if name in UNRESTRICTED]:
        print(f"These cannot be held to AVX2, and use all of the processor: {', '.join(free)}.")


@click.command(help=__doc__)
@click.option("--models", default=MODELS, help="unet, yolo11n, timm:NAME, or torchvision's names.")
@click.option("--peers", default=",".join(["channels_last", *EXPORTERS]))
@click.option("--batch", default=1)
@click.option("--side", type=int, help="Of the image.")
@click.option("--threads", default=torch.get_num_threads())
@click.option("--rounds", default=9)
@click.option("--avx2", is_flag=True, help="Use no wider instructions, where a peer allows that.")
@torch.no_grad()
def main(
    models: str, peers: str, batch: int, side: int | None, threads: int, rounds: int, avx2: bool
) -> None:
    names = list(dict.fromkeys(["eager", *filter(None, peers.split(","))]))
    if unknown := [name for name in names if name not in PEERS]:
        raise click.UsageError(f"There is no peer {unknown[0]!r}. Pick from {', '.join(PEERS)}.")
    if avx2:
        _restrict_to_avx2(names)
    torch.set_num_threads(threads)
    print(f"{Machine.here()}, batch {batch}. Milliseconds, and each over torchplan's.\n")
    facts = ["best exporter", "tuning", "apply and first call", "difference"]
    harness.print_header(["model", "torchplan", *names, *facts])
    leads, notes = [], []
    for name in models.split(","):
        model, x = build(name, batch, side)
        tuned = copy.deepcopy(model)
        tuning = torchplan.tune(tuned, x).outcome.tuning
        first_call = _first_call(model, torchplan.plan_of(tuned), x)
        results = compare(Task(model, Call((x,))), tuned, {it: PEERS[it] for it in names}, rounds)
        cells = harness.cells(results, names, EXPORTERS)
        leads += [float(cells[-1].removesuffix("x"))] if cells[-1] else []
        notes += harness.faults(name, results)
        facts = [f"{tuning:.1f} s", f"{first_call:.2f} s", f"{results[OURS].difference:.0e}"]
        harness.print_row([name, *cells, *facts])
    if leads:
        mean = statistics.geometric_mean(leads)
        notes.append(f"Geometric mean against the best exporter, of {len(leads)}: {mean:.2f}x")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
