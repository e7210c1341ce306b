"""Our kernels for the gradient of a convolution's filters, on tensors."""

from torch import Tensor, get_num_threads

from torchplan.common.shapes import Layout
from torchplan.native import extension
from torchplan.native.conv import Geometry, Schedule, readable
from torchplan.native.layout import strides_of
from torchplan.native.memory import scratch


class NativeGradient:
    """The caller has checked that the operands are CPU float32 tensors of the geometry."""

    def __init__(self, kernel: str, geometry: Geometry, schedule: Schedule, layout: Layout) -> None:
        self.core = extension.core.Gradient(extension.kernels, kernel, geometry, *schedule)
        self.reads_nchw, self.writes_nhwc = kernel.startswith("winograd"), layout != "contiguous"
        depth = geometry.in_channels // geometry.groups
        self._shape = (geometry.out_channels, depth, *geometry.filter)
        self._strides = strides_of(self._shape, layout)

    def workspace_bytes(self) -> int:
        return 4 * self.core.workspace_size(get_num_threads())

    def run(self, image: Tensor, grad_output: Tensor) -> Tensor:
        image, image_nhwc = readable(image, self.reads_nchw)
        grad_output, grad_nhwc = readable(grad_output, self.reads_nchw)
        result, threads = image.new_empty_strided(self._shape, self._strides), get_num_threads()
        operands = (image.data_ptr(), image_nhwc, grad_output.data_ptr(), grad_nhwc)
        workspace = scratch(self.core.workspace_size(threads))
        self.core.run(*operands, result.data_ptr(), self.writes_nhwc, workspace, threads)
        return result
