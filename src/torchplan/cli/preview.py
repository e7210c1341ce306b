"""torchplan explain --gpu-profile."""

import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import nn

import torchplan
from torchplan.attaching import installation
from torchplan.cli.inputs import Input, parse_input
from torchplan.cli.models import load_model, make_example
from torchplan.errors import ExampleError, summarize
from torchplan.explaining import preview
from torchplan.explaining.dry_run import CallSite, sites_of
from torchplan.native.cudnn import gpu, profiles


def _problems_of(
    model_name: str, inputs: Sequence[Input], dtype: Any, train: bool, autocast: str | None
) -> tuple[nn.Module, list[CallSite]]:
    """On the meta device any size is free. A model that reads its tensors' values needs the CPU."""

    def sites(model: nn.Module, usual_inputs: Sequence[Input]) -> list[CallSite]:
        return sites_of(
            model.train(train), make_example(model, inputs or usual_inputs).on, autocast
        )

    model, usual_inputs = load_model(model_name, dtype)
    if next(model.parameters(), None) is not None:  # or else its inputs would be made on the CPU
        with contextlib.suppress(Exception):
            return model, sites(model.to("meta"), usual_inputs)
        model, _ = load_model(model_name, dtype)
    try:
        return model, sites(model, usual_inputs)
    except torchplan.Error:
        raise
    except Exception as error:
        raise ExampleError(f"The model rejects its input. {summarize(error)}") from error


def preview_text(
    profile: str,
    model_name: str,
    inputs: Sequence[str],
    dtype: str | None,
    train: bool,
    autocast: str | None,
    plan: str | None,
    layer: str | None,
    *,
    all_rows: bool,
    as_json: bool,
) -> str:
    parsed, card = [parse_input(text) for text in inputs], profiles.load(profile)
    model, sites = _problems_of(
        model_name, parsed, dtype and getattr(torch, dtype), train, autocast
    )
    if layer is not None:
        sites = preview.narrowed(sites, layer)
    with gpu.pretending(card):
        if plan:
            torchplan.apply(model, plan)
        found = preview.preview(type(model).__name__, sites, installation.layers_of(model))
    if as_json:
        return msgspec.json.format(msgspec.json.encode(found)).decode()
    return preview.render(found, every_engine=all_rows or layer is not None)
