"""Pretrained transformers in inference: torchplan against eager PyTorch and the usual exporters."""

import contextlib
import copy
import functools
import math
import statistics
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click
import harness
import torch
import transformers
from language_work import PEERS, USUAL, WORK, Work
from torch import nn

import torchplan
from torchplan.accuracy import relative_error
from torchplan.machine import Machine


def difference(answer: Any, expected: Any) -> float:
    """As a share of the largest output. Lists are of tokens, which are equal or wholly wrong."""
    if isinstance(expected, list):
        return 0.0 if answer == expected else math.inf
    return relative_error(torch.as_tensor(answer), torch.as_tensor(expected))


def _planned(work: Work, budget: float | None) -> tuple[nn.Module, float, float]:
    """A copy with the plan applied, as in a server. With the seconds to tune, and to start."""
    tuned, served = copy.deepcopy(work.model), copy.deepcopy(work.model)
    start = time.perf_counter()
    plan = torchplan.tune(tuned, work.example, budget=budget)
    middle = time.perf_counter()
    torchplan.apply(served, plan)
    work.call(served)
    return served, middle - start, time.perf_counter() - middle


def _on_unseen(work: Work, served: nn.Module, rounds: int) -> tuple[dict[str, float], float, str]:
    """Mean seconds, since a median would hide stalls. With the largest difference, and a note."""
    models = {"torchplan": served, "eager": work.model}
    calls = {name: [functools.partial(it, m) for it in work.unseen] for name, m in models.items()}
    done = harness.each_once(calls, rounds)
    pairs = list(zip(*done.values(), strict=True))
    error = max(difference(ours, stock) for (_, ours), (_, stock) in pairs)
    gains = [stock / ours for (ours, _), (stock, _) in pairs]
    note = (
        f"the median call gains {statistics.median(gains):.2f}x and the worst {min(gains):.2f}x, "
        f"and {sum(gain < 1 for gain in gains)} of {len(gains)} are slower than eager"
    )
    means = {name: statistics.mean(seconds for seconds, _ in it) for name, it in done.items()}
    return means, error, note


def _print_row(
    name: str, peers: list[str], folder: Path, rounds: int, budget: float | None
) -> list[str]:
    """Returns the notes on it."""
    work = WORK[name]()
    expected = work.call(work.model)
    makers = {
        it: functools.partial(make, folder / name / it)
        for it, make in work.peers.items()
        if it in peers
    }
    runners, faults = harness.set_up(makers, lambda run: difference(run(), expected))
    notes = [f"{peer} on {name}, {fault}" for peer, fault in faults.items()]
    served, tuning, first_call = _planned(work, budget)
    if work.unseen:
        seconds, error, note = _on_unseen(work, served, rounds)
        notes.append(f"On {name}, {note}.")
    else:
        models = {"torchplan": served, "eager": work.model}
        own = {each: functools.partial(work.call, model) for each, model in models.items()}
        seconds, error = harness.interleaved(own | runners, rounds, 0.15), 0.0
    error = max(error, difference(work.call(served), expected))
    assert error < harness.TOLERANCE, f"torchplan is off by {error:.0e} on {name}"

    ours = seconds.pop("torchplan")
    cells = {peer: f"{1e3 * taken:.2f} ({taken / ours:.2f}x)" for peer, taken in seconds.items()}
    cells |= {peer: fault.partition(":")[0] for peer, fault in faults.items()}
    facts = [f"{min(seconds.values()) / ours:.2f}x", f"{tuning:.1f} s", f"{first_call:.2f} s"]
    facts.append("same tokens" if isinstance(expected, list) else f"{error:.0e}")
    harness.print_row([name, f"{1e3 * ours:.2f}", *(cells.get(it, "") for it in peers), *facts])
    return notes


def _picked(text: str, known: Collection[str], noun: str) -> list[str]:
    names = list(dict.fromkeys(filter(None, text.split(","))))
    if unknown := [name for name in names if name not in known]:
        raise click.UsageError(f"There is no {noun} {unknown[0]!r}. Pick from {', '.join(known)}.")
    return names


@click.command(help=__doc__)
@click.option("--work", default=",".join(USUAL), help=f"all, or some of {', '.join(WORK)}.")
@click.option("--peers", default=",".join(PEERS), help=f"Some of {', '.join(PEERS)}.")
@click.option("--exports", type=Path, help="A folder that keeps the peers' converted models.")
@click.option("--threads", default=torch.get_num_threads())
@click.option("--rounds", type=click.IntRange(1), default=5)
@click.option("--budget", type=float, help="Seconds for tuning each model.")
@torch.no_grad()
def main(
    work: str, peers: str, exports: Path | None, threads: int, rounds: int, budget: float | None
) -> None:
    rows = [*WORK] if work == "all" else _picked(work, WORK, "work")
    names = _picked(f"eager,{peers}", PEERS, "peer")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    print(f"{Machine.here()}. Milliseconds, and each over torchplan's.\n")
    facts = ["best peer", "tuning", "apply and first call", "difference"]
    harness.print_header(["work", "torchplan", *names, *facts])
    with contextlib.nullcontext(exports) if exports else tempfile.TemporaryDirectory() as folder:
        notes = [it for row in rows for it in _print_row(row, names, Path(folder), rounds, budget)]
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
