"""ONNX Runtime, OpenVINO and ncnn, each set up as its makers advise, for one size, in float32.

Each takes a folder in which its converted model is kept.
"""

import contextlib
import copy
import importlib
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchplan.common.trees import tensors_in
from torchplan.comparing.task import Runner, Task

_SDPA, _OPSET = "aten::scaled_dot_product_attention", 14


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


class _Flat(nn.Module):
    """A copy of the model that takes and gives tuples of tensors. `attention` is transformers'."""

    def __init__(self, task: Task, attention: str) -> None:
        super().__init__()
        model: Any = copy.deepcopy(task.model)
        if hasattr(model, "set_attn_implementation"):
            with contextlib.suppress(ValueError):  # it lacks that one
                model.set_attn_implementation(attention)
        task.call.on(model)  # so that what it keeps for each size, such as anchors, is constant
        self.model, self._task = model, task
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = iter(inputs)
        return (*tensors_in(self._task.mapped(lambda _: next(given)).call.on(self.model)),)


def _traced(task: Task) -> Any:
    return torch.jit.trace(_Flat(task, "sdpa"), (*task.inputs(),), check_trace=False)


def _export_onnx(task: Task, attention: str, folder: Path) -> None:
    inputs = task.inputs()
    names = [f"x{at}" for at in range(len(inputs))]
    path = folder / "model.onnx"
    torch.onnx.export(_Flat(task, attention), (*inputs,), path, input_names=names, dynamo=False)


def on_onnx_runtime(path: Path, inputs: list[Tensor]) -> Runner:
    """It reads the memory of `inputs` in every call."""
    library = importlib.import_module("onnxruntime")
    library.disable_telemetry_events()
    options = library.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = library.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {it.name: inputs[int(it.name[1:])].numpy() for it in session.get_inputs()}
    return lambda: session.run(None, feed)


def onnx_runtime(task: Task, folder: Path) -> Runner:
    """With the fusions that a session makes for itself. An exported sdpa would look for NaNs."""
    converted(folder, lambda into: _export_onnx(task, "eager", into))
    return on_onnx_runtime(folder / "model.onnx", task.inputs())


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

    torch.onnx.register_custom_op_symbolic(_SDPA, symbolic, _OPSET)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic(_SDPA, _OPSET)


def onnx_runtime_fused(task: Task, folder: Path) -> Runner:
    """With its own attention kernel, after its offline optimizer for transformers."""

    def convert(into: Path) -> None:
        optimizer = importlib.import_module("onnxruntime.transformers.optimizer")
        config: Any = task.model.config
        path, heads = str(into / "model.onnx"), config.num_attention_heads
        with _exporting_whole_attention(heads):
            _export_onnx(task, "sdpa", into)
        # The session does the rest. One that does it a second time can fail on a clash of names.
        optimized = optimizer.optimize_model(path, "bert", heads, config.hidden_size, opt_level=0)
        optimized.save_model_to_file(path)

    return on_onnx_runtime(converted(folder, convert) / "model.onnx", task.inputs())


def import_openvino() -> Any:
    modules: dict[str, Any] = sys.modules
    modules["openvino_telemetry"] = None  # without it, OpenVINO reports nothing
    return importlib.import_module("openvino")


def on_openvino(path: Path, inputs: list[Tensor], precision: str = "f32") -> Runner:
    """It reads the memory of `inputs` in every call."""
    core = import_openvino().Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }
    request = core.compile_model(core.read_model(path), "CPU", settings).create_infer_request()
    arrays = [it.numpy() for it in inputs]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()


def openvino(task: Task, folder: Path) -> Runner:
    """Converted straight from torch, which keeps attention whole."""

    def convert(into: Path) -> None:
        library, inputs = import_openvino(), (*task.inputs(),)
        shapes = [[*it.shape] for it in inputs]
        graph = library.convert_model(_traced(task), example_input=inputs, input=shapes)
        library.save_model(graph, into / "model.xml", compress_to_fp16=False)

    return on_openvino(converted(folder, convert) / "model.xml", task.inputs())


def ncnn(task: Task, folder: Path) -> Runner:
    """It takes a batch's images one by one. Loaded after torch, it uses torch's OpenMP threads."""
    library, numpy, (batch,) = *map(importlib.import_module, ("ncnn", "numpy")), task.inputs()

    def convert(into: Path) -> None:
        """pnnx.export would print, and import its output."""
        _traced(task.mapped(lambda it: it[:1])).save(into / "model.pt")
        shape = f"inputshape=[1,{','.join(map(str, batch.shape[1:]))}]"
        command = [importlib.import_module("pnnx").EXEC_PATH, "model.pt", shape, "fp16=0"]
        subprocess.run(command, cwd=into, capture_output=True, check=True)

    net, stem = library.Net(), converted(folder, convert) / "model.ncnn"
    options = net.opt
    options.num_threads = torch.get_num_threads()
    options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = False
    options.use_bf16_packed = options.use_bf16_storage = options.use_vulkan_compute = False
    if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
        raise RuntimeError("ncnn cannot load what pnnx made of the model")
    images = [library.Mat(image).clone() for image in batch.contiguous().numpy()]
    names = sorted(net.output_names(), key=lambda name: (len(name), name))

    def infer(image: Any) -> list[Any]:
        with net.create_extractor() as extractor:
            extractor.input("in0", image)
            statuses, results = zip(*map(extractor.extract, names), strict=True)
        if any(statuses):
            raise RuntimeError(f"ncnn stops with status {min(statuses)}")
        return [*map(numpy.asarray, results)]

    if len(images) == 1:
        return lambda: infer(images[0])
    return lambda: [numpy.stack(output) for output in zip(*map(infer, images), strict=True)]
