"""The rows of precision.py: a pretrained model, real inputs, its task's score, and its peers."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ctranslate
import real_inputs
import torch
import torch.nn.functional as F
import transformers
from language_work import DISTILGPT2, MINILM, NEW_TOKENS, load
from torch import Tensor, nn

from torchplan.comparing import exporters
from torchplan.comparing.exporters import converted
from torchplan.comparing.task import Runner, Task
from torchplan.nouns.example import Call

EXAMPLES, UNSEEN = 12, 40

Inputs = dict[str, Tensor]
Peer = Callable[[Path], list[Callable[[Inputs], Tensor]]]  # one for each of the `calls`


@dataclass(frozen=True)
class Work:
    model: nn.Module
    examples: list[Inputs]
    unseen: list[Inputs]
    # The first is timed and scored. The last gives what max_error bounds.
    calls: list[Callable[[nn.Module, Inputs], Tensor]]
    score: Callable[[list[Tensor], list[Tensor]], str]  # of answers, against stock's
    full: Mapping[str, Peer]  # in float32
    narrow: Mapping[str, Peer]


def _feeding(make: Callable[..., Runner], inputs: Inputs) -> Peer:
    """The peers' runners read the memory of the tensors that they were made with."""

    def peer(folder: Path) -> list[Callable[[Inputs], Tensor]]:
        own = {name: it.clone() for name, it in inputs.items()}
        run = make(own, folder)

        def call(given: Inputs) -> Tensor:
            for name, tensor in given.items():
                own[name].copy_(tensor)
            return torch.tensor(run()[0])

        return [call]

    return peer


def _exported(
    exporter: Any, model: nn.Module, by_name: bool, inputs: Inputs, folder: Path
) -> Runner:
    return exporter(Task(model, Call((), inputs) if by_name else Call((*inputs.values(),))), folder)


def _onnx_int8(exporter: Any, inputs: Inputs, folder: Path) -> Runner:
    def convert(into: Path) -> None:
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        exporter(inputs, into / "float")
        logging.disable(logging.WARNING)
        quantize_dynamic(
            into / "float/model.onnx",
            into / "model.onnx",
            per_channel=True,
            reduce_range=True,  # as its manual advises, or sums saturate without VNNI
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )

    return exporters.on_onnx_runtime(converted(folder, convert) / "model.onnx", [*inputs.values()])


def _openvino_int8(
    exporter: Any, examples: list[Inputs], transformer: bool, inputs: Inputs, folder: Path
) -> Runner:
    """By NNCF, calibrated on the examples that torchplan is tuned on."""

    def convert(into: Path) -> None:
        library = exporters.import_openvino()
        import nncf

        exporter(inputs, into / "float")
        graph = library.Core().read_model(into / "float/model.xml")
        data = nncf.Dataset([[x.numpy() for x in it.values()] for it in examples])
        kind = nncf.ModelType.TRANSFORMER if transformer else None
        with contextlib.redirect_stdout(sys.stderr):  # its progress bars
            narrow = nncf.quantize(graph, data, model_type=kind, subset_size=len(examples))
        library.save_model(narrow, into / "model.xml", compress_to_fp16=False)

    return exporters.on_openvino(converted(folder, convert) / "model.xml", [*inputs.values()])


def _openvino_bfloat16(exporter: Any, inputs: Inputs, folder: Path) -> Runner:
    if "BF16" not in exporters.import_openvino().Core().get_property(
        "CPU", "OPTIMIZATION_CAPABILITIES"
    ):
        raise RuntimeError("this processor has no bfloat16")
    exporter(inputs, folder)
    return exporters.on_openvino(folder / "model.xml", [*inputs.values()], "bf16")


def _peers(
    onnx: Any, openvino: Any, examples: list[Inputs], transformer: bool, **more: Any
) -> list[dict[str, Peer]]:
    full = {"onnxruntime": onnx, "openvino": openvino, **more}
    narrow = {
        "openvino int8": functools.partial(_openvino_int8, openvino, examples, transformer),
        "openvino bfloat16": functools.partial(_openvino_bfloat16, openvino),
    }
    if transformer:  # its dynamic quantization is not meant for convolutions
        narrow["onnxruntime int8"] = functools.partial(_onnx_int8, onnx)
    return [
        {name: _feeding(it, examples[0]) for name, it in each.items()} for each in (full, narrow)
    ]


def _same_neighbour(actual: list[Tensor], expected: list[Tensor]) -> str:
    """Each input's embedding is the mean of its states, and looks for the nearest of the others."""
    ours, stock = (F.normalize(torch.cat(it).mean(1)) for it in (actual, expected))
    nearest = [(it @ it.T).fill_diagonal_(-1).argmax(1) for it in (ours, stock)]
    same = int((nearest[0] == nearest[1]).sum())
    return (
        f"same neighbour {same}/{len(ours)}, cosine from {float((ours * stock).sum(1).min()):.5f}"
    )


def _same_top(actual: list[Tensor], expected: list[Tensor]) -> str:
    same = torch.cat(actual).argmax(1) == torch.cat(expected).argmax(1)
    return f"same top-1 {int(same.sum())}/{len(same)}"


def _same_tokens(actual: list[Tensor], expected: list[Tensor]) -> str:
    same = (torch.stack(actual) == torch.stack(expected)).cumprod(1)
    return f"same text {int(same[:, -1].sum())}/{len(same)}, {same.float().mean():.0%} of tokens"


def _encoder(name: str, inputs: Callable[[int, bool], list[Inputs]]) -> Work:
    model, examples = load(name), inputs(EXAMPLES, False)
    onnx, fused, openvino = (
        functools.partial(_exported, it, model, True)
        for it in (exporters.onnx_runtime, exporters.onnx_runtime_fused, exporters.openvino)
    )
    rivals = _peers(onnx, openvino, examples, True, **{"onnxruntime-fused": fused})
    unseen = inputs(UNSEEN, True)
    return Work(model, examples, unseen, [lambda m, it: m(**it)[0]], _same_neighbour, *rivals)


def _tokens(name: str, length: int, count: int, unseen: bool) -> list[Inputs]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"truncation": True, "max_length": length, "return_tensors": "pt"}
    return [dict(tokenizer(it, **options)) for it in real_inputs.passages(count, unseen)]


def _pixels(count: int, unseen: bool) -> list[Inputs]:
    return [{"pixel_values": it} for it in real_inputs.photographs(count, unseen)]


def _classifier(name: str) -> Work:
    import timm

    model, examples = timm.create_model(name, pretrained=True).eval(), _pixels(EXAMPLES, False)

    runtimes = (
        functools.partial(_exported, it, model, False)
        for it in (exporters.onnx_runtime, exporters.openvino)
    )
    rivals, unseen = _peers(*runtimes, examples, False), _pixels(UNSEEN, True)
    return Work(model, examples, unseen, [lambda m, it: m(*it.values())], _same_top, *rivals)


def _generator(name: str) -> Work:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}

    def peer(kind: str, folder: Path) -> list[Callable[[Inputs], Tensor]]:
        def on_ids(run: Any, inputs: Inputs) -> Tensor:
            return torch.tensor(run(tokenizer.convert_ids_to_tokens(inputs["input_ids"][0])))

        runs = ctranslate.continuer(name, NEW_TOKENS, kind, folder)
        return [functools.partial(on_ids, run) for run in runs]

    def first_scores(model: nn.Module, inputs: Inputs) -> Tensor:
        found = model.generate(
            **inputs, **options, output_logits=True, return_dict_in_generate=True
        )
        return found.logits[0][0]

    return Work(
        load(name, transformers.AutoModelForCausalLM),
        _tokens(name, 16, 6, False),
        _tokens(name, 16, 20, True),
        [lambda model, it: model.generate(**it, **options)[0, -NEW_TOKENS:], first_scores],
        _same_tokens,
        {"ctranslate2": functools.partial(peer, "float32")},
        {"ctranslate2 int8": functools.partial(peer, "int8")},
    )


def _text(name: str) -> Work:
    return _encoder(name, functools.partial(_tokens, name, 128))


USUAL: dict[str, Callable[[], Work]] = {
    "bert": lambda: _text("google-bert/bert-base-uncased"),
    "dinov2": lambda: _encoder("facebook/dinov2-small", _pixels),
    "resnet50": lambda: _classifier("resnet50.a1_in1k"),
    "distilgpt2": lambda: _generator(DISTILGPT2),
}
WORK = USUAL | {
    "minilm": lambda: _text(MINILM),
    "resnet18": lambda: _classifier("resnet18.a1_in1k"),
    "smollm2": lambda: _generator("HuggingFaceTB/SmolLM2-135M-Instruct"),
}
