"""hf:NAME: a model of transformers, and an input that fits it."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from torchplan.cli.inputs import Input

_TOKENS, _SIDE = 128, 224
_SAMPLES, _FRAMES = 5 * 16000, 500  # five seconds of sound


def load(transformers: Any, name: str, dtype: torch.dtype | None) -> tuple[Any, list[Input]]:
    """It does the cast itself, since it knows which buffers must stay in float32."""
    config = transformers.AutoConfig.from_pretrained(name)
    named = (getattr(transformers, each, None) for each in config.architectures or ())
    kind = next(filter(None, named), transformers.AutoModel)
    model = kind.from_pretrained(name, **({"dtype": dtype} if dtype else {}))
    shapes = _shapes(transformers, name, model)
    return model, [Input(key, (1, *shape), None) for key, shape in shapes]


def _shapes(transformers: Any, name: str, model: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """For one text, image or sound. A model like CLIP gets a text and an image."""
    config, wanted = model.config, {model.main_input_name}
    if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):
        wanted = {"input_ids", "pixel_values"}
    if "input_ids" in wanted:
        most = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        length = _TOKENS if most <= 0 else max(min(_TOKENS, most - 2), 1)  # RoBERTa skips two
        yield "input_ids", (length,)
        if "attention_mask" in inspect.signature(model.forward).parameters:
            yield "attention_mask", (length,)
    if "pixel_values" in wanted:
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
        trained_on: Any = getattr(vision, "image_size", _SIDE)
        sides = _processed_sides(transformers, name) or trained_on
        sides = (sides, sides) if isinstance(sides, int) else sides
        yield "pixel_values", (*frames, getattr(vision, "num_channels", 3), *sides)
    for key in wanted & {"input_values", "input_features"}:
        if shape := _sound(config, key):
            yield key, shape


def _processed_sides(transformers: Any, name: str) -> tuple[int, int] | None:
    """What the model is really given, which may be less than the size that it was trained on."""
    with contextlib.suppress(OSError, ImportError, AttributeError):  # it has no processor
        settings = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
        size = settings.get("crop_size" if settings.get("do_center_crop") else "size")
        if isinstance(size, dict) and "height" in size:
            return size["height"], size["width"]
    return None


def _sound(config: Any, key: str) -> tuple[int, ...] | None:
    bins = getattr(config, "num_mel_bins", None)
    if key == "input_values":  # a waveform, or else a spectrogram of fixed length
        return (config.max_length, bins) if bins else (_SAMPLES,)
    if bins and hasattr(config, "max_source_positions"):  # as in Whisper, whose stem halves them
        return bins, 2 * config.max_source_positions
    keys = ("input_feat_per_channel", "feature_projection_input_dim")
    return next(((_FRAMES, getattr(config, it)) for it in keys if hasattr(config, it)), None)
