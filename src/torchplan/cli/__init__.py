"""The torchplan command. Each subcommand imports torch only when it runs."""

import sys
import warnings
from typing import Any

import click

import torchplan
from torchplan.cli import backends, cache, compare, explain, export, plans, run, selftest, tune
from torchplan.common.text import printable

_COMMANDS = (
    tune.tune,
    explain.explain,
    compare.compare,
    run.run,
    plans.show,
    plans.diff,
    plans.check,
    export.export,
    backends.backends,
    cache.cache,
    selftest.selftest,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(torchplan.__version__, prog_name="torchplan")
def commands() -> None:
    """See, choose, tune and remember the backend of every layer of a PyTorch model."""


for _command in _COMMANDS:
    commands.add_command(_command)


def _complain(label: str, message: object) -> None:
    lines = map(printable, str(message).split("\n"))
    click.echo(f"{label}: " + "\n".join(lines), err=True)


def main() -> None:
    show_others = warnings.showwarning

    def show_warning(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
        if category.__module__ == torchplan.Error.__module__:
            _complain("Warning", message)
        else:
            show_others(message, category, *where, **more)

    warnings.showwarning = show_warning
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # torch's. We need none
    try:
        commands(prog_name="torchplan")
    except torchplan.Error as error:
        _complain("Error", error)
        sys.exit(2 if isinstance(error, torchplan.UsageError) else 1)
    except run.Handover as handover:
        start = handover.start
    start()
