"""The kernels that run under a call, from the profiler and from oneDNN's log."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import profiler

from torchplan.native import system
from torchplan.nouns.candidate import Candidate
from torchplan.planning.bench import Bench

# Operators that only allocate, or describe memory in another way.
_BOOKKEEPING = frozenset(
    [
        "alias",
        "as_strided",
        "as_strided_",
        "chunk",
        "contiguous",
        "detach",
        "empty",
        "empty_like",
        "empty_strided",
        "expand",
        "flatten",
        "lift_fresh",
        "movedim",
        "narrow",
        "new_empty",
        "new_empty_strided",
        "permute",
        "reshape",
        "resize_",
        "resize_as_",
        "resolve_conj",
        "resolve_neg",
        "select",
        "set_",
        "slice",
        "split",
        "squeeze",
        "squeeze_",
        "t",
        "to",
        "transpose",
        "transpose_",
        "unbind",
        "unflatten",
        "unsafe_chunk",
        "unsafe_split",
        "unsqueeze",
        "view",
        "view_as",
        "_reshape_alias",
        "_unsafe_view",
        "_nnpack_available",
        "_fused_sdp_choice",
        "cudnn_is_acceptable",
        "result_type",
        "item",
        "_local_scalar_dense",
    ]
)


_FORWARD = "torchplan forward"
_ONEDNN_LINE = re.compile(rb"onednn_verbose")
_PROFILER_LINE = re.compile(rb"[A-Z]+:\d{4}-\d\d-\d\d ")


@contextlib.contextmanager
def _intercepting(descriptor: int, ours: re.Pattern[bytes]) -> Iterator[list[str]]:
    """Takes some lines that C code prints, and passes on the others."""
    lines: list[str] = []
    sys.stdout.flush()
    system.flush_c_streams()
    with tempfile.TemporaryFile() as log:
        original = os.dup(descriptor)
        try:
            os.dup2(log.fileno(), descriptor)
            yield lines
        finally:
            system.flush_c_streams()
            os.dup2(original, descriptor)
            os.close(original)
            log.seek(0)
            for line in log:
                if ours.match(line):
                    lines.append(line.decode(errors="replace"))
                else:
                    os.write(descriptor, line)


def _primitives(lines: list[str]) -> Iterator[str]:
    for fields in (line.split(",") for line in lines):
        if "exec" in fields:
            _, kind, implementation, *_ = fields[fields.index("exec") + 1 :]
            yield f"oneDNN {kind} {implementation}"


def _does_work(event: Any) -> bool:
    space, _, name = event.name.partition("::")
    return bool(name) and space != "autograd" and name not in _BOOKKEEPING


def _innermost(event: Any) -> bool:
    """Whether no other operator but a copy or a fill does its work for it."""
    helpers = ("aten::copy_", "aten::fill_", "aten::zero_", "aten::clone", "aten::zeros")
    return all(
        child.name in helpers or (not _does_work(child) and _innermost(child))
        for child in event.cpu_children
    )


def _is_under(event: Any, name: str) -> bool:
    return event is not None and (event.name.startswith(name) or _is_under(event.cpu_parent, name))


def kernels_under(bench: Bench, candidate: Candidate[Any]) -> tuple[list[str], list[str]]:
    """Those of the call itself, and those of its backward pass if the problem includes one."""
    bench.run(candidate)  # packs weights and compiles
    onednn, on_gpu = torch.backends.mkldnn, bench.problem.device == "cuda"
    verbose = (
        onednn.verbose(onednn.VERBOSE_ON) if onednn.is_available() else contextlib.nullcontext()
    )
    session = profiler.profile(use_device="cuda" if on_gpu else None, use_kineto=True)
    with _intercepting(1, _ONEDNN_LINE) as log, _intercepting(2, _PROFILER_LINE), verbose, session:
        bench.run(candidate, around=profiler.record_function(_FORWARD))

    def names(root: str, lines: list[str]) -> list[str]:
        events = [event for event in session.function_events if _is_under(event, root)]
        operators = [event.name for event in events if _does_work(event) and _innermost(event)]
        launched = [kernel.name for event in events for kernel in event.kernels]
        return list(dict.fromkeys([*operators, *_primitives(lines), *launched]))

    joint = bench.problem.direction == "backward"
    backward = [line for line in log if joint and ",backward" in line]
    forward = [line for line in log if line not in backward]
    return names(_FORWARD, forward), names("autograd::engine", backward)
