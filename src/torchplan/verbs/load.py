"""load_package: open what `export` wrote, and have it ready for its first request."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torchplan.compiling import trailer
from torchplan.errors import Error, PlanError, UsageError, summarize
from torchplan.native import private_compiler

# Keys of a package's metadata.
WARM_UP = "torchplan.warm_up"  # inputs on which a run changes nothing
CONSTANTS = "torchplan.constants"  # the example's arguments that are no tensors


def load_package(
    path: str | os.PathLike[str], *, warm_up: bool = True, runners: int = 1
) -> Callable[..., Any]:
    """Gives a function that takes the model's arguments, as the export's example had them.

    With `warm_up`, the weights are packed and their kernels checked now, by a run on zeros, and
    not in the first request. Up to `runners` threads can be in the package at once.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A package's file must be given as a path, got {type(path).__name__}.")
    if type(runners) is not int or not 1 <= runners <= 1024:
        raise UsageError(f"runners must be a whole number from 1 to 1024, got {runners!r}.")
    file = Path(path).expanduser()
    if not file.is_file():
        raise PlanError(f"Cannot load the package {str(file)!r}: there is no such file.")
    trailer.check(file, required=True)
    if not (open_package := private_compiler.quick_package_loader()):
        raise Error("This torch has no AOTInductor that torchplan knows. Use torch 2.11 to 2.14.")
    try:
        loader = open_package(str(file), "model", False, runners, -1)
        metadata = loader.get_metadata()
        if inputs := warm_up and json.loads(metadata.get(WARM_UP, "[]")):
            loader.boxed_run([*map(zeros, inputs)])
    except RuntimeError as error:
        raise PlanError(f"Cannot load the package {str(file)!r}. {summarize(error)}") from error
    return private_compiler.as_package(loader, json.loads(metadata.get(CONSTANTS, "null")))


def zeros(like: dict[str, Any]) -> torch.Tensor:
    return torch.zeros(like["sizes"], dtype=getattr(torch, like["dtype"]), device=like["device"])
