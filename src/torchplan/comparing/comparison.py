"""Sets up each peer for a task, checks its answer, and times all of them."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

import msgspec
import torch
from torch import nn

from torchplan.comparing.peers import Peer
from torchplan.comparing.task import Runner, Task, difference, outputs_of
from torchplan.comparing.timing import interleaved
from torchplan.errors import summarize

OURS = "torchplan"
_TURN = 0.15  # seconds


class Result(msgspec.Struct):
    status: Literal["ok", "not installed", "does not apply", "failed"] = "ok"
    reason: str = ""
    seconds: float | None = None  # the median, for one call
    difference: float | None = None  # from eager, as a share of the largest output, if comparable


def compare(
    task: Task,
    tuned: nn.Module,
    peers: Mapping[str, Peer],
    rounds: int,
    exports: Path | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> dict[str, Result]:
    """`task` has the stock model. A folder for `exports` keeps the converted ones."""
    with torch.set_grad_enabled(task.trains), tempfile.TemporaryDirectory() as scratch:
        unused = torch.manual_seed(0).get_state()
        expected = outputs_of(task.runner()())
        draws = not unused.equal(torch.get_rng_state())
        runners = {OURS: task._replace(model=tuned).runner()}
        results = {OURS: Result(difference=difference(outputs_of(runners[OURS]()), expected))}
        for name, peer in peers.items():
            if reason := peer.unfit(task):
                results[name] = Result("does not apply", reason)
            elif missing := peer.missing():
                results[name] = Result("not installed", f"pip install {' '.join(missing)}")
            else:
                progress(f"Setting up {name}")
                try:
                    run: Runner = peer.make(task, (exports or Path(scratch)) / name)
                    error = difference(outputs_of(run()), expected)
                    comparable = not (draws and peer.has_own_generator)
                    results[name] = Result(difference=error if comparable else None)
                    runners[name] = run
                except Exception as error:
                    results[name] = Result("failed", summarize(error))
        progress("Timing")
        for name, seconds in interleaved(runners, rounds, _TURN).items():
            results[name].seconds = seconds
    return results
