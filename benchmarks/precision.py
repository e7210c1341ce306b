"""max_error on pretrained models and real inputs, against the peers in float32 and in their own
narrow formats. Errors and scores are on inputs that tuning never saw.
"""

import contextlib
import copy
import functools
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import click
import harness
import torch
import transformers
from precision_work import USUAL, WORK, Inputs, Work
from torch import Tensor, nn

import torchplan
from torchplan.common.accuracy import relative_error
from torchplan.comparing.timing import interleaved
from torchplan.errors import summarize
from torchplan.nouns.machine import Machine

Contender = list[Callable[[Inputs], Tensor]]  # as a work's `calls`


def _of(work: Work, model: nn.Module) -> Contender:
    return [functools.partial(call, model) for call in work.calls]


def _tuned(work: Work, max_error: float | None) -> tuple[Contender, str]:
    model, start = copy.deepcopy(work.model), time.perf_counter()
    examples = [functools.partial(lambda it, m: work.calls[-1](m, it), it) for it in work.examples]
    outcome = torchplan.tune(model, *examples, max_error=max_error).outcome
    counts = ", ".join(f"{count} {name}" for name, count in outcome.narrowed.items())
    facts = [counts, f"tuned in {time.perf_counter() - start:.0f} s"]
    return _of(work, model), "; ".join(filter(None, facts))


def _print_rows(name: str, budgets: list[float], matches: bool, folder: Path, rounds: int) -> None:
    work, notes = WORK[name](), dict[str, str]()
    contenders = {"eager": _of(work, work.model)}
    for peer, make in {**work.full, **work.narrow}.items():
        try:
            contenders[peer] = make(folder / name / peer)
        except Exception as failure:
            harness.print_row([name, peer, "", "", "", "", f"fails: {summarize(failure)}"])

    @functools.cache
    def answers(call: Callable[[Inputs], Tensor]) -> list[Tensor]:
        return [*map(call, work.unseen)]

    def error(each: str) -> float:
        return max(map(relative_error, *(answers(contenders[it][-1]) for it in (each, "eager"))))

    asked = {"torchplan": None} | {f"max_error={it:g}": it for it in budgets}
    for peer in sorted(work.narrow.keys() & contenders.keys(), key=error) if matches else ():
        if not any(it and it <= error(peer) < 1.25 * it for it in asked.values()):
            asked[f"max_error of {peer}"] = error(peer)
    for label, budget in asked.items():
        contenders[label], notes[label] = _tuned(work, budget)

    calls = {each: functools.partial(it[0], work.unseen[0]) for each, it in contenders.items()}
    seconds = interleaved(calls, rounds, 0.15)
    best = min(seconds[it] for it in ("eager", *work.full) if it in seconds)
    for each, taken in seconds.items():
        score = work.score(*(answers(contenders[it][0]) for it in (each, "eager")))
        speed = [f"{1e3 * taken:.1f}", f"{best / taken:.2f}x"]
        harness.print_row([name, each, *speed, f"{error(each):.2g}", score, notes.get(each, "")])


@click.command(help=__doc__)
@click.option("--work", "-w", multiple=True, default=USUAL, type=click.Choice([*WORK]))
@click.option("--max-error", "-e", "budgets", multiple=True, default=[0.01, 0.1], type=float)
@click.option(
    "--match/--no-match",
    default=True,
    help="Also tune to each narrow peer's error, unless a budget is just below that.",
)
@click.option("--exports", type=Path, help="A folder that keeps the peers' converted models.")
@click.option("--rounds", type=click.IntRange(1), default=11)
@torch.no_grad()
def main(
    work: list[str], budgets: list[float], match: bool, exports: Path | None, rounds: int
) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("always", torchplan.PlanWarning)
    print(f"{Machine.here()}. Speed is over that of the best peer in float32.\n")
    harness.print_header(["work", "on", "ms", "speed", "error", "score", "narrowed layers"])
    with contextlib.nullcontext(exports) if exports else tempfile.TemporaryDirectory() as folder:
        for name in work:
            _print_rows(name, budgets, match, Path(folder), rounds)


if __name__ == "__main__":
    main()
