"""Serving all-MiniLM-L6-v2 from Python threads and from processes, with one torch thread each."""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import click
import harness
import torch
import transformers
from language_work import MINILM, load, tokens
from torch import Tensor, nn

import torchplan
from torchplan.common.accuracy import relative_error
from torchplan.nouns.machine import Machine

_TURN = 0.5  # seconds
_models: dict[str, nn.Module] = {}  # of this process, which its threads share


def _quietly_on_one_thread() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)


def _load(plan: Path) -> None:
    _quietly_on_one_thread()
    _models.update(eager=load(MINILM), torchplan=load(MINILM))
    torchplan.apply(_models["torchplan"], plan)


@torch.no_grad()
def _serve(name: str, batch: dict[str, Tensor], expected: Tensor, start: float) -> float:
    """Calls a second, in the turn that begins at `start`."""
    time.sleep(max(start - time.monotonic(), 0))
    calls, begun = 0, time.monotonic()
    while not calls or time.monotonic() < start + _TURN:
        answer = _models[name](**batch)[0]
        calls += 1
    rate = calls / (time.monotonic() - begun)
    assert (error := relative_error(answer, expected)) < harness.TOLERANCE, (
        f"{name} is off by {error:.0e}"
    )
    return rate


def _throughput(pools: list[Executor], *request: object) -> float:
    start = time.monotonic() + 0.05  # when all have their request
    return sum(job.result() for job in [pool.submit(_serve, *request, start) for pool in pools])


@click.command(help=__doc__)
@click.option("--workers", type=click.IntRange(1), default=2)
@click.option("--batch", default=1)
@click.option("--length", default=16, help="In tokens.")
@click.option("--rounds", type=click.IntRange(1), default=5)
@torch.no_grad()
def main(workers: int, batch: int, length: int, rounds: int) -> None:
    _quietly_on_one_thread()
    model, inputs = load(MINILM), tokens(MINILM, batch, length)
    expected, spawn = model(**inputs)[0], multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        torchplan.tune(model, inputs).save(plan := Path(folder) / "plan.json")
        _load(plan)
        kinds: list[list[Executor]] = [
            [ThreadPoolExecutor(1, initializer=_quietly_on_one_thread) for _ in range(workers)],
            [ProcessPoolExecutor(1, spawn, _load, (plan,)) for _ in range(workers)],
        ]
        print(f"{Machine.here()}, {batch}x{length} tokens. Calls a second.\n")
        harness.print_header(["", f"{workers} threads", f"{workers} processes", "share"])
        for name in _models:
            turns = [
                [_throughput(pools, name, inputs, expected) for pools in kinds]
                for _ in range(1 + rounds)
            ]
            threads, processes = map(statistics.median, zip(*turns[1:], strict=True))  # warm ones
            harness.print_row(
                [name, f"{threads:.1f}", f"{processes:.1f}", f"{threads / processes:.0%}"]
            )


if __name__ == "__main__":
    main()
