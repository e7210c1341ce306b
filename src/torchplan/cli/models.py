"""MODEL: from a name on the command line to a module and an example for it."""

import contextlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from torchplan.cli import hugging_face
from torchplan.cli.inputs import Input
from torchplan.cli.unet import UNet
from torchplan.errors import Error, UsageError, suggest, summarize
from torchplan.nouns.example import Call

_FORMS = (
    "A model is example:unet, torchvision:NAME, timm:NAME, hf:REPOSITORY, package.module:factory "
    "or file.py:factory."
)
_TOKENS = 100  # random token ids stay below this

Loaded = tuple[Any, list[Input]]  # a model, and its usual inputs if they are known


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise UsageError(f"This model needs {name}: pip install {name}") from None


def _image(*sizes: int) -> list[Input]:
    return [Input(None, (1, *sizes), None)]


def _example(name: str) -> Loaded:
    if name.lower() != "unet":
        raise UsageError(f"There is no example {name!r}. The built-in model is example:unet.")
    return UNet(), _image(3, 256, 256)


def _torchvision(name: str) -> Loaded:
    models = _library("torchvision").models
    if name.lower() not in (known := models.list_models()):
        raise UsageError(f"torchvision has no model {name!r}.{suggest(name, known)}")
    has_backbone = (
        "weights_backbone" in inspect.signature(models.get_model_builder(name)).parameters
    )
    model = models.get_model(name, **({"weights_backbone": None} if has_backbone else {}))
    return model, _image(3, 224, 224)


def _timm(name: str) -> Loaded:
    """A name with a tag, such as resnet18.a1_in1k, stands for pretrained weights."""
    timm = _library("timm")
    if not timm.is_model(name):
        raise UsageError(f"timm has no model {name!r}.{suggest(name, timm.list_models())}")
    model = timm.create_model(name, pretrained="." in name)
    return model, _image(*model.pretrained_cfg.get("input_size", (3, 224, 224)))


def made_by(source: str, name: str) -> Any:
    """What a function in a module or a file gives, or else what has that name."""
    if source.lower().endswith(".py"):
        path = Path(source).expanduser()
        spec = importlib.util.spec_from_file_location(f"_model_{path.stem}", path)
        if not (path.is_file() and spec and spec.loader):
            raise UsageError(f"There is no Python file {source!r}.")
        sys.path.insert(0, str(path.resolve().parent))
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        sys.path.insert(0, str(Path.cwd()))
        top = source.partition(".")[0]
        if not (top.isidentifier() and importlib.util.find_spec(top)):
            raise UsageError(
                f"There is no module {source!r}.{suggest(source, [*_SOURCES, 'hf'])} {_FORMS}"
            )
        module = importlib.import_module(source)
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{source} has no {name!r}.{suggest(part, dir(found))}")
        found = getattr(found, part)
    return found() if callable(found) and not isinstance(found, nn.Module) else found


_SOURCES: dict[str, Callable[[str], Loaded]] = {
    "example": _example,
    "torchvision": _torchvision,
    "timm": _timm,
}


def load_model(text: str, dtype: torch.dtype | None = None) -> tuple[nn.Module, list[Input]]:
    source, _, name = (part.strip() for part in text.rpartition(":"))
    if not (source and name):
        raise UsageError(f"{text!r} does not name a model. {_FORMS}")
    torch.manual_seed(0)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout may be JSON
            if source.lower() == "hf":
                return hugging_face.load(_library("transformers"), name, dtype)
            loader = _SOURCES.get(source.lower())
            model, inputs = loader(name) if loader else (made_by(source, name), [])
    except Error:
        raise
    except Exception as error:
        raise UsageError(f"Cannot load the model {text!r}. {summarize(error)}") from error
    if not isinstance(model, nn.Module):
        raise UsageError(f"{text!r} gives a {type(model).__name__}, not a torch.nn.Module.")
    return model.to(dtype) if dtype else model, inputs


def is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def make_example(model: nn.Module, inputs: Sequence[Input]) -> Call:
    """On random tensors. transformers models say what their first argument is called."""
    if not inputs:
        raise UsageError("Give the shape of the model's input, such as --input 1x3x224x224.")
    weight = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    first_name = getattr(model, "main_input_name", "")
    tables = (it.num_embeddings for it in model.modules() if isinstance(it, nn.Embedding))
    tokens = min(next(tables, _TOKENS), _TOKENS)

    def tensor(name: str, shape: tuple[int, ...], dtype_name: str | None) -> Tensor:
        default = torch.int64 if name.endswith(("_ids", "_mask")) else weight.dtype
        dtype = getattr(torch, dtype_name) if dtype_name else default
        try:
            values = torch.empty(shape, dtype=dtype, device=weight.device)
        except RuntimeError as error:
            raise UsageError(f"An input of shape {shape} does not fit in memory.") from error
        if dtype.is_floating_point:
            return values.normal_()
        return values.fill_(1) if "mask" in name or dtype == torch.bool else values.random_(tokens)

    args = [
        tensor("" if at else first_name, *it[1:]) for at, it in enumerate(inputs) if not it.name
    ]
    kwargs = {it.name: tensor(it.name, *it[1:]) for it in inputs if it.name}
    if is_encoder_decoder(model) and "decoder_input_ids" not in kwargs:
        parameters = inspect.signature(model.forward).parameters
        if "decoder_input_ids" in parameters and len(args) < 2:
            kwargs["decoder_input_ids"] = tensor("decoder_input_ids", (inputs[0].shape[0], 1), None)
    return Call((*args,), kwargs)
