"""torchplan compare."""

import copy
import math
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click
import msgspec

import torchplan
from torchplan.cli import options
from torchplan.cli.tune import progress_bar
from torchplan.common.text import columns, printable, some
from torchplan.common.units import format_seconds
from torchplan.errors import ExampleError, UsageError, suggest, summarize

if TYPE_CHECKING:
    from torchplan.comparing.comparison import Result
    from torchplan.comparing.peers import Peer

_UNMEASURED = {None: "other random numbers", math.inf: "other answers"}


def _picked(text: str | None) -> dict[str, "Peer"]:
    from torchplan.comparing.peers import PEERS

    names = [*PEERS] if text is None else ["eager", *text.lower().replace(",", " ").split()]
    if unknown := [name for name in names if name not in PEERS]:
        hint = suggest(unknown[0], PEERS) or f" The peers are {', '.join(PEERS)}."
        raise UsageError(f"There is no peer {unknown[0]!r}.{hint}")
    return {name: PEERS[name] for name in names}


def _lines(results: dict[str, "Result"], asked: bool) -> Iterator[str]:
    ours = next(iter(results.values()))
    rows = [("runtime", "time", "time / torchplan's", "difference from eager")]
    for name, it in sorted(results.items(), key=lambda it: it[1].seconds or 0):
        if it.seconds and ours.seconds:
            error = _UNMEASURED.get(it.difference) or f"{it.difference:.0e}"
            rows.append(
                (name, format_seconds(it.seconds), f"{it.seconds / ours.seconds:.2f}x", error)
            )
    yield from columns(rows)
    absent = [
        printable(f"{name}: {it.status} ({it.reason}).")
        for name, it in results.items()
        if it.reason and (asked or it.status != "does not apply")
    ]
    yield from ["", *absent] if absent else ()


def _warn_of_misses(rows: list[dict[str, Any]]) -> None:
    from torchplan.explaining.recorder import MISS

    if missed := [row["layer"] for row in rows if MISS in row["note"]]:
        message = (
            f"The plan was not tuned for this call, in {some(missed)}. Leave out --plan to tune."
        )
        warnings.warn(message, torchplan.PlanWarning, stacklevel=2)


@click.command(epilog=options.MODEL_HELP)
@options.example_options
@click.option("--plan", metavar="FILE", help="The plan to time. Without one, tune first.")
@click.option("--max-error", type=float, help="For that tuning, as in the tune command.")
@click.option(
    "--peers",
    metavar="NAMES",
    help="Some of eager, channels_last, compile, onnxruntime, onnxruntime-fused (optimized "
    "for transformers), openvino and ncnn, with commas between. By default, all.",
)
@click.option("--rounds", type=click.IntRange(1, 1000), default=7, show_default=True)
@options.json_option
def compare(
    plan: str | None,
    max_error: float | None,
    peers: str | None,
    rounds: int,
    as_json: bool,
    **loading: Any,
) -> None:
    """Time a model beside PyTorch, ONNX Runtime, OpenVINO and ncnn, where they are installed."""
    from torchplan.comparing import comparison
    from torchplan.comparing.task import Task
    from torchplan.nouns.example import decode
    from torchplan.nouns.machine import Machine

    if plan and max_error is not None:
        raise UsageError("--max-error is for tuning, and --plan is tuned already. Give one.")
    picked = _picked(peers)
    model, examples = options.load(**loading)
    with options.output_to_stderr():
        try:
            tuned = copy.deepcopy(model)
        except Exception as error:
            raise UsageError(
                f"Each runtime needs a copy of the model. {summarize(error)}"
            ) from error
        if plan:
            torchplan.apply(tuned, plan)
            _warn_of_misses(torchplan.explain(tuned, examples[0], advice=False).to_dict()["rows"])
        else:
            with progress_bar() as progress:
                torchplan.tune(tuned, *examples, progress=progress, max_error=max_error)
        task = Task(model, decode(examples[0], model), model.training)
        try:
            results = comparison.compare(task, tuned, picked, rounds, progress=click.echo)
        except torchplan.Error:
            raise
        except Exception as error:
            raise ExampleError(f"The model rejects the example. {summarize(error)}") from error
    if as_json:
        data = {"model": type(model).__name__, "machine": str(Machine.here()), "runtimes": results}
        click.echo(msgspec.json.format(msgspec.json.encode(data)).decode())
    else:
        work = "a forward and a backward pass" if task.trains else "one call"
        heading = printable(f"{type(model).__name__}, {work}"), str(Machine.here()), ""
        click.echo("\n".join([*heading, *_lines(results, peers is not None)]))
