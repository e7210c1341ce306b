"""torchplan show, diff and check."""

import json
from pathlib import Path
from typing import Any

import click

import torchplan
from torchplan.cli import options
from torchplan.common.text import printable


@click.command()
@click.argument("file", metavar="PLAN")
@options.json_option
def show(file: str, as_json: bool) -> None:
    """Print a plan file, with the times that the timing store has for it."""
    from torchplan.plan import data_of, describe
    from torchplan.planning.evidence import times_of
    from torchplan.store import plan_file

    data = data_of(torchplan.Plan.load(file))
    click.echo(plan_file.dumps(data).rstrip() if as_json else describe(data, times_of(data)))


@click.command()
@click.argument("files", nargs=2, metavar="OLD NEW")
@click.option("--exit-code", is_flag=True, help="Exit with status 1 if they differ.")
@options.json_option
def diff(files: tuple[str, str], exit_code: bool, as_json: bool) -> None:
    """List what differs between two plan files."""
    from torchplan.plan import data_of
    from torchplan.store.plan_diff import differences, lines

    old, new = (data_of(torchplan.Plan.load(file)) for file in files)
    changes = differences(old, new)
    if as_json:
        click.echo(json.dumps([change.to_dict() for change in changes], indent=2))
    else:
        click.echo("\n".join(map(printable, lines(old, new))) or "The plans are the same.")
    raise SystemExit(int(exit_code and bool(changes)))


@click.command(epilog=options.MODEL_HELP)
@click.argument("names", nargs=-1, required=True, metavar="PLAN [MODEL]")
@click.option("--model", "model_name", metavar="MODEL", hidden=True)
@options.input_options
@options.train_option
@options.threads_option
def check(
    names: tuple[str, ...],
    model_name: str | None,
    inputs: tuple[str, ...],
    dtype: str | None,
    train: bool,
    threads: int | None,
) -> None:
    """Exit with status 1 if a plan does not fit this machine and torch, or MODEL.

    With --input the model is also run, and every call that it makes must be in the plan.
    """
    if len(names) + (model_name is not None) > 2:
        raise click.UsageError("Give one plan file, and at most one model.")
    file, *rest = sorted(names, key=lambda name: not Path(name).is_file())
    model_name = model_name or next(iter(rest), None)
    if inputs and model_name is None:
        raise click.UsageError("--input needs a MODEL.")

    from torchplan.verbs.check import misfits

    plan = torchplan.Plan.load(file)
    options.use_threads(threads)
    model, examples = None, list[Any]()
    if model_name is not None:
        model, examples = options.load(model_name, inputs, dtype, train, threads, (), bool(inputs))
    with options.output_to_stderr():
        found = misfits(plan, model, next(iter(examples), None))
    here = "this machine and torch" + " and the model" * (model is not None)
    click.echo("\n".join(map(printable, found)) or f"The plan fits {here}.")
    raise SystemExit(int(bool(found)))
