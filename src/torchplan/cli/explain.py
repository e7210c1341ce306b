"""torchplan explain."""

import json
from pathlib import Path

import click

import torchplan
from torchplan.cli import options


@click.command(epilog=options.MODEL_HELP)
@options.example_options
@options.report_options
@click.option("--plan", metavar="FILE", help="Apply this plan first.")
@click.option("--layer", metavar="NAME", help="Give this layer's whole story. Globs work.")
@click.option("--kernels", is_flag=True, help="List the kernels that ran under each layer.")
@click.option(
    "--gpu-profile",
    metavar="NAME",
    help="List cuDNN's engines for a GPU that is not here, and time nothing: a100, h100 or a file.",
)
@click.option(
    "--autocast",
    type=click.Choice(["float16", "bfloat16"]),
    help="With --gpu-profile: as under torch.autocast.",
)
def explain(
    model_name: str,
    inputs: tuple[str, ...],
    dtype: str | None,
    sources: tuple[str, ...],
    train: bool,
    threads: int | None,
    all_rows: bool,
    as_json: bool,
    html: Path | None,
    plan: str | None,
    layer: str | None,
    kernels: bool,
    gpu_profile: str | None,
    autocast: str | None,
) -> None:
    """Show what runs in every layer, how long it takes, and why nothing else does."""
    if gpu_profile is not None:
        if kernels or html or sources:
            option = "--kernels" if kernels else "--html" if html else "--examples"
            raise torchplan.UsageError(f"{option} needs a run, and --gpu-profile makes none.")
        from torchplan.cli.preview import preview_text

        asked = (model_name, inputs, dtype, train, autocast, plan, layer)
        click.echo(preview_text(gpu_profile, *asked, all_rows=all_rows, as_json=as_json))
        return
    if autocast:
        raise torchplan.UsageError("--autocast goes with --gpu-profile.")
    model, examples = options.load(model_name, inputs, dtype, train, threads, sources)
    if plan:
        torchplan.apply(model, plan)
    with options.output_to_stderr():
        report = torchplan.explain(model, *examples, kernels=kernels, advice=layer is None)
    if layer is not None:
        report = report.layer(layer)
    if html:
        report.save_html(html)
    click.echo(json.dumps(report.to_dict(), indent=2) if as_json else report.table(all_rows))
