"""Pretrained transformers in inference: torchplan against eager PyTorch and the usual exporters."""

import contextlib
import copy
import functools
import statistics
import tempfile
import time
from collections.abc import Collection
from pathlib import Path

import click
import harness
import torch
import transformers
from language_work import PEERS, USUAL, WORK, Work
from torch import nn

import torchplan
from torchplan.comparing.comparison import OURS, Result, compare
from torchplan.comparing.peers import PEERS as EVERY_PEER
from torchplan.comparing.task import Task, difference, outputs_of
from torchplan.nouns.example import decode
from torchplan.nouns.machine import Machine


def _planned(work: Work, budget: float | None) -> tuple[nn.Module, float, float]:
    """A copy with the plan applied, as in a server. With the seconds to tune, and to start."""
    tuned, served = copy.deepcopy(work.model), copy.deepcopy(work.model)
    start = time.perf_counter()
    plan = torchplan.tune(tuned, work.example, budget=budget)
    middle = time.perf_counter()
    torchplan.apply(served, plan)
    decode(work.example, served).on(served)
    return served, middle - start, time.perf_counter() - middle


def _on_unseen(work: Work, served: nn.Module, rounds: int) -> tuple[dict[str, Result], str]:
    """Mean seconds, since a median would hide stalls. With a note."""
    models = {"torchplan": served, "eager": work.model}
    calls = {name: [functools.partial(it, m) for it in work.unseen] for name, m in models.items()}
    done = harness.each_once(calls, rounds)
    pairs = list(zip(*done.values(), strict=True))
    error = max(difference(outputs_of(ours), outputs_of(stock)) for (_, ours), (_, stock) in pairs)
    gains = [stock / ours for (ours, _), (stock, _) in pairs]
    note = (
        f"the median call gains {statistics.median(gains):.2f}x and the worst {min(gains):.2f}x, "
        f"and {sum(gain < 1 for gain in gains)} of {len(gains)} are slower than eager"
    )
    means = {name: statistics.mean(seconds for seconds, _ in it) for name, it in done.items()}
    return {
        OURS: Result(seconds=means[OURS], difference=error),
        "eager": Result(seconds=means["eager"], difference=0.0),
    }, note


def _print_row(
    name: str, peers: list[str], folder: Path, rounds: int, budget: float | None
) -> list[str]:
    """Returns the notes on it."""
    work = WORK[name]()
    served, tuning, first_call = _planned(work, budget)
    if work.unseen:
        results, note = _on_unseen(work, served, rounds)
        notes = [f"On {name}, {note}."]
    else:
        rivals = {"eager": EVERY_PEER["eager"]} | {
            k: v for k, v in work.peers.items() if k in peers
        }
        task = Task(work.model, decode(work.example, work.model))
        results = compare(task, served, rivals, rounds, folder / name)
        notes = [*harness.faults(name, results)]
    facts = [f"{tuning:.1f} s", f"{first_call:.2f} s", f"{results[OURS].difference:.0e}"]
    harness.print_row([name, *harness.cells(results, peers, peers), *facts])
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
