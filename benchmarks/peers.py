"""The other ways to run a model for inference, each set up as its makers advise, in float32."""

import copy
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import numpy
import torch
from harness import Runner
from torch import Tensor, nn


def eager(model: nn.Module, x: Tensor) -> Runner:
    return lambda: model(x)


def _in_channels_last(model: nn.Module, x: Tensor) -> tuple[nn.Module, Tensor]:
    if x.dim() != 4:
        return model, x
    layout = torch.channels_last
    return copy.deepcopy(model).to(memory_format=layout), x.contiguous(memory_format=layout)


def channels_last(model: nn.Module, x: Tensor) -> Runner:
    return eager(*_in_channels_last(model, x))


def frozen_compile(model: nn.Module, x: Tensor) -> Runner:
    import torch._inductor.config

    torch.compiler.reset()
    torch._inductor.config.freezing = True
    model, x = _in_channels_last(copy.deepcopy(model), x)
    return eager(torch.compile(model), x)


def export_onnx(model: nn.Module, inputs: Mapping[str, Tensor], path: Path) -> None:
    """For these sizes alone, which leaves the most for a runtime to fold."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (*inputs.values(),), path, input_names=[*inputs], dynamo=False)


def _onnx(model: nn.Module, x: Tensor) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(model, {"x": x}, path := Path(folder) / "model.onnx")
        return path.read_bytes()


def on_onnx_runtime(source: bytes | Path, inputs: Mapping[str, Tensor]) -> Runner:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    feed = {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
    return lambda: session.run(None, feed)[0]


def onnx_runtime(model: nn.Module, x: Tensor) -> Runner:
    return on_onnx_runtime(_onnx(model, x), {"x": x})


def import_openvino() -> ModuleType:
    sys.modules["openvino_telemetry"] = None  # without it, OpenVINO reports nothing
    import openvino

    return openvino


def on_openvino(
    source: bytes | Path, inputs: Mapping[str, Tensor], precision: str = "f32"
) -> Runner:
    core = import_openvino().Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }
    compiled = core.compile_model(core.read_model(source), "CPU", settings)
    request, arrays = compiled.create_infer_request(), [x.numpy() for x in inputs.values()]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def openvino(model: nn.Module, x: Tensor) -> Runner:
    return on_openvino(_onnx(model, x), {"x": x})


def _convert_with_pnnx(model: nn.Module, x: Tensor, folder: Path) -> tuple[str, str]:
    """The paths of ncnn's graph and weights. pnnx.export would print, and import its output."""
    import pnnx

    model = copy.deepcopy(model)
    model(x)  # so that what it keeps for each size, such as anchors, is constant in the trace
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(model, x, check_trace=False, strict=False).save(folder / "model.pt")
    command = [pnnx.EXEC_PATH, "model.pt", f"inputshape=[{','.join(map(str, x.shape))}]", "fp16=0"]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    return str(folder / "model.ncnn.param"), str(folder / "model.ncnn.bin")


def ncnn(model: nn.Module, x: Tensor) -> Runner:
    """It takes a batch's images one by one. Loaded after torch, it uses torch's OpenMP threads."""
    import ncnn

    net = ncnn.Net()
    options = net.opt
    options.num_threads = torch.get_num_threads()
    options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = False
    options.use_bf16_packed = options.use_bf16_storage = options.use_vulkan_compute = False
    with tempfile.TemporaryDirectory() as folder:
        graph, weights = _convert_with_pnnx(model, x[:1], Path(folder))
        if net.load_param(graph) or net.load_model(weights):
            raise RuntimeError("ncnn cannot load what pnnx made of the model")
    images = [ncnn.Mat(image).clone() for image in x.numpy()]
    outputs = sorted(net.output_names())

    def infer(image: object) -> object:
        with net.create_extractor() as extractor:
            extractor.input("in0", image)
            statuses, results = zip(*map(extractor.extract, outputs), strict=True)
        if any(statuses):
            raise RuntimeError(f"ncnn stops with status {min(statuses)}")
        return results[0]

    if len(images) == 1:
        return lambda: numpy.asarray(infer(images[0]))
    return lambda: numpy.stack([numpy.asarray(infer(image)) for image in images])


PEERS = {
    "eager": eager,
    "channels_last": channels_last,
    "compile": frozen_compile,
    "onnxruntime": onnx_runtime,
    "openvino": openvino,
    "ncnn": ncnn,
}
EXPORTERS = ("compile", "onnxruntime", "openvino", "ncnn")

# OpenVINO has a oneDNN of its own, and torch.compile follows ATen. The others have no such switch.
AVX2_ONLY = {
    "TORCHPLAN_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
UNRESTRICTED = ("onnxruntime", "ncnn")
