"""Our convolution kernels, on tensors."""

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from torchplan.common.shapes import Layout, Shape
from torchplan.native import extension
from torchplan.native.layout import relayout, strides_of
from torchplan.native.memory import in_huge_pages, scratch
from torchplan.native.pointwise import Part, Step, new_step


class Geometry(NamedTuple):
    """csrc/core.h's ConvShape."""

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    input: Shape
    output: Shape
    filter: Shape
    stride: Shape
    padding: Shape
    dilation: Shape


class Schedule(NamedTuple):
    """csrc/core.h's Schedule."""

    block: int
    shared: bool


class Blocking(enum.Enum):
    """csrc/core.h's Blocking: a kind of schedule, which a kernel fits to the machine."""

    SMALL = 0
    LARGE = 1
    SHARED = 2


class Filters(enum.Flag):
    """How a kernel reads the weight."""

    AS_THEY_ARE = 0
    EXCHANGED = enum.auto()  # its first two axes
    REVERSED = enum.auto()  # its last two


class Recipe(NamedTuple):
    """How a candidate runs a geometry, by csrc/executor/catalog.h."""

    kernel: str
    geometry: Geometry
    blocking: Blocking
    filters: Filters
    refusals: list[str]

    @classmethod
    def of(cls, candidate: str, geometry: Geometry, scatters: bool, rank: int) -> "Recipe":
        """A linear layer's rank is 0."""
        found = extension.kernels.recipe(candidate, geometry, scatters, rank)
        kernel, padding, blocking, exchanged, mirrored, refusals = found
        filters = Filters(exchanged * Filters.EXCHANGED.value + mirrored * Filters.REVERSED.value)
        return cls(
            kernel, geometry._replace(padding=padding), Blocking(blocking), filters, refusals
        )

    def bind(self, layout: Layout, linear: bool = False) -> "NativeConv":
        return NativeConv(*self[:3], layout, self.filters, linear=linear)


def readable(image: Tensor, takes_nchw: bool) -> tuple[Tensor, bool]:
    """The image as a kernel can read it, and whether that is NHWC."""
    image = image.resolve_neg()
    if image.is_contiguous(memory_format=torch.channels_last):
        return image, True
    if takes_nchw and image.is_contiguous():
        return image, False
    return relayout(image, "channels_last"), True


class NativeConv:
    """One kernel on one geometry.

    The caller has checked that the operands are CPU float32 tensors of that geometry. Strides are
    dealt with here.
    """

    def __init__(
        self,
        kernel: str,
        geometry: Geometry,
        schedule: Schedule | Blocking,
        layout: Layout = "contiguous",
        filters: Filters = Filters.AS_THEY_ARE,
        kernels: Any = None,
        linear: bool = False,
    ) -> None:
        self.kernels = kernels or extension.kernels
        if isinstance(schedule, Blocking):
            threads = get_num_threads()
            schedule = Schedule(*self.kernels.schedule(kernel, geometry, schedule.value, threads))
        self.core = extension.core.Conv(self.kernels, kernel, geometry, *schedule)
        self.kernel, self.geometry, self.schedule, self.filters = (
            kernel,
            geometry,
            schedule,
            filters,
        )
        self._layout, self.reads_nchw = layout, self.core.reads_nchw
        self.writes_nhwc = layout == "channels_last" or not self.core.writes_nchw
        self._shape = (geometry.batch, geometry.out_channels, *geometry.output)
        self._strides = strides_of(self._shape, "channels_last" if self.writes_nhwc else layout)
        self._converts = self.writes_nhwc and layout != "channels_last"
        self._workspaces: dict[int, int] = {}  # floats, by thread count
        self.in_channels, self.out_channels = geometry.in_channels, geometry.out_channels
        phases = geometry.stride if kernel == "transposed" else ""
        form = kernel.removeprefix("strassen_")  # both products read the same panels
        self.packing = f"{form}/{self.kernels.isa}/{geometry.groups}/{filters.value}{phases}"
        self.joins = linear  # with others of this kernel on the same input, in one pass
        self.gathers = self.core.gathers and not linear

    def workspace_bytes(self) -> int:
        return 4 * self.core.workspace_size(get_num_threads())

    def packed_bytes(self) -> int:
        """The most that `pack` can give."""
        return 4 * self.core.packed_size()

    def narrow_bytes(self) -> int:
        """What `pack` gives for weights that are exact in 16 bits, or 0 if it has no such form."""
        return 4 * self.core.narrow_size()

    def filters_in(self, weight: Tensor) -> tuple[int, Shape]:
        """csrc/core.h's Filters."""
        address, (outs, ins, rows, columns) = weight.data_ptr(), weight.stride()
        if Filters.EXCHANGED in self.filters:
            outs, ins = ins, outs
        if Filters.REVERSED in self.filters and address:
            address += 4 * ((weight.shape[2] - 1) * rows + (weight.shape[3] - 1) * columns)
            rows, columns = -rows, -columns
        return address, (outs, ins, rows, columns)

    def plain_filters(self, weight: Tensor) -> Tensor:
        """What a package holds in place of the packed ones."""
        filters = weight.float().reshape(*weight.shape[:2], *self.geometry.filter)
        filters = filters.transpose(0, 1) if Filters.EXCHANGED in self.filters else filters
        return (filters.flip(2, 3) if Filters.REVERSED in self.filters else filters).contiguous()

    def pack(self, weight: Tensor) -> Tensor:
        weight = weight.resolve_neg()
        filters, threads = self.filters_in(weight), get_num_threads()
        if floats := self.core.narrow_size():
            packed = in_huge_pages(weight.new_empty(floats))
            if self.core.pack_narrow(*filters, packed.data_ptr(), threads):
                return packed
            del packed
        packed = in_huge_pages(weight.new_empty(self.core.packed_size()))
        self.core.pack(*filters, packed.data_ptr(), threads)
        return packed

    def run(self, image: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        image, nhwc = readable(image, self.reads_nchw)
        result = in_huge_pages(image.new_empty_strided(self._shape, self._strides))
        parts, after = [(image.data_ptr(), self.in_channels)], new_step(self.out_channels, bias)
        self.launch(parts, None, packed, after, 0, result, nhwc, self.writes_nhwc)
        return relayout(result, self._layout) if self._converts else result

    def run_unpacked(self, image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """For weights that change in every call: they are packed into the scratch."""
        (image, nhwc), weight = readable(image, self.reads_nchw), weight.resolve_neg()
        result = in_huge_pages(image.new_empty_strided(self._shape, self._strides))
        threads = get_num_threads()
        self.core.run_unpacked(
            image.data_ptr(),
            nhwc,
            *self.filters_in(weight),
            new_step(self.out_channels, bias),
            result.data_ptr(),
            self.writes_nhwc,
            scratch(self.core.workspace_size(threads) + self.core.unpacked_size(threads)),
            threads,
        )
        return relayout(result, self._layout) if self._converts else result

    def launch(
        self,
        parts: list[Part],
        before: Step | None,
        packed: Tensor,
        after: Step,
        residual: int,
        result: Tensor,
        reads_nhwc: bool = True,
        writes_nhwc: bool = True,
    ) -> Tensor:
        """Several parts, or a step before, need `gathers`. `residual` is an address, or 0."""
        threads = get_num_threads()
        floats = self._workspaces.get(threads)
        if floats is None:
            floats = self._workspaces[threads] = self.core.workspace_size(threads)
        self.core.run(
            parts,
            before,
            reads_nhwc,
            packed.data_ptr(),
            after,
            residual,
            result.data_ptr(),
            writes_nhwc,
            scratch(floats),
            threads,
        )
        return result
