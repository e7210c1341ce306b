"""What the subcommands that run a model share."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from torchplan.cli.inputs import FLOATS, parse_input
from torchplan.common.units import parse_size
from torchplan.errors import UsageError

if TYPE_CHECKING:
    from torch import nn

_F = TypeVar("_F", bound=Callable[..., Any])

MODEL_HELP = (
    "MODEL is example:unet, torchvision:resnet18, timm:resnet18.a1_in1k, hf:openai/whisper-tiny, "
    "package.module:factory or file.py:factory. Only a factory needs --input."
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def _all_of(*options: Callable[[_F], _F]) -> Callable[[_F], _F]:
    return lambda command: functools.reduce(lambda it, add: add(it), reversed(options), command)


def _size(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    return None if text is None else parse_size(text, option.opts[0])


def _writable(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path and not path.expanduser().parent.is_dir():
        raise UsageError(f"Cannot write {str(path)!r}: there is no folder {str(path.parent)!r}.")
    return path


def output_option(purpose: str, default: str | None = None) -> Callable[[Any], Any]:
    kind = click.Path(dir_okay=False, path_type=Path)
    shown = {"default": default, "show_default": True} if default else {}
    return click.option("--output", "-o", type=kind, callback=_writable, help=purpose, **shown)  # type: ignore[arg-type]


def _count_or_goal(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    goal = text and text.strip().lower()
    if goal in (None, "latency", "throughput"):
        return goal
    if not str(goal).isdigit():
        raise UsageError(f"--threads must be a number, latency or throughput, got {text!r}.")
    return _COUNT(text, option, context)


_COUNT = click.IntRange(1, 1024)
threads_option = click.option("--threads", type=_COUNT, help="By default, torch's own number.")
train_option = click.option(
    "--train", is_flag=True, help="Use training mode, with the backward pass."
)

# These and those below are keywords of `load`.
input_options: Callable[[Any], Any] = _all_of(
    click.option(
        "--input",
        "-i",
        "inputs",
        multiple=True,
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="One argument of the model, such as 1x3x224x224. Repeat it for several.",
    ),
    click.option(
        "--dtype",
        type=click.Choice(FLOATS, case_sensitive=False),
        help="Cast the model and its inputs. By default, they are as the model loads.",
    ),
)


def _example_options(threads: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return _all_of(
        click.argument("model_name", metavar="MODEL"),
        input_options,
        click.option(
            "--examples",
            "sources",
            multiple=True,
            metavar="FILE",
            help="Real inputs, in place of --input: a .pt, .npy or .npz file, or file.py:factory.",
        ),
        train_option,
        threads,
    )


example_options = _example_options(threads_option)
searching_example_options = _example_options(
    click.option(
        "--threads",
        metavar="N|latency|throughput",
        callback=_count_or_goal,
        help="How many to tune for. With latency or throughput, "
        "search for the number that is best for that.",
    )
)

report_options: Callable[[Any], Any] = _all_of(
    click.option("--all", "all_rows", is_flag=True, help="Show the cheapest rows too."),
    json_option,
    click.option(
        "--html",
        type=click.Path(dir_okay=False, path_type=Path),
        callback=_writable,
        help="Also write the report as a page.",
    ),
)

# Apart from `output`, these are keywords of torchplan.tune.
tuning_options: Callable[[Any], Any] = _all_of(
    output_option("Save the plan in this file."),
    click.option(
        "--deterministic", is_flag=True, default=None, help="Bar candidates that are not."
    ),
    click.option(
        "--max-workspace", metavar="SIZE", callback=_size, help="The most scratch for one call."
    ),
    click.option(
        "--max-memory", metavar="SIZE", callback=_size, help="The most in all: 2GiB, say."
    ),
    click.option("--tolerance", type=float, help="The largest error, as a share of the output."),
    click.option(
        "--max-error",
        type=float,
        help="Allow lower precision, within this share of the largest output: 0.01, say.",
    ),
    click.option("--flush-denormals", is_flag=True, default=None, help="Treat them as zero."),
    click.option(
        "--budget",
        type=click.FloatRange(0),
        metavar="SECONDS",
        help="For tuning, without loading or the report.",
    ),
    click.option(
        "--on-miss",
        type=click.Choice(["nearest", "tune", "stock", "error"]),
        help="What to do with a shape that the plan lacks.",
    ),
)


def use_threads(threads: int | None) -> None:
    import torch

    if threads:
        torch.set_num_threads(threads)


def load(
    model_name: str,
    inputs: Sequence[str],
    dtype: str | None,
    train: bool,
    threads: int | None,
    sources: Sequence[str] = (),
    needs_example: bool = True,
) -> tuple["nn.Module", list[Any]]:
    """The model, with the examples in `sources` or else a random one."""
    if inputs and sources:
        raise UsageError("Give --examples for real inputs or --input for random ones, not both.")
    parsed = [parse_input(text) for text in inputs]  # before anything slow

    import torch

    from torchplan.cli.examples import load_examples
    from torchplan.cli.models import is_encoder_decoder, load_model, make_example

    use_threads(threads)
    model, usual = load_model(model_name, getattr(torch, dtype) if dtype else None)
    model.train(train)
    if sources or not needs_example:
        return model, [it for text in sources for it in load_examples(text, model)]
    if usual and not parsed:
        flags = " ".join(f"--input {it}" for it in usual)
        flags += ", and one token for the decoder" * is_encoder_decoder(model)
        click.echo(f"Using a random input, as with {flags}", err=True)
    return model, [make_example(model, parsed or usual)]


def output_to_stderr() -> contextlib.AbstractContextManager[Any]:
    """For whatever the model prints, since stdout may be JSON."""
    return contextlib.redirect_stdout(sys.stderr)
