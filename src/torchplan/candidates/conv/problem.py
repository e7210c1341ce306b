"""The shape of a convolution."""

import math

import msgspec

from torchplan.common.shapes import Shape
from torchplan.common.units import format_option
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.problem import Problem

PLAIN = ("conv1d", "conv2d", "conv3d")
TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


class ConvProblem(Problem, frozen=True, kw_only=True):
    """Always batched, and padded with zeros equally on both sides.

    Every direction has the fields of its forward call.
    """

    weight: Shape
    bias: bool
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int = 1
    output_padding: Shape = ()  # transposed only

    @property
    def transposed(self) -> bool:
        return self.op in TRANSPOSED

    @property
    def rank(self) -> int:
        return len(self.input) - 2

    @property
    def filter(self) -> Shape:
        return self.weight[2:]

    @property
    def output(self) -> Shape:
        sizes = []
        for axis, size in enumerate(self.input[2:]):
            reach = self.dilation[axis] * (self.filter[axis] - 1) + 1 - 2 * self.padding[axis]
            if self.transposed:
                sizes.append((size - 1) * self.stride[axis] + reach + self.output_padding[axis])
            else:
                sizes.append((size - reach) // self.stride[axis] + 1)
        channels = self.weight[1] * self.groups if self.transposed else self.weight[0]
        return (self.input[0], channels, *sizes)

    @property
    def small(self) -> Shape:
        """The tensor with an element for each of the filter's windows."""
        return self.input if self.transposed else self.output

    @property
    def large(self) -> Shape:
        """The tensor that the filter slides over."""
        return self.output if self.transposed else self.input

    @property
    def scatters(self) -> bool:
        """Whether this direction goes from the small tensor to the large one."""
        return self.direction == ("forward" if self.transposed else "grad_input")

    @property
    def reach(self) -> Shape:
        return tuple(gap * (n - 1) + 1 for gap, n in zip(self.dilation, self.filter, strict=True))

    @property
    def result(self) -> Shape:
        """The shape of what this direction computes."""
        gradients = {"grad_input": self.input, "grad_weight": self.weight}
        return gradients.get(self.direction) or self.output

    @property
    def options(self) -> tuple[Shape, Shape, Shape, bool, Shape, int]:
        """The arguments of torch.convolution after the bias."""
        extra = self.output_padding or (0,) * self.rank
        return self.stride, self.padding, self.dilation, self.transposed, extra, self.groups

    def in_2d(self) -> "ConvProblem":
        """A 1-D problem as a 2-D one with a single row."""
        if self.rank != 1:
            return self
        return msgspec.structs.replace(
            self,
            op=self.op.replace("1d", "2d"),
            input=(*self.input[:2], 1, self.input[2]),
            weight=(*self.weight[:2], 1, self.weight[2]),
            stride=(1, *self.stride),
            padding=(0, *self.padding),
            dilation=(1, *self.dilation),
            output_padding=self.output_padding and (0, *self.output_padding),
        )

    def bytes_of(self, *shapes: Shape) -> int:
        return sum(map(math.prod, shapes)) * self.itemsize

    def unfolded_bytes(self, images: int) -> int:
        """The size of one group's im2col matrix."""
        return self.bytes_of((images, *self.weight[1:], *self.small[2:]))

    def is_valid(self) -> bool:
        rank = self.rank
        if rank != int(self.op[-2]) or not super().is_valid():
            return False
        if {len(self.filter), len(self.stride), len(self.padding), len(self.dilation)} != {rank}:
            return False
        if min(*self.weight, *self.stride, *self.dilation, self.groups) < 1:
            return False
        if min(self.padding) < 0 or self.weight[0] % self.groups:
            return False
        if self.transposed:
            if len(self.output_padding) != rank:
                return False
            limits = zip(self.output_padding, self.stride, self.dilation, strict=True)
            if not all(0 <= extra < max(stride, step) for extra, stride, step in limits):
                return False
        channels = self.weight[0] if self.transposed else self.weight[1] * self.groups
        return self.input[1] == channels and min(self.output[2:]) >= 1

    def work(self) -> float:
        return 2.0 * self.input[0] * math.prod(self.weight) * math.prod(self.small[2:])

    def elements(self) -> int:
        return sum(map(math.prod, (self.input, self.weight, self.output)))

    def details(self) -> str:
        words = [f"->{self.output[1]}", f"k{format_option(self.filter)}"]
        if set(self.stride) != {1}:
            words.append(f"s{format_option(self.stride)}")
        if set(self.dilation) != {1}:
            words.append(f"d{format_option(self.dilation)}")
        if self.groups != 1:
            words.append(f"g{self.groups}")
        return " ".join(words)


ConvCandidate = Candidate[ConvProblem]


def needs_ones(problem: ConvProblem, *fields: str) -> list[str]:
    """Refusals for each of stride, dilation and groups that is named and is not 1."""
    values = {"stride": problem.stride, "dilation": problem.dilation, "groups": (problem.groups,)}
    unmet = [field for field in fields if set(values[field]) != {1}]
    return [f"needs {field} 1, got {format_option(values[field])}" for field in unmet]
