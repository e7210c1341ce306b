"""All that Python asks of the operating system. Linux answers; elsewhere there are defaults."""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

TORCH_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(
    sys.platform, "libtorch_cpu.so"
)
_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_ASSUMED_CACHE, _ASSUMED_MEMORY = 16 << 20, 8 << 30

_libc = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def loaded_library(name: str) -> ctypes.CDLL:
    """Raises OSError unless the process has it already."""
    if not hasattr(os, "RTLD_NOLOAD"):
        raise OSError(f"{name} cannot be looked for on {sys.platform}")
    return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)


def flush_c_streams() -> None:
    _libc.fflush(None)


def advise_huge_pages(address: int, size: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = ctypes.c_void_p(-(-address // mmap.PAGESIZE) * mmap.PAGESIZE)
        _libc.madvise(start, ctypes.c_size_t(size - mmap.PAGESIZE), mmap.MADV_HUGEPAGE)


def trim_heap() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def cores() -> int:
    """The hardware threads that this process may run on."""
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return len(own) or os.cpu_count() or 1


def seconds_waited() -> float:
    """How long this process's threads have been ready to run and had no core."""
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
def cpu_name() -> str:
    """Virtual machines report vague names, so the model numbers are added."""
    info = _proc_fields("/proc/cpuinfo")
    name = info.get("model name") or platform.processor() or platform.machine()
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = "/".join(info[key] for key in keys if key in info)
    return f"{name} ({numbers})" if numbers else name


def cpu_features() -> set[str]:
    """Without underscores, which compilers leave out. Empty where the system does not say."""
    info = _proc_fields("/proc/cpuinfo")
    return set(info.get("flags", info.get("Features", "")).replace("_", "").split())


@functools.cache
def cache_bytes() -> int:
    """The size of the last-level cache."""
    try:
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(file.read_text().strip().removesuffix("K")) for file in files) << 10
    except (OSError, ValueError):
        return _ASSUMED_CACHE


def free_memory() -> int:
    """The bytes that can be had right now. Where that is not told, half of all."""
    if available := _proc_fields("/proc/meminfo").get("MemAvailable"):
        return max(min([int(available.split()[0]) << 10, *_room_in_cgroups()]), 0)
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    return _ASSUMED_MEMORY // 2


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
