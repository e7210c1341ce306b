"""Our pooling kernels, on CPU float32 tensors of a geometry."""

from typing import NamedTuple

from torch import Tensor, get_num_threads

from torchplan.common.shapes import Layout
from torchplan.native import extension
from torchplan.native.conv import Geometry
from torchplan.native.layout import blank, relayout
from torchplan.native.memory import in_huge_pages, scratch


class Pooling(NamedTuple):
    """csrc/core.h's Pooling."""

    maximum: bool
    count_padding: bool
    divisor: int  # 0 stands for the window's size


class NativePool:
    """Pooling of NHWC images, as an instruction of a program."""

    def __init__(self, geometry: Geometry, how: Pooling, adapts: bool) -> None:
        self.geometry, self.how, self.adapts = geometry, how, adapts  # its windows, to the image
        whole = geometry.filter == geometry.input and not any(geometry.padding)
        self.is_mean = whole and geometry.output == (1, 1) and not (how.maximum or how.divisor)


def pool(geometry: Geometry, how: Pooling, layout: Layout, image: Tensor) -> Tensor:
    """It works in `layout`, which the result has."""
    image, threads = relayout(image.resolve_neg(), layout), get_num_threads()
    result = blank(image, (geometry.batch, geometry.out_channels, *geometry.output), layout)
    arguments = (geometry, *how, image.data_ptr(), in_huge_pages(result).data_ptr())
    if layout == "channels_last":
        extension.kernels.pool(*arguments, threads)
    else:
        workspace = scratch(extension.kernels.pool_planes_workspace_size(geometry, threads))
        extension.kernels.pool_planes(*arguments, workspace, threads)
    return result


def unpool(geometry: Geometry, layout: Layout, grad_output: Tensor, indices: Tensor) -> Tensor:
    """The gradient of max pooling."""
    grad_output, indices = relayout(grad_output.resolve_neg(), layout), relayout(indices, layout)
    result = blank(grad_output, (geometry.batch, geometry.in_channels, *geometry.input), layout)
    operands = (grad_output.data_ptr(), indices.data_ptr(), layout == "channels_last")
    extension.kernels.unpool(geometry, *operands, result.data_ptr(), get_num_threads())
    return result
