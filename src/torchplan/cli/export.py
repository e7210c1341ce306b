"""torchplan export."""

import json
import re
import warnings
from pathlib import Path

import click

import torchplan
from torchplan.cli import options
from torchplan.errors import UsageError


@click.command(epilog=options.MODEL_HELP)
@click.argument("model_name", metavar="MODEL")
@options.input_options
@click.option("--plan", metavar="FILE", help="The plan to export. Without one, tune first.")
@click.option(
    "--output",
    "-o",
    default="model.pt2",
    show_default=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The package.",
)
@click.option(
    "--dynamic",
    metavar="AXES",
    is_flag=False,
    flag_value="all",
    help="Let sizes differ: along all axes that the model allows, or along some, such as 0,2,3.",
)
@options.threads_option
@options.json_option
def export(
    model_name: str,
    inputs: tuple[str, ...],
    dtype: str | None,
    plan: str | None,
    output: Path,
    dynamic: str | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Write a tuned model as an AOTInductor package, for Python or C++."""
    if not output.expanduser().parent.is_dir():
        raise UsageError(
            f"Cannot write {str(output)!r}: there is no folder {str(output.parent)!r}."
        )
    if dynamic not in (None, "all") and not re.fullmatch(r" *-?\d+( *, *-?\d+)* *", dynamic):
        raise UsageError(f"--dynamic takes axes such as 0,2,3, got {dynamic!r}.")
    axes = dynamic == "all" or (bool(dynamic) and [*map(int, str(dynamic).split(","))])
    model, (example,) = options.load(model_name, inputs, dtype, False, threads)
    from torchplan.compiling import packaging

    packaging.check_tools()  # before the tuning that would be lost
    with options.output_to_stderr(), warnings.catch_warnings():
        torchplan.apply(model, plan) if plan else torchplan.tune(model, example)
        warnings.filterwarnings("ignore", "Wrote ", torchplan.FallbackWarning)  # printed below
        package = torchplan.export(model, example, output, dynamic=axes)
    click.echo(json.dumps(package.to_dict(), indent=2) if as_json else str(package))
