"""Questions that only a card answers: a launch's cost, profiles, and cuDNN's own switches."""

import copy
import json
import math
import sys
import tempfile
import time
from pathlib import Path

import gpu_harness
import torch
from torch import nn

import torchplan
from torchplan.candidates import candidates_for
from torchplan.candidates.conv import cudnn_limits
from torchplan.common.units import format_size
from torchplan.explaining.dry_run import sites_of
from torchplan.native.cudnn import gpu, profiles

PROFILE = Path("build/gpu/profile.json")


def _layer(device: str) -> tuple[nn.Module, torch.Tensor]:
    layer = nn.Conv2d(64, 64, 3, padding=1, bias=False, device=device)
    return layer, torch.randn(32, 64, 56, 56, device=device)


@torch.no_grad()
def _host_cost() -> str:
    stock, x = nn.Conv2d(8, 8, 3).to("cuda").eval(), torch.randn(1, 8, 8, 8, device="cuda")
    pinned = copy.deepcopy(stock)
    torchplan.pin(pinned, "*", "cudnn")
    stock(x), pinned(x)
    theirs, ours = (1e6 * gpu_harness.steady_seconds(lambda m=m: m(x)) for m in (stock, pinned))
    return f"A tiny convolution takes {theirs:.1f} us on stock and {ours:.1f} us on an engine."


def _profiles(problems: list) -> list[str]:
    def names() -> set[tuple[str, str]]:
        return {(p.direction, it.name) for p in problems for it in candidates_for(p, "cudnn")}

    PROFILE.parent.mkdir(parents=True, exist_ok=True)
    PROFILE.write_text(profiles.record())
    live, lines = names(), []
    for name in (str(PROFILE), *profiles.BUILT_IN):
        with gpu.pretending(profiles.load(name)):
            listed = names()
        counts = f"{len(listed & live)} of the card's {len(live)} engines, and {len(listed - live)}"
        lines.append(f"The profile {name} lists {counts} others.")
    return lines


@torch.no_grad()
def work() -> None:
    """What stock PyTorch does with the layer."""
    layer, x = _layer("cuda")
    before = torch.cuda.memory_allocated()
    size = layer(x).nbytes
    workspace = torch.cuda.max_memory_allocated() - before - size
    with torch.profiler.profile() as profile:
        layer(x)
        torch.cuda.synchronize()
    kernels = sorted({kernel.name for event in profile.events() for kernel in event.kernels})
    gpu_harness.report("stock", workspace=workspace, kernels=kernels)


def _switches(forward, deadline: float) -> list[str]:
    def stock(**environment: str) -> dict | None:
        seconds = min(deadline - time.monotonic(), 60)
        return gpu_harness.in_fresh_process(__file__, [], seconds, **environment).get("stock")

    config = next(iter(cudnn_limits.stock_engines(forward, gpu.current_model())))
    rule = {"rule_id": "probe", "operation": "ConvFwd", "engine": config.engine}
    with tempfile.TemporaryDirectory() as folder:
        errata = Path(folder, "errata.json")
        errata.write_text(json.dumps({"version": 1, "rules": [rule]}))
        plain, capped = stock(), stock(CUDNN_CONV_WSCAP_DBG="1")
        barred = stock(CUDNN_ERRATA_JSON_FILE=str(errata))
    if not (plain and capped and barred):
        return ["cuDNN's switches were not measured."]
    took, expected = plain["workspace"], cudnn_limits.stock_workspace(forward)
    effect = "leaves" if barred["kernels"] == plain["kernels"] else "changes"
    return [
        f"Stock takes {format_size(took)} of workspace, and we expect {format_size(expected)}.",
        f"With CUDNN_CONV_WSCAP_DBG=1 it takes {format_size(capped['workspace'])}.",
        f"An errata file that bars engine {config.engine} {effect} its kernels.",
    ]


def main(deadline: float = math.inf) -> None:
    layer, x = _layer("meta")
    problems = [problem for _, problem in sites_of(layer, lambda it: it(x.requires_grad_()))]
    print("", _host_cost(), *_profiles(problems), sep="\n", flush=True)
    print(*_switches(problems[0], deadline), sep="\n")


if __name__ == "__main__":
    work() if "--worker" in sys.argv else main()
