"""Models and reported cases on a GPU: cudnn.benchmark off and on, tuned, and in a second run.

Then the recurrent benchmark and the probes. Whatever has not run when time is up is shown as "-".
With GPU_DRY_RUN=1, tiny sizes run on the CPU, to try the benchmark itself.
"""

import contextlib
import functools
import gc
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpu_harness
import gpu_lstm
import gpu_probes
import harness
import torch
from gpu_cases import CASES
from gpu_harness import DEVICE, DRY_RUN, milliseconds
from gpu_workloads import MODELS, WORKLOADS
from torch import Tensor, nn

import torchplan
from torchplan.common.units import format_size
from torchplan.errors import summarize
from torchplan.native.cudnn import engines, library

MODEL_SECONDS, CASE_SECONDS, LSTM_SECONDS, PROBE_SECONDS = 410, 80, 30, 20
TUNING_SECONDS = 12  # for one workload
_SPARE = 256 << 20

Call = Callable[[nn.Module], Tensor]
Results = dict[str, dict[str, Any]]  # by mode


def _workload(name: str) -> tuple[nn.Module, list[Call], Callable[[], None]]:
    """The model, its examples, and a step on each of its shapes. Tuning sees two of those."""
    torch.manual_seed(0)
    if name in CASES:
        (model, x), precision, optimizer = CASES[name].build(DEVICE), None, None
        inputs = [x]
    else:
        work = WORKLOADS[name]
        model, precision = MODELS[work.model].make(), MODELS[work.model].autocast
        model = model.to(DEVICE).train(work.training)
        inputs = [torch.randn(shape, device=DEVICE) for shape in work.shapes(DRY_RUN)]
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def forward(x: Tensor, module: nn.Module) -> Tensor:
        with torch.autocast(DEVICE, precision, enabled=bool(precision) and not DRY_RUN):
            return module(x)

    def step() -> None:
        for x in inputs:
            with torch.set_grad_enabled(model.training):
                y = forward(x, model)
            if model.training:
                model.zero_grad()
                x.grad = None
                y.backward(y.detach() / y.numel() if optimizer else y.detach())
                if optimizer:
                    optimizer.step()

    return model, [functools.partial(forward, x) for x in inputs[:2]], step


def _measure(name: str, mode: str, folder: Path) -> dict[str, Any]:
    model, examples, step = _workload(name)
    figures: dict[str, Any] = {}
    plan, listings = folder / f"{name}.json", engines.configs.cache_info().misses
    gpu_harness.take_peak()
    if mode == "tuned":
        limit = json.loads((folder / "limits.json").read_text()).get(name)
        rules = {"max_memory": limit, "budget": TUNING_SECONDS / (4 if DRY_RUN else 1)}
        if name in CASES and CASES[name].fault == "determinism":
            rules["deterministic"] = True
        tune = lambda: torchplan.tune(model, *examples, **rules).save(plan)  # noqa: E731
        figures |= {"tuning": gpu_harness.seconds_of(tune), "limit": limit}
    elif mode == "replayed":
        torchplan.apply(model, plan)
    figures["first"] = gpu_harness.seconds_of(step)
    figures["searched"] = engines.configs.cache_info().misses > listings
    if mode != "tuned":
        figures["step"] = gpu_harness.steady_seconds(step)
    return figures | {"peak": gpu_harness.take_peak()}


def work(mode: str, folder: str, *names: str) -> None:
    """PyTorch's cache is keyed by shape. So a later workload of a model gets some engines free."""
    torch.backends.cudnn.benchmark = mode == "on"
    for name in names:
        repeatable = name in CASES and CASES[name].fault == "determinism"
        torch.backends.cudnn.deterministic = repeatable and mode in ("off", "on")
        try:
            gpu_harness.report(name, **_measure(name, mode, Path(folder)))
        except Exception as error:
            gpu_harness.report(name, error=summarize(error)[:120])
        gc.collect()
        torch.cuda.empty_cache()


def _limit(name: str, off: dict[str, Any]) -> int | None:
    """A quarter more than an untuned step takes, or for a wasteful case a few times its tensors."""
    if name in WORKLOADS and off.get("peak"):
        return off["peak"] * 5 // 4 + _SPARE
    if name in CASES and CASES[name].fault == "memory":
        _, x = CASES[name].build("meta")
        return 4 * x.nbytes + _SPARE
    return None


def _compare(names: list[str], seconds: float) -> dict[str, Results]:
    found: dict[str, Results] = {name: {} for name in names}
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        # The share of the time that is left which each mode may take.
        for mode, share in (("off", 0.15), ("on", 0.25), ("tuned", 0.82), ("replayed", 1.0)):
            left = share * (deadline - time.monotonic())
            reports = gpu_harness.in_fresh_process(
                __file__, [mode, folder, *names], left, TORCHPLAN_CACHE=folder
            )
            for name in names:
                found[name][mode] = reports.get(name, {})
            limits = {name: _limit(name, found[name]["off"]) for name in names}
            Path(folder, "limits.json").write_text(json.dumps(limits))
    return found


def _ratio(results: Results, mode: str) -> float | None:
    with contextlib.suppress(KeyError):
        return results[mode]["step"] / results["replayed"]["step"]
    return None


def _targets(name: str, results: Results) -> dict[str, bool | None]:
    """None where there is no figure to judge by."""
    over_off, over_on, tuned = _ratio(results, "off"), _ratio(results, "on"), results["tuned"]
    targets = {"as fast as benchmark": over_on and over_on >= 1}
    if name not in WORKLOADS or not WORKLOADS[name].varying:  # a new size may have to list engines
        searched = results["replayed"].get("searched")
        targets["no search"] = None if searched is None else not searched
    if name in CASES and CASES[name].fault == "speed":
        targets["5x"] = over_off and over_off >= 5
    if tuned.get("limit"):
        targets["memory"] = max(tuned["peak"], results["replayed"].get("peak", 0)) <= tuned["limit"]
    return targets


def _print(found: dict[str, Results]) -> None:
    modes = ("off", "on", "replayed")
    print("\nMilliseconds for a step on each shape. Gains are the replayed plan's.\n")
    harness.print_header(["workload", *modes, "over off", "over on"])
    for name, results in found.items():
        times = [milliseconds(results[mode].get("step")) for mode in modes]
        gains = [f"{gain:.2f}x" if (gain := _ratio(results, it)) else "-" for it in modes[:2]]
        harness.print_row([name, *times, *gains])
    if gains := [*filter(None, (_ratio(it, "on") for it in found.values()))]:
        mean = statistics.geometric_mean(gains)
        print(f"\nOver cudnn.benchmark: {mean:.2f}x in the mean, and {min(gains):.2f}x at worst.")
    print("\nMilliseconds for the first step and for tuning, then peak memory, tuning included.\n")
    harness.print_header(["workload", *modes, "tuning", "off", "on", "tuned", "limit"])
    for name, results in found.items():
        firsts = [results[mode].get("first") for mode in modes]
        peaks = [results[mode].get("peak") for mode in ("off", "on", "tuned")]
        times = map(milliseconds, [*firsts, results["tuned"].get("tuning")])
        sizes = (format_size(it) if it else "-" for it in [*peaks, results["tuned"].get("limit")])
        harness.print_row([name, *times, *sizes])
    print("\nTargets. A case that was slow when it was reported need not be slow on this GPU.\n")
    words = {True: "met", False: "MISSED", None: "not measured"}
    for name, results in found.items():
        verdicts = [f"{target}: {words[met]}" for target, met in _targets(name, results).items()]
        errors = [f"{mode} raised {it['error']}" for mode, it in results.items() if "error" in it]
        print(f"- {name}: {'; '.join(verdicts + errors)}", flush=True)


def main(names: list[str]) -> None:
    card = "A dry run on the CPU" if DRY_RUN else torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, cuDNN {library.version()}")
    _print(_compare([it for it in WORKLOADS if it.split()[0] in (names or MODELS)], MODEL_SECONDS))
    if not (DRY_RUN or names):
        _print(_compare(list(CASES), CASE_SECONDS))
        gpu_lstm.main(time.monotonic() + LSTM_SECONDS)
        gpu_probes.main(time.monotonic() + PROBE_SECONDS)


if __name__ == "__main__":
    work(*sys.argv[2:]) if "--worker" in sys.argv else main(sys.argv[1:])
