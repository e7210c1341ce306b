"""torchplan cache."""

import json
import uuid
from collections import Counter
from pathlib import Path

import click

from torchplan.cli import options
from torchplan.common.text import columns, printable
from torchplan.common.units import format_size
from torchplan.errors import StoreError
from torchplan.store import attempts
from torchplan.store.timing_store import MOST_BYTES, TimingStore, default_path

_SHOWN = ("cpu", "gpu", "threads", "torch", "kernels")


@click.group(invoke_without_command=True)
@options.json_option
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """Show, clear, export or merge the timing store. TORCHPLAN_CACHE names its folder."""
    if context.invoked_subcommand is None:
        context.invoke(show, as_json=as_json)


def _machine(context: str) -> str:
    try:
        facts = json.loads(context)
        return ", ".join(f"{name} {facts[name]}" for name in _SHOWN if name in facts)
    except (ValueError, TypeError):
        return "unknown"


@cache.command()
@options.json_option
def show(as_json: bool) -> None:
    """Say where the store is, and how many timings it has for each machine."""
    store, timings = TimingStore(default_path()), Counter[str]()
    for key, seconds in store.races():
        timings[_machine(key.context)] += len(seconds)
    size = store.path.stat().st_size if store.path.exists() else 0
    if as_json:
        facts = {"path": str(store.path), "bytes": size, "timings": timings.total()}
        click.echo(json.dumps(facts | {"machines": timings}, indent=2))
        return
    click.echo(printable(str(store.path)))
    click.echo(f"{timings.total()} timings, {format_size(size)} of {format_size(MOST_BYTES)}")
    for line in columns([(f"{count}", name) for name, count in timings.most_common()]):
        click.echo(f"  {line}")


@cache.command()
def clear() -> None:
    """Forget every timing, and every kernel that crashed."""
    store = TimingStore(default_path())
    store.clear()
    attempts.clear(store.path)
    click.echo(printable(f"Cleared {store.path}."))


@cache.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def export(file: Path) -> None:
    """Write the timings to FILE, for `torchplan cache merge` elsewhere."""
    draft = TimingStore(file.with_name(f".{uuid.uuid4().hex}.tmp"))
    if not file.parent.is_dir():
        raise StoreError(f"Cannot write {str(file)!r}: there is no folder {str(file.parent)!r}.")
    try:
        count = draft.add(list(TimingStore(default_path()).races()))
        draft.path.replace(file)
    except OSError as error:
        raise StoreError(f"Cannot write {str(file)!r}: {error.strerror}.") from error
    finally:
        draft.clear()
    click.echo(printable(f"Wrote {count} timings to {file}."))


@cache.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
def merge(files: tuple[Path, ...]) -> None:
    """Add the timings of exported FILES, or of other cache folders. Those here already stay."""
    others = [TimingStore(file) for file in files]
    if missing := [other.path for other in others if not other.path.is_file()]:
        raise StoreError(f"There is no timing store {str(missing[0])!r}.")
    races = [race for other in others for race in other.races()]
    click.echo(f"Added {TimingStore(default_path()).add(races)} timings.")
