"""ONNX Runtime and OpenVINO on a transformer's forward pass, in float32.

Each takes a model, its keyword arguments, and a folder in which its converted file is kept.
"""

import contextlib
import copy
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import peers
import torch
from peers import Runner
from torch import Tensor, nn

Inputs = Mapping[str, Tensor]

_SDPA = "aten::scaled_dot_product_attention"


def converted(folder: Path, convert: Callable[[Path], object]) -> Path:
    """Fills the folder unless it is there. One that was left half filled is never used."""
    if not folder.exists():
        draft = folder.with_name(f"{folder.name}.draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            convert(draft)
        draft.rename(folder)
    return folder


class _Positional(nn.Module):
    """A copy of a model that takes and gives tuples, as the exporters need."""

    def __init__(self, model: nn.Module, inputs: Inputs, attention: str) -> None:
        super().__init__()
        self.model, self.names = copy.deepcopy(model), [*inputs]
        self.model.set_attn_implementation(attention)
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.model(**dict(zip(self.names, inputs, strict=True))).to_tuple()


def onnx_runtime(model: nn.Module, inputs: Inputs, folder: Path) -> Runner:
    """With the fusions that a session makes for itself. An exported sdpa would look for NaNs."""

    def convert(into: Path) -> None:
        peers.export_onnx(_Positional(model, inputs, "eager"), inputs, into / "model.onnx")

    return peers.on_onnx_runtime(converted(folder, convert) / "model.onnx", inputs)


@contextlib.contextmanager
def _exporting_whole_attention(heads: int) -> Iterator[None]:
    """ONNX Runtime's optimizer no longer recognises the attention that transformers writes."""

    def symbolic(graph: Any, q: Any, k: Any, v: Any, mask: Any, *rest: Any) -> Any:
        def constant(value: Any) -> Any:
            return graph.op("Constant", value_t=torch.tensor(value))

        def swapped(x: Any) -> Any:
            return graph.op("Transpose", x, perm_i=[0, 2, 1, 3])

        operands = [graph.op("Reshape", swapped(x), constant([0, 0, -1])) for x in (q, k, v)]
        if not mask.node().mustBeNone():
            absent = graph.op("prim::Constant").setType(torch.OptionalType.ofTensor())
            operands += [absent, absent, graph.op("Where", mask, constant(0.0), constant(-1e30))]
        scale = rest[2].node().t("value").item()
        name = "com.microsoft::MultiHeadAttention"
        result = graph.op(name, *operands, num_heads_i=heads, scale_f=scale)
        result.setType(operands[0].type())
        return swapped(graph.op("Reshape", result, constant([0, 0, heads, -1])))

    torch.onnx.register_custom_op_symbolic(_SDPA, symbolic, 14)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic(_SDPA, 14)


def onnx_runtime_fused(model: nn.Module, inputs: Inputs, folder: Path) -> Runner:
    """With its own attention kernel, after its offline optimizer for transformers."""

    def convert(into: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        path, heads = into / "model.onnx", model.config.num_attention_heads
        with _exporting_whole_attention(heads):
            peers.export_onnx(_Positional(model, inputs, "sdpa"), inputs, path)
        # The session does the rest. One that does it a second time can fail on a clash of names.
        optimized = optimize_model(str(path), "bert", heads, model.config.hidden_size, opt_level=0)
        optimized.save_model_to_file(str(path))

    return peers.on_onnx_runtime(converted(folder, convert) / "model.onnx", inputs)


def openvino(model: nn.Module, inputs: Inputs, folder: Path) -> Runner:
    """Converted straight from torch, which keeps attention whole, and for these sizes alone."""

    def convert(into: Path) -> None:
        library, example = peers.import_openvino(), (*inputs.values(),)
        shapes = [[*x.shape] for x in example]
        positional = _Positional(model, inputs, "sdpa")
        graph = library.convert_model(positional, example_input=example, input=shapes)
        library.save_model(graph, into / "model.xml", compress_to_fp16=False)

    return peers.on_openvino(converted(folder, convert) / "model.xml", inputs)
