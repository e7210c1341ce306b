"""torchplan tune."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

import torchplan
from torchplan.cli import options
from torchplan.text import layer_label, printable, shorten


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    # It is redrawn between races only: a thread that drew it would disturb the timings.
    console = Console(stderr=True)
    bar = Progress("Tuning", *columns, console=console, auto_refresh=False, redirect_stdout=False)
    task = bar.add_task("")

    def show(done: int, total: int, next_up: str) -> None:
        label = shorten(layer_label(next_up), 24)
        bar.update(task, completed=done, total=total, description=label, refresh=True)

    with bar:
        try:
            yield show
        except BaseException:
            bar.update(task, visible=False)
            raise
        show(1, 1, "done")


@click.command(epilog=options.MODEL_HELP)
@options.model_options
@options.tuning_options
def tune(
    model_name: str,
    inputs: tuple[str, ...],
    sources: tuple[str, ...],
    train: bool,
    threads: int | None,
    all_rows: bool,
    as_json: bool,
    html: Path | None,
    output: Path | None,
    **tuning: Any,
) -> None:
    """Find the fastest candidate for every layer, and save the plan."""
    model, examples = options.load_all(model_name, inputs, sources, train, threads)
    with _progress_bar() as progress:
        plan = torchplan.tune(model, *examples, progress=progress, **tuning)
    if output:
        plan.save(output)
    report = torchplan.explain(model, examples[0])
    if html:
        report.save_html(html)
    assert plan.outcome
    if as_json:
        click.echo(json.dumps(report.to_dict() | {"outcome": plan.outcome.to_dict()}, indent=2))
    else:
        timed = (f"Timed {count}: {printable(why)}.\n" for why, count in plan.outcome.timed.items())
        click.echo(f"{report.table(all_rows)}\n\n{''.join(timed)}{plan.outcome}")
