"""Runs the benchmarks, and writes what they print into the manual. This is `make bench`.

docs/performance.md names each command in a comment above its table. The outputs in docs/guide.md
and the README's chart are made again too.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import chart
import click
import manual

_TABLE = re.compile(r"<!-- (\w+\.py.*?) -->\n(.*?)<!-- end -->", re.DOTALL)


def _benchmark(command: str) -> str:
    script, *arguments = shlex.split(command)
    with tempfile.TemporaryDirectory() as store:
        return subprocess.check_output(
            [sys.executable, Path(__file__).with_name(script), *arguments],
            env=os.environ | {"TORCHPLAN_CACHE": store},
            text=True,
        )


def _update_tables(only: tuple[str, ...]) -> None:
    """One at a time, so that an interrupted run keeps what it has measured."""
    page = manual.DOCS / "performance.md"
    for command, _ in _TABLE.findall(page.read_text()):
        if not only or {command, command.partition(".")[0]} & {*only}:
            click.echo(f"Running {command}", err=True)
            click.echo(printed := _benchmark(command).strip())
            before, rest = page.read_text().split(start := f"<!-- {command} -->\n")
            page.write_text(f"{before}{start}{printed}\n\n{rest[rest.index('<!-- end -->') :]}")


def _with_outputs(section: str) -> str:
    def updated(example: re.Match[str]) -> str:
        language, code, shown = example.groups()
        printed = manual.output_of(language, code, names).strip("\n")
        return (
            example[0]
            if shown is None
            else f"```{language}\n{code}```\n\n```text\n{printed}\n```\n"
        )

    with manual.by_itself() as names:
        return manual.EXAMPLE.sub(updated, section)


def _update_guide() -> None:
    page, here = manual.DOCS / "guide.md", Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TORCHPLAN_CACHE=folder)
        os.chdir(folder)
        page.write_text("".join(map(_with_outputs, manual.sections(page.read_text()))))
        os.chdir(here)


@click.command(help=__doc__)
@click.argument("only", nargs=-1, metavar="[guide | SCRIPT]...")
def main(only: tuple[str, ...]) -> None:
    _update_tables(only)
    if not only or "guide" in only:
        _update_guide()
    chart.draw()


if __name__ == "__main__":
    main()
