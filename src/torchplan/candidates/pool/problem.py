"""The shape of a pooling call."""

import re
from collections.abc import Iterator

import msgspec

from torchplan.candidates.planewise import PlaneProblem, only_along
from torchplan.common.shapes import Shape
from torchplan.common.units import format_option, format_shape
from torchplan.nouns.problem import Problem

NAMES = (
    *(f"{style}_pool{rank}d" for style in ("max", "avg") for rank in (1, 2, 3)),
    *(f"adaptive_{style}_pool{rank}d" for style in ("max", "avg") for rank in (1, 2, 3)),
    *(f"fractional_max_pool{rank}d" for rank in (2, 3)),
)
# Those for which ATen has a channels_last kernel.
IN_BOTH_LAYOUTS = tuple(n for n in NAMES if not re.search("1d|fractional|adaptive_max_pool3d", n))


class PoolProblem(PlaneProblem, frozen=True, kw_only=True):
    """Fixed windows have no `size`. Adaptive ones have only that; fractional, a kernel too."""

    kernel: Shape = ()
    stride: Shape = ()
    padding: Shape = ()
    dilation: Shape = ()
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor: int | None = None
    size: Shape = ()  # of the output
    indices: bool = False  # for the caller, or for the backward pass

    @property
    def style(self) -> str:
        """The name without the rank, such as "adaptive_avg"."""
        return self.op.partition("_pool")[0]

    @property
    def output(self) -> Shape:
        sizes = self.size or tuple(self._windows(axis) for axis in range(self.rank))
        return (*self.input[:2], *sizes)

    def _windows(self, axis: int) -> int:
        size, step, pad = self.input[axis + 2], self.stride[axis], self.padding[axis]
        room = size + 2 * pad - self.dilation[axis] * (self.kernel[axis] - 1) - 1
        count = (room + (step - 1) * self.ceil_mode) // step + 1
        starts_in_padding = self.ceil_mode and (count - 1) * step >= size + pad
        return count - starts_in_padding

    def is_valid(self) -> bool:
        rank = int(self.op[-2])
        fixed = self.style in ("max", "avg")
        sizes = [self.kernel, self.stride, self.dilation] if fixed else [self.size]
        if self.style == "fractional_max":
            sizes.append(self.kernel)
        if self.rank != rank or any(len(each) != rank or min(each) < 1 for each in sizes):
            return False
        if not super().is_valid() or self.divisor == 0 or (fixed and self.size):
            return False
        if fixed:
            pads = zip(self.padding, self.kernel, strict=False)
            padded = len(self.padding) == rank and all(0 <= 2 * pad <= k for pad, k in pads)
            # PyTorch's 3-D average pooling does not count the padding here.
            covered = self.op != "avg_pool3d" or all(map(int.__ge__, self.input[2:], self.kernel))
            return padded and covered and min(self.output[2:]) >= 1
        reaches = zip(self.size, self.kernel, self.input[2:], strict=False)
        return all(count + k - 1 <= size - (rank == 3) for count, k, size in reaches)

    def uneven_windows(self) -> Iterator[str]:
        """The refusal of a kernel that takes adaptive windows only if they are all alike."""
        if any(map(int.__mod__, self.input[2:], self.size)):
            yield f"needs an output that divides the input, got {format_shape(self.size)}"

    def along(self, axis: int, planes: int) -> "PoolProblem":
        return msgspec.structs.replace(
            self,
            direction="forward",
            input=(1, planes, *only_along(axis, self.input[2:], 1)),
            kernel=only_along(axis, self.kernel, 1),
            stride=only_along(axis, self.stride, 1),
            padding=only_along(axis, self.padding, 0),
            size=only_along(axis, self.size, 1),
            divisor=self.divisor and 1,
        )

    def gain(self) -> float:
        return 1 / (self.divisor or 1)

    def sizeless(self) -> Problem:
        return msgspec.structs.replace(super().sizeless(), size=())

    def details(self) -> str:
        words = [f"k{format_option(self.kernel)}"] if self.kernel else []
        words += [f"->{format_shape(self.size)}" if self.size else f"s{format_option(self.stride)}"]
        words += [f"d{format_option(self.dilation)}"] * (max(self.dilation, default=1) > 1)
        return " ".join(words + ["indices"] * self.indices)
