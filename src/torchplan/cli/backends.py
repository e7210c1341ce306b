"""torchplan backends."""

import json
import textwrap
from pathlib import Path
from typing import Any

import click

from torchplan.cli import options
from torchplan.common.text import columns, printable
from torchplan.errors import UsageError


def _inventory() -> dict[str, Any]:
    from torchplan.candidates import OPERATIONS, libraries
    from torchplan.nouns.machine import Machine

    candidates = [
        {"name": each.name, "op": op.name, "kind": op.kind, "directions": list(each.directions)}
        for op in OPERATIONS.values()
        for each in op.candidates
    ]
    found = [
        {"name": name, "available": available, "detail": detail}
        for name, (available, detail) in libraries.availability().items()
    ]
    return {"machine": str(Machine.here()), "libraries": found, "candidates": candidates}


def _save_profile(path: str) -> None:
    from torchplan.common.files import replace_atomically
    from torchplan.native.cudnn import profiles

    text = profiles.record()
    try:
        replace_atomically(Path(path).expanduser(), text + "\n")
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot write the GPU profile to {path!r}: {reason}.") from None
    click.echo(f"Saved the GPU profile to {printable(path)}", err=True)


@click.command()
@options.json_option
@click.option(
    "--save-gpu-profile",
    metavar="FILE",
    help="Instead, record the current CUDA device for 'explain --gpu-profile FILE'.",
)
def backends(as_json: bool, save_gpu_profile: str | None) -> None:
    """List the libraries that this machine has, and every operation's candidates."""
    if save_gpu_profile is not None:
        _save_profile(save_gpu_profile)
        return
    inventory = _inventory()
    if as_json:
        click.echo(json.dumps(inventory, indent=2))
        return
    found = [
        (it["name"], "yes" if it["available"] else "no", it["detail"])
        for it in inventory["libraries"]
    ]
    lines = [inventory["machine"], "", *columns([("library", "here", ""), *found])]
    by_kind: dict[str, dict[tuple[str, ...], list[str]]] = {}
    for each in inventory["candidates"]:
        groups = by_kind.setdefault(each["kind"], {})
        groups.setdefault(tuple(each["directions"]), []).append(each["name"])
    for kind, groups in by_kind.items():
        lines += ["", kind]
        for directions, names in groups.items():
            text = f"{', '.join(directions)}: {', '.join(dict.fromkeys(names))}"
            lines += textwrap.wrap(text, 80, initial_indent="  ", subsequent_indent="    ")
    click.echo("\n".join(lines))
