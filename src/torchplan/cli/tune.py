"""torchplan tune."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

import torchplan
from torchplan.cli import options
from torchplan.common.text import counted, layer_label, printable


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[int, int, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    # It is redrawn between races only: a thread that drew it would disturb the timings.
    console = Console(stderr=True)
    bar = Progress("Tuning", *columns, console=console, auto_refresh=False, redirect_stdout=False)
    task = bar.add_task("")

    def show(done: int, total: int, next_up: str) -> None:
        bar.update(
            task, completed=done, total=total, description=layer_label(next_up), refresh=True
        )

    with bar:
        try:
            yield show
        except BaseException:
            bar.update(task, visible=False)
            raise
        show(1, 1, "done")


@click.command(epilog=options.MODEL_HELP)
@options.searching_example_options
@options.report_options
@options.tuning_options
def tune(
    model_name: str,
    inputs: tuple[str, ...],
    dtype: str | None,
    sources: tuple[str, ...],
    train: bool,
    threads: int | str | None,
    all_rows: bool,
    as_json: bool,
    html: Path | None,
    output: Path | None,
    **tuning: Any,
) -> None:
    """Find the fastest candidate for every layer, and save the plan."""
    count, goal = (None, threads) if isinstance(threads, str) else (threads, None)
    tuning["threads"] = goal
    model, examples = options.load(model_name, inputs, dtype, train, count, sources)
    with options.output_to_stderr():
        with progress_bar() as progress:
            plan = torchplan.tune(model, *examples, progress=progress, **tuning)
        if output:
            plan.save(output)
        options.use_threads(plan.threads if goal else None)
        report = torchplan.explain(model, examples[0])
    if html:
        report.save_html(html)
    assert plan.outcome
    if as_json:
        click.echo(json.dumps(report.to_dict() | {"outcome": plan.outcome.to_dict()}, indent=2))
    else:
        timed = "".join(f"{_sentence(*it)}\n" for it in plan.outcome.timed.items())
        click.echo(f"{report.table(all_rows)}\n\n{timed}{plan.outcome}")


def _sentence(why: str, count: int) -> str:
    """On the problems that the timing store lacked."""
    were = "it was" if count == 1 else "they were"
    reason = f"{were} {why}" if why.startswith(("never", "timed")) else why
    reason += " on this machine before" * why.startswith("never")
    return f"Timed {counted(count, 'kind')} of call, because {printable(reason)}."
