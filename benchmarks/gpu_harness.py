"""GPU timing, and fresh processes: PyTorch remembers its engines, so rivals cannot share one."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

DRY_RUN = os.environ.get("GPU_DRY_RUN") == "1"
DEVICE = "cpu" if DRY_RUN else "cuda"

_MARK = "result: "


def report(key: str, **figures: Any) -> None:
    """From a worker to `in_fresh_process`, at once, so that it outlives a crash."""
    print(_MARK + json.dumps({key: figures}), flush=True)


def in_fresh_process(
    script: str, arguments: list[str], seconds: float, **environment: str
) -> dict[str, Any]:
    """What the script reports before it ends or its time is up."""
    command = [sys.executable, script, "--worker", *arguments]
    try:
        output = subprocess.run(
            command, stdout=subprocess.PIPE, timeout=max(seconds, 0), env=os.environ | environment
        ).stdout
    except subprocess.TimeoutExpired as stopped:
        print(f"Out of time: {' '.join(arguments)}", file=sys.stderr)
        output = stopped.stdout or b""
    lines = (line for line in output.decode().splitlines() if line.startswith(_MARK))
    return {key: it for line in lines for key, it in json.loads(line[len(_MARK) :]).items()}


def seconds_of(call: Callable[[], object], repeats: int = 1) -> float:
    """For one call, on the host's clock, from an idle GPU to an idle GPU."""
    torch.get_device_module(DEVICE).synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.get_device_module(DEVICE).synchronize()
    return (time.perf_counter() - start) / repeats


def steady_seconds(call: Callable[[], object]) -> float:
    """The median of five runs of calls, each of about 0.1 s. A slow call gets two."""
    once = seconds_of(call)
    repeats = max(1, min(int(0.1 / once), 1000))
    return statistics.median(seconds_of(call, repeats) for _ in range(5 if once < 0.5 else 2))


def take_peak() -> int:
    """The allocator's most bytes since the last call."""
    if DRY_RUN:
        return 0
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1e3 * seconds:.{3 if seconds < 1e-3 else 1}f}"
