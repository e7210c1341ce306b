"""--examples: real inputs, from files and from code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchplan.cli.models import made_by
from torchplan.common.trees import map_leaves
from torchplan.errors import Error, UsageError, summarize

_FORMS = "Examples are a .pt, .npy or .npz file, package.module:factory or file.py:factory."
MOST_EXAMPLES = 1024


def _from_file(path: Path) -> Any:
    if path.suffix.lower() not in (".npy", ".npz"):
        return torch.load(path, map_location="cpu", weights_only=True)
    import numpy

    found = numpy.load(path)
    return dict(found) if isinstance(found, Mapping) else found


def _for(model: nn.Module, example: Any) -> Any:
    """On its device, with floats of its type. numpy's are mostly float64."""
    weight = next((it for it in model.parameters() if it.is_floating_point()), torch.empty(0))

    def placed(value: Any) -> Any:
        if type(value).__module__ == "numpy":
            value = torch.tensor(value)
        if not isinstance(value, Tensor):
            return value
        return value.to(weight.device, weight.dtype if value.is_floating_point() else None)

    return map_leaves(placed, dict(example) if isinstance(example, Mapping) else example)


def load_examples(text: str, model: nn.Module) -> list[Any]:
    """A list is several examples, and anything else is one."""
    path, (source, _, name) = Path(text).expanduser(), text.rpartition(":")
    if not (path.is_file() or (source and name.replace(".", "").isidentifier())):
        raise UsageError(f"There is no file {text!r}. {_FORMS}")
    try:
        found = _from_file(path) if path.is_file() else made_by(source, name)
        examples = found if isinstance(found, list) else [found]
        if not 0 < len(examples) <= MOST_EXAMPLES:
            raise UsageError(
                f"{text!r} must hold 1 to {MOST_EXAMPLES} examples, got {len(examples)}."
            )
        return [_for(model, it) for it in examples]
    except Error:
        raise
    except Exception as error:
        cause = summarize(error)
        raise UsageError(
            f"Cannot load the examples {text!r}. {cause.rstrip('. ')}. {_FORMS}"
        ) from error
