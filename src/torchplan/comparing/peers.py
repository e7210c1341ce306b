"""The other ways to run a model, and the tasks that each can take."""

import copy
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from torchplan.comparing import exporters
from torchplan.comparing.task import Runner, Task
from torchplan.native import private_compiler


def _has_images(task: Task) -> bool:
    return any(it.dim() == 4 for it in task.inputs())


def _copy_in_channels_last(task: Task) -> Task:
    layout, model = torch.channels_last, copy.deepcopy(task.model)
    if _has_images(task):
        model = model.to(memory_format=layout)
    return task._replace(model=model).mapped(
        lambda it: (
            it.detach().contiguous(memory_format=layout).requires_grad_(it.requires_grad)
            if it.dim() == 4
            else it
        )
    )


def _compiled(task: Task, folder: Path) -> Runner:
    """In channels_last, and for inference with its weights frozen."""
    torch.compiler.reset()
    private_compiler.set_freezing(not task.trains)
    task = _copy_in_channels_last(task)
    task.model.compile()
    return task.runner()


def _unfit_to_export(task: Task) -> str:
    if task.trains:
        return "it does not train"
    if task.call.function:
        return "it takes one call of forward"
    tensors = (*task.inputs(), *task.model.parameters())
    usual = all(
        it.is_cpu and (it.dtype == torch.float32 or not it.is_floating_point()) for it in tensors
    )
    return "" if usual else "it is set up for float32 on the CPU"


def _unfit_to_fuse(task: Task) -> str:
    attends = hasattr(getattr(task.model, "config", None), "num_attention_heads")
    return _unfit_to_export(task) or "it is for a transformer" * (not attends)


def _unfit_for_ncnn(task: Task) -> str:
    one_image = len(task.inputs()) == 1 and _has_images(task)
    return _unfit_to_export(task) or "it takes one image" * (not one_image)


class Peer(NamedTuple):
    """`make` also gets a folder that does not exist, unless an earlier run has filled it."""

    make: Callable[[Task, Path], Runner]
    unfit: Callable[[Task], str] = lambda _: ""
    packages: tuple[str, ...] = ()
    has_own_generator: bool = False  # so that its dropout has other masks

    def missing(self) -> list[str]:
        return [it for it in self.packages if importlib.util.find_spec(it) is None]


PEERS = {
    "eager": Peer(lambda task, _: task.runner()),
    "channels_last": Peer(
        lambda task, _: _copy_in_channels_last(task).runner(),
        lambda task: "it is for images" * (not _has_images(task)),
    ),
    "compile": Peer(_compiled, has_own_generator=True),
    "onnxruntime": Peer(exporters.onnx_runtime, _unfit_to_export, ("onnx", "onnxruntime")),
    "onnxruntime-fused": Peer(
        exporters.onnx_runtime_fused, _unfit_to_fuse, ("onnx", "onnxruntime")
    ),
    "openvino": Peer(exporters.openvino, _unfit_to_export, ("openvino",)),
    "ncnn": Peer(exporters.ncnn, _unfit_for_ncnn, ("ncnn", "pnnx")),
}
