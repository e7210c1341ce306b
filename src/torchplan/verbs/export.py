"""export: write a tuned model as an AOTInductor package."""

import contextlib
import inspect
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchplan.attaching import installation
from torchplan.compiling import axes, packaging
from torchplan.compiling.axes import Arguments
from torchplan.compiling.package import Package
from torchplan.errors import FallbackWarning, UsageError
from torchplan.native import private_sizes
from torchplan.nouns.example import decode
from torchplan.tuning.snapshot import Snapshot
from torchplan.verbs.exporter import Exporter, as_example


def export(
    model: nn.Module, example: Any, path: str | os.PathLike[str], *, dynamic: axes.Dynamic = False
) -> Package:
    """Writes a package that runs the model's plan, in Python or in C++, on inputs like `example`.

    The example is a tensor, a tuple of arguments, a mapping of keyword arguments, or a function
    that calls the model once. `dynamic` names the axes whose sizes may differ: a list for all
    inputs, a mapping from arguments to lists, or True for all that the model lets vary.

    A choice that cannot be carried over is listed in the result and in a warning, and a pin that
    cannot raises. The model is left as it was, and the file is replaced in one step or not at all.
    """
    modules, target = installation.named_layers(model), _target(path)
    packaging.check_tools()
    with torch.inference_mode(False), torch.no_grad(), Snapshot(modules.values()) as snapshot:
        arguments = _arguments_of(example, model)
        wanted = axes.wanted_axes(
            dynamic, arguments, [*inspect.signature(model.forward).parameters]
        )
        snapshot.rewind()
        exporter = Exporter(model, arguments, wanted, snapshot.rewind)
        with _replacing(target) as draft, private_sizes.for_any_size():
            program, results = exporter.trace()
            takes = exporter.build(program, results, not isinstance(dynamic, bool), draft)
            difference = exporter.try_out(draft)

    carried = tuple(result for result in results if not result.reason)
    package = Package(target, carried, tuple(it for it in results if it.reason), difference, takes)
    if package.dropped or (difference or 0) > exporter.allowance():
        warnings.warn(str(package), FallbackWarning, stacklevel=2)
    return package


def _arguments_of(example: Any, model: nn.Module) -> Arguments:
    with as_example():
        calls = decode(example, model).calls_of_forward(model)
    if len(calls) != 1:
        raise UsageError(
            f"A package holds one call of the model, and the example makes {len(calls)}. To export "
            "a loop or another method than forward, wrap it in a module."
        )
    return calls[0].args, dict(calls[0].kwargs)


def _target(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A package's file must be given as a path, got {type(path).__name__}.")
    target = Path(path).expanduser()
    if os.path.isdir(target) or not os.path.isdir(target.parent):
        cause = "it is a folder" if os.path.isdir(target) else "its folder does not exist"
        raise UsageError(f"Cannot write the package to {str(target)!r}: {cause}.")
    return target


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=target.resolve().parent) as folder:
            draft = Path(folder) / "model.pt2"
            yield draft
            draft.replace(target.resolve())
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(f"Cannot write the package to {str(target)!r}: {cause}.") from error
