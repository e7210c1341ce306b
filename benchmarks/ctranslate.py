"""CTranslate2, which gives the ids of the tokens that it generates.

It runs in a process of its own. In one with torch, either of them was up to 17% slower.
"""

import functools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import torch

from torchplan.comparing.exporters import converted
from torchplan.comparing.task import Runner


@functools.cache
def _loaded(kind: str, folder: Path, threads: int) -> Any:
    import ctranslate2

    load = ctranslate2.Generator if kind == "text" else ctranslate2.models.Whisper
    return load(str(folder), "cpu", compute_type="default", intra_threads=threads)


def _continue(folder: Path, threads: int, prompt: list[str], count: int, beams: int) -> list[int]:
    (result,) = _loaded("text", folder, threads).generate_batch(
        [prompt],
        beam_size=beams,
        min_length=count,
        max_length=count,
        include_prompt_in_result=False,  # so that the prompt goes through in one pass
    )
    return result.sequences_ids[0]


def _transcribe(
    folder: Path, threads: int, features: numpy.ndarray, prompt: list[int], count: int, end: int
) -> list[int]:
    import ctranslate2

    (result,) = _loaded("speech", folder, threads).generate(
        ctranslate2.StorageView.from_array(features),
        [prompt],
        beam_size=1,
        max_length=2 * count,  # it generates up to half of this
        suppress_tokens=[-1, end],  # -1 stands for the model's own list
    )
    return result.sequences_ids[0]


def _in_worker(
    call: Callable[..., Any], name: str, folder: Path, *arguments: Any, kind: str = "float32"
) -> Callable[..., Any]:
    def convert(into: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(name).convert(str(into), quantization=kind, force=True)

    arguments = (converted(folder, convert), torch.get_num_threads(), *arguments)
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    return lambda *more: worker.submit(call, *arguments, *more).result()


def continuing(name: str, prompt: list[str], count: int, beams: int, folder: Path) -> Runner:
    return _in_worker(_continue, name, folder, prompt, count, beams)


def _scores(folder: Path, threads: int, prompt: list[str]) -> list[float]:
    return numpy.array(_loaded("text", folder, threads).forward_batch([prompt]))[0, -1].tolist()


def continuer(name: str, count: int, kind: str, folder: Path) -> list[Callable[[list[str]], Any]]:
    """With weights of that kind: a prompt's next tokens, and the scores of the first."""
    run, score = (_in_worker(it, name, folder, kind=kind) for it in (_continue, _scores))
    return [lambda prompt: run(prompt, count, 1), score]


def transcribing(
    name: str, features: numpy.ndarray, prompt: list[int], count: int, end: int, folder: Path
) -> Runner:
    return _in_worker(_transcribe, name, folder, features, prompt, count, end)
