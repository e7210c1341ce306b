"""Whole models in inference: torchplan against eager PyTorch and the usual exporters."""

import copy
import functools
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
from peers import AVX2_ONLY, EXPORTERS, PEERS, UNRESTRICTED, Runner
from torch import Tensor, nn

import torchplan
from torchplan.accuracy import relative_error
from torchplan.cli.unet import UNet
from torchplan.machine import Machine
from torchplan.trees import tensors_in

MODELS = (
    "mobilenet_v2,mobilenet_v3_large,shufflenet_v2_x1_0,efficientnet_b0,yolo11n,"
    "resnet18,resnet50,densenet121,convnext_tiny,vgg19,unet"
)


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


def _error(run: Runner, expected: Tensor) -> float:
    """Of the first output."""
    result = run()
    first = next(iter(tensors_in(result)), result)
    return relative_error(torch.as_tensor(first).reshape(expected.shape), expected)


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
@click.option("--peers", default=",".join(PEERS))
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
        expected = next(iter(tensors_in(model(x))))
        tuned = copy.deepcopy(model)
        tuning = torchplan.tune(tuned, x).outcome.tuning
        first_call = _first_call(model, torchplan.plan_of(tuned), x)
        contenders = {"torchplan": PEERS["eager"](tuned, x)}
        error = _error(contenders["torchplan"], expected)
        assert error < harness.TOLERANCE, f"torchplan is off by {error:.0e} on {name}"
        makers = {peer: functools.partial(PEERS[peer], model, x) for peer in names}
        runners, faults = harness.set_up(makers, functools.partial(_error, expected=expected))
        notes += [f"{peer} on {name}, {fault}" for peer, fault in faults.items()]

        seconds = harness.interleaved(contenders | runners, rounds, 0.15)
        ours = seconds.pop("torchplan")
        cells = {peer: f"{1e3 * time:.2f} ({time / ours:.2f}x)" for peer, time in seconds.items()}
        cells |= {peer: fault.partition(":")[0] for peer, fault in faults.items()}
        lead = min((seconds[peer] / ours for peer in seconds if peer in EXPORTERS), default=None)
        leads += [lead] if lead else []
        facts = [f"{lead:.2f}x" if lead else "", f"{tuning:.1f} s", f"{first_call:.2f} s"]
        harness.print_row(
            [name, f"{1e3 * ours:.2f}", *map(cells.get, names), *facts, f"{error:.0e}"]
        )
    if leads:
        mean = statistics.geometric_mean(leads)
        notes.append(f"Geometric mean against the best exporter, of {len(leads)}: {mean:.2f}x")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
