"""Machine: where evidence holds."""

import contextlib
import functools
import os
import platform
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch

import torchplan
from torchplan import accuracy
from torchplan.native import extension, private

_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Machine(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    cpu: str
    threads: int
    torch: str
    kernels: str  # the instruction set of our kernels, or "none"

    @classmethod
    def here(cls) -> "Machine":
        return cls(
            cpu=_cpu_name(),
            threads=torch.get_num_threads(),
            torch=str(torch.__version__),
            kernels=extension.kernels.isa if extension.kernels else "none",
        )

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        return f"{self.cpu}, {threads}, torch {self.torch}, kernels: {self.kernels}"


def context(device: str, kind: str) -> dict[str, object]:
    """All that a timing of one kind of operation depends on, besides the call itself."""
    facts = msgspec.structs.asdict(Machine.here()) | {
        "torchplan": f"{torchplan.__version__}+{extension.build_id()}",
        "precision": accuracy.float32_precision(kind, device),
        "switches": private.choice_switches(),
    }
    if device == "cuda":
        matmul = torch.backends.cuda.matmul
        facts |= {
            "gpu": torch.cuda.get_device_name(),
            "cudnn": torch.backends.cudnn.version(),
            "cudnn.benchmark": torch.backends.cudnn.benchmark,
            "reduced_sums": (
                matmul.allow_fp16_reduced_precision_reduction,
                matmul.allow_bf16_reduced_precision_reduction,
            ),
        }
    else:
        facts["capability"] = torch.backends.cpu.get_cpu_capability()
        facts["onednn_limit"] = os.environ.get("ONEDNN_MAX_CPU_ISA")
    return facts


class Contention:
    """Whether other programs have kept our threads from running since this was made.

    Threads wait for each other in every parallel call, so timings are then many times too long.
    """

    _MOST_WAITING = 0.25  # of the time, for the average thread
    _BRIEF = 0.02

    def __init__(self) -> None:
        self._started, self._waited = time.perf_counter(), seconds_waited()

    def was_high(self) -> bool:
        waited = (seconds_waited() - self._waited) / torch.get_num_threads()
        return waited > max(self._MOST_WAITING * (time.perf_counter() - self._started), self._BRIEF)


def seconds_waited() -> float:
    """How long this process's threads have been ready to run and had no core. Linux tells."""
    waited = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError, IndexError, ValueError):
            waited += int(path.read_text().split()[1])
    return waited / 1e9


def _proc_fields(path: str) -> dict[str, str]:
    try:
        first_block = Path(path).read_text().partition("\n\n")[0]
    except OSError:
        return {}
    pairs = (line.partition(":") for line in first_block.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


@functools.cache
def _cpu_name() -> str:
    """Virtual machines report vague names, so the model numbers are added."""
    info = _proc_fields("/proc/cpuinfo")
    name = info.get("model name") or platform.processor() or platform.machine()
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = "/".join(info[key] for key in keys if key in info)
    return f"{name} ({numbers})" if numbers else name


@functools.cache
def cache_bytes() -> int:
    """The size of the last-level cache."""
    try:
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(file.read_text().strip().removesuffix("K")) for file in files) << 10
    except (OSError, ValueError):
        return 16 << 20


def free_bytes(device: str) -> int:
    """The memory that can be had on a device right now."""
    if device == "cuda":
        return free_on_card(torch.device("cuda", torch.cuda.current_device()))
    if available := _proc_fields("/proc/meminfo").get("MemAvailable"):
        free = int(available.split()[0]) << 10
    else:
        free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    return max(min([free, *_room_in_cgroups()]), 0)


def free_on_card(card: torch.device) -> int:
    """With what torch's allocator has cached, and within the share that this process is allowed."""
    module = getattr(torch, card.type)
    (free, total), taken = module.mem_get_info(card), module.memory_allocated(card)
    share = module.get_per_process_memory_fraction(card) if card.type == "cuda" else 1
    return max(int(min(free + module.memory_reserved(card), share * total)) - taken, 0)


def _room_in_cgroups() -> Iterator[int]:
    """A container or a job may be allowed less than its host has. Its page cache gives way."""
    versions = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))
    for controller, limit_file, taken in versions:
        own = _own_cgroup(controller)
        for group in (own, *own.parents):  # a container may see its own as the root
            folder = _CGROUP / controller / group
            with contextlib.suppress(OSError, ValueError):
                limit = int((folder / limit_file).read_text())
                sizes = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield limit - int(sizes.get(taken, 0))


def _own_cgroup(controller: str) -> Path:
    """Version 2 has one hierarchy, which names no controller."""
    with contextlib.suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                return Path(path.lstrip("/"))
    return Path()
