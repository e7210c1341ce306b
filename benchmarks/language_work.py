"""The rows of language.py: a pretrained model in float32, its user's call, and its peers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ctranslate
import numpy
import torch
import transformers
from sentences import sentences
from torch import Tensor, nn

from torchplan.comparing import peers
from torchplan.comparing.peers import Peer
from torchplan.comparing.task import Runner

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
DISTILGPT2 = "distilbert/distilgpt2"
NEW_TOKENS = 32
_PROMPT = "The history of the printing press begins in the fifteenth century, when"

_EXPORTERS = ("onnxruntime", "onnxruntime-fused", "openvino")
PEERS = ("eager", *_EXPORTERS, "ctranslate2")

Call = Callable[[nn.Module], Any]


@dataclass(frozen=True)
class Work:
    model: nn.Module
    example: Mapping[str, Tensor] | Call
    peers: Mapping[str, Peer] = field(default_factory=dict)  # besides eager
    unseen: Sequence[Call] = ()  # if there are any, each is timed once, and the example is not


def load(name: str, kind: Any = transformers.AutoModel) -> nn.Module:
    return kind.from_pretrained(name, dtype=torch.float32).eval()


def _forward(model: nn.Module, inputs: Mapping[str, Tensor]) -> Work:
    return Work(model, inputs, {name: peers.PEERS[name] for name in _EXPORTERS})


def _on_ctranslate2(make: Callable[[Path], Runner]) -> dict[str, Peer]:
    return {"ctranslate2": Peer(lambda _, folder: make(folder), packages=("ctranslate2",))}


def tokens(name: str, batch: int, length: int, pairs: bool = False) -> dict[str, Tensor]:
    """The texts' lengths fall evenly from `length` to about a third of it. The rest is padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = []
    for row in range(batch):
        texts = [*sentences(int(pairs), seed=-1 - row), " ".join(sentences(length, seed=row))]
        own = length - 3 * length * row // (4 * batch)
        rows.append(tokenizer(*texts, truncation=True, max_length=own))
    return dict(tokenizer.pad(rows, return_tensors="pt"))


def _text(name: str, batch: int, length: int) -> Work:
    return _forward(load(name), tokens(name, batch, length))


def _cross_encoder(name: str, batch: int, length: int) -> Work:
    model = load(name, transformers.AutoModelForSequenceClassification)
    return _forward(model, tokens(name, batch, length, pairs=True))


def _image(name: str, side: int) -> Work:
    pixels = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    return _forward(load(name), {"pixel_values": pixels})


def _audio() -> Tensor:
    """Whisper's features of 30 seconds of a wavering tone in noise."""
    time = numpy.arange(30 * 16000) / 16000
    wave = numpy.sin(1400 * time + 60 * numpy.sin(5 * time)) * numpy.sin(2 * time) ** 2
    wave += 0.05 * numpy.random.default_rng(0).standard_normal(time.size)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    return extractor(0.3 * wave, sampling_rate=16000, return_tensors="pt").input_features


def _whisper_encoder() -> Work:
    return _forward(load(WHISPER).encoder, {"input_features": _audio()})


def _generate(name: str, beams: int = 1) -> Work:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(_PROMPT, return_tensors="pt")
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "num_beams": beams}

    def call(model: nn.Module) -> list[int]:
        return model.generate(**inputs, **options, do_sample=False)[0, -NEW_TOKENS:].tolist()

    peer = functools.partial(ctranslate.continuing, name, inputs.tokens(), NEW_TOKENS, beams)
    return Work(load(name, transformers.AutoModelForCausalLM), call, _on_ctranslate2(peer))


def _transcribe() -> Work:
    """The end of the text is barred, so that there are as many tokens as in speech."""
    model, features = load(WHISPER, transformers.AutoModelForSpeechSeq2Seq), _audio()
    config = model.generation_config
    end, start = config.eos_token_id, config.decoder_start_token_id
    options = {"max_new_tokens": NEW_TOKENS, "suppress_tokens": [*config.suppress_tokens, end]}

    def call(model: nn.Module) -> list[int]:
        return model.generate(features, language="en", task="transcribe", **options)[0].tolist()

    task = [config.lang_to_id["<|en|>"], config.task_to_id["transcribe"]]
    prompt = [start, *task, config.no_timestamps_token_id]
    peer = functools.partial(
        ctranslate.transcribing, WHISPER, features.numpy(), prompt, NEW_TOKENS, end
    )
    return Work(model, call, _on_ctranslate2(peer))


def _encode(batch: int, calls: int) -> Work:
    from sentence_transformers import SentenceTransformer

    def encoding(seed: int) -> Call:
        texts = sentences(batch, seed)
        return lambda model: model.encode(texts, batch_size=batch)

    model = SentenceTransformer(MINILM, device="cpu", model_kwargs={"dtype": torch.float32}).eval()
    example, *unseen = map(encoding, range(1 + calls))
    return Work(model, example, unseen=unseen)


USUAL: dict[str, Callable[[], Work]] = {
    "minilm-1x16": lambda: _text(MINILM, 1, 16),
    "minilm-8x64": lambda: _text(MINILM, 8, 64),
    "bert-1x128": lambda: _text("google-bert/bert-base-uncased", 1, 128),
    "dinov2": lambda: _image("facebook/dinov2-small", 224),
    "whisper-encoder": _whisper_encoder,
    "distilgpt2": lambda: _generate(DISTILGPT2),
    "smollm2": lambda: _generate("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "encode-1": lambda: _encode(1, calls=200),
    "encode-32": lambda: _encode(32, calls=12),
}
WORK = USUAL | {
    "whisper-generate": _transcribe,
    "beams": lambda: _generate(DISTILGPT2, beams=4),
    "cross-encoder": lambda: _cross_encoder("cross-encoder/ms-marco-MiniLM-L6-v2", 8, 128),
}
