"""Loads the C++ core, picks its instruction set and lends it torch's threads."""

import ctypes
import functools
import importlib
import os
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch

from torchplan.errors import PlanWarning, summarize
from torchplan.native import system

core: Any = None
kernel_sets: dict[str, Any] = {}  # those that this processor can run, best first
kernels: Any = None  # the one in use, or None
missing = ""  # why there is none


def _torch_functions(*names: str) -> list[int]:
    """The addresses of torch's stable C functions. They are not in the global symbol namespace."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / system.TORCH_LIBRARY))
    return [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names]


def has(instructions: str) -> bool:
    """Whether the kernels in use can run "vnni" or "bfloat16" on this processor."""
    return bool(kernels and getattr(kernels, f"has_{instructions}"))


@functools.cache
def build_id() -> str:
    return f"{zlib.crc32(Path(core.__file__).read_bytes()):08x}" if core else "none"


@functools.cache
def warn_if_missing() -> None:
    """Once in a process."""
    if missing:
        way_out = "Unset it" if core else "Install a wheel, or install again with a C++17 compiler"
        warnings.warn(
            f"Only PyTorch's own backends can run, with no graphs or fusion: {missing}. {way_out}.",
            PlanWarning,
            stacklevel=3,
        )


def _load() -> None:
    global core, kernel_sets, kernels, missing
    try:
        loaded = importlib.import_module("torchplan.native._core")
        loaded.borrow_threads(*_torch_functions("torch_parallel_for"))
        queries = ("data_ptr", "dim", "sizes", "strides", "dtype")
        loaded.borrow_tensor_queries(_torch_functions(*(f"aoti_torch_get_{it}" for it in queries)))
    except (ImportError, OSError, AttributeError, ValueError) as error:
        missing = f"torchplan's extension did not load ({summarize(error)})"
        return
    core = loaded
    kernel_sets = {each.isa: each for each in core.kernel_sets()}
    wanted = os.environ.get("TORCHPLAN_ISA", "").strip().lower() or next(iter(kernel_sets))
    kernels = kernel_sets.get(wanted)
    if kernels is None:
        missing = f"TORCHPLAN_ISA is {wanted!r}, and this processor runs {', '.join(kernel_sets)}"


_load()
