"""torchplan selftest."""

import importlib
import json
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

import click

from torchplan.cli import options
from torchplan.common.text import printable
from torchplan.errors import UsageError, suggest, summarize

_MOST_FAULTS = 20


def _import(modules: tuple[str, ...]) -> None:
    sys.path.insert(0, str(Path.cwd()))
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception as error:
            raise UsageError(f"Cannot import {name!r}. {summarize(error)}") from error


def _picked(given: tuple[str, ...], known: list[str], noun: str) -> list[str]:
    for name in (it for it in given if it not in known):
        hint = suggest(name, known) or f" There are {', '.join(known)}."
        raise UsageError(f"There is no {noun} {name!r} to test.{hint}")
    return [it for it in known if it in given or not given]


def _line(*cells: Any) -> str:
    return printable("{:<7} {:<12} {:<8} {:>6} {:>6} {:>7}  {}".format(*cells)).rstrip()


@click.command()
@click.option("--only", multiple=True, metavar="NAME", help="A family or a check. Repeatable.")
@click.option("--device", "wanted", multiple=True, help="cpu or cuda:0, say. By default, all.")
@click.option(
    "--import",
    "modules",
    multiple=True,
    metavar="MODULE",
    help="A module that registers kernels of your own, which are then tested too.",
)
@options.output_option(
    "Write the results here, to attach to a bug report.", "torchplan-selftest.json"
)
@options.json_option
def selftest(
    only: tuple[str, ...],
    wanted: tuple[str, ...],
    modules: tuple[str, ...],
    output: Path,
    as_json: bool,
) -> None:
    """Check every family of candidates against float64, on every device here."""
    import msgspec

    from torchplan.common.files import replace_atomically
    from torchplan.nouns.machine import Machine
    from torchplan.selftest import runner
    from torchplan.selftest.result import verdict

    _import(modules)
    devices = _picked(wanted, runner.devices(), "device")
    subjects = _picked(only, runner.subjects(), "family or check")
    started, results = time.monotonic(), []
    click.echo(f"{Machine.here()}\n", err=as_json)
    click.echo(
        _line("device", "subject", "verdict", "passed", "failed", "skipped", ""), err=as_json
    )
    for each in runner.run([runner.Job(d, it) for d in devices for it in subjects], modules):
        results += each
        status, counts = verdict(each)
        why = textwrap.shorten(each[0].detail, 60) * (status == "skipped")
        numbers = (counts[it] or "" for it in ("passed", "failed", "skipped"))
        click.echo(_line(each[0].device, each[0].subject, status, *numbers, why), err=as_json)

    status, counts = verdict(results)
    found = runner.environment() | {"verdict": status, "seconds": round(time.monotonic() - started)}
    text = json.dumps(found | {"results": json.loads(msgspec.json.encode(results))}, indent=1)
    faults = [it for it in results if it.status == "failed"][:_MOST_FAULTS]
    lines = [f"FAILED on {it.device}: {it.what or it.subject}: {it.detail}" for it in faults]
    totals = ", ".join(f"{counts[it]} {it}" for it in ("passed", "failed", "skipped"))
    lines.append(f"{totals}, in {found['seconds']} s. The details are in {output}.")
    click.echo(text if as_json else "\n".join(["", *map(printable, lines)]))
    try:
        replace_atomically(output.expanduser(), text + "\n")
    except OSError as error:
        raise UsageError(f"Cannot write {str(output)!r}: {error.strerror}.") from None
    sys.exit(status == "failed")
