"""The other ways to run a model for inference, each set up as its makers advise, in float32."""

import copy
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy
import torch
from torch import Tensor, nn

Runner = Callable[[], object]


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


def _onnx(model: nn.Module, x: Tensor) -> bytes:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder) / "model.onnx"
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False)
        return path.read_bytes()


def onnx_runtime(model: nn.Module, x: Tensor) -> Runner:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(_onnx(model, x), options, ["CPUExecutionProvider"])
    feed = {"x": x.numpy()}
    return lambda: session.run(None, feed)[0]


def openvino(model: nn.Module, x: Tensor) -> Runner:
    sys.modules["openvino_telemetry"] = None  # without it, OpenVINO reports nothing
    import openvino

    core = openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }
    compiled = core.compile_model(core.read_model(_onnx(model, x)), "CPU", settings)
    request, array = compiled.create_infer_request(), x.numpy()
    return lambda: request.infer([array], share_inputs=True, share_outputs=True)[0]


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
