"""Turns convolution calls and modules into problems."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchplan.candidates.calls import per_axis, same_floats
from torchplan.candidates.conv import reference, resizing, stock
from torchplan.candidates.conv.problem import PLAIN, TRANSPOSED, ConvCandidate, ConvProblem
from torchplan.common.accuracy import sample_of
from torchplan.common.shapes import Layout
from torchplan.native.layout import layouts_differ, relayouter
from torchplan.nouns.operation import Bilinear, Dispatch, Judge, Operands, Options

_SAMPLE = 256  # elements


class Convolution(Bilinear[ConvProblem]):
    """Options are (stride, padding, dilation, groups), then output_padding if transposed."""

    kind = "conv"
    problem_type = ConvProblem
    likes_channels_last = True

    def __init__(self, rank: int, transposed: bool, candidates: list[ConvCandidate]) -> None:
        self.name = (TRANSPOSED if transposed else PLAIN)[rank - 1]
        self.candidates = [each for each in candidates if self.name in each.ops]
        self._rank, self._transposed = rank, transposed
        self._function = getattr(torch, self.name)
        self.handlers = {self._function: self._transposed_handler if transposed else self._handler}
        module_type = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
        self.module_types = (module_type,)
        self._conv_forward = module_type._conv_forward
        self.shortcut = self._transposed_shortcut if transposed else self._shortcut

    def _handler(
        self,
        dispatch: Dispatch,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        rank = self._rank
        stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
        if padding == "same" and set(stride) == {1} and weight.dim() - 2 == len(dilation) == rank:
            totals = [step * (n - 1) for step, n in zip(dilation, weight.shape[2:], strict=True)]
            padding = [total // 2 for total in totals]
            if any(total % 2 for total in totals):  # as in stock, the odd zero goes at the end
                input = F.pad(input, [n for total in reversed(totals) for n in (0, total % 2)])
        elif padding == "valid":
            padding = 0
        if not isinstance(padding, str):
            padding = per_axis(padding, rank)
        return self._batched(
            dispatch, input, weight, bias, (stride, padding, dilation, int(groups))
        )

    def _transposed_handler(
        self,
        dispatch: Dispatch,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Any:
        *sizes, extra = (
            per_axis(value, self._rank) for value in (stride, padding, dilation, output_padding)
        )
        return self._batched(dispatch, input, weight, bias, (*sizes, int(groups), extra))

    def _batched(
        self, dispatch: Dispatch, input: Tensor, weight: Tensor, bias: Any, options: Options
    ) -> Any:
        if input.dim() == self._rank + 1:
            return dispatch(self, (input.unsqueeze(0), weight, bias), options).squeeze(0)
        return dispatch(self, (input, weight, bias), options)

    def _shortcut(self, dispatch: Dispatch, module: Any, input: Tensor) -> Any:
        stride, padding, dilation = module.stride, module.padding, module.dilation
        plain = module.padding_mode == "zeros" and "_conv_forward" not in module.__dict__
        if (
            plain
            and type(module)._conv_forward is self._conv_forward
            and type(stride) is type(padding) is type(dilation) is tuple
            and input.ndim == self._rank + 2
        ):
            operands = (input, module.weight, module.bias)
            return dispatch(self, operands, (stride, padding, dilation, module.groups))
        return NotImplemented

    def _transposed_shortcut(self, dispatch: Dispatch, module: Any, input: Tensor) -> Any:
        if module.padding_mode != "zeros" or "_output_padding" in module.__dict__:
            return NotImplemented
        sizes = (module.stride, module.padding, module.output_padding)
        return self._transposed_handler(
            dispatch, input, module.weight, module.bias, *sizes, module.groups, module.dilation
        )

    def sketches(self, module: Any, **common: Any) -> list[ConvProblem]:
        channels = (module.in_channels, module.out_channels)
        outer, inner = channels if self._transposed else reversed(channels)
        explicit = module.padding_mode == "zeros" and not isinstance(module.padding, str)
        reach = max(module.kernel_size) * max(module.dilation)
        return [
            ConvProblem(
                **common,
                input=(batch, channels[0], *[size * reach] * self._rank),
                weight=(outer, inner // module.groups, *module.kernel_size),
                bias=False,
                stride=per_axis(module.stride, self._rank),
                padding=per_axis(module.padding if explicit else 0, self._rank),
                dilation=per_axis(module.dilation, self._rank),
                groups=module.groups,
                output_padding=tuple(module.output_padding) if self._transposed else (),
            )
            for batch, size in ((1, 2), (16, 8))
        ]

    def stock(self, operands: Operands, options: Options) -> Any:
        if self._transposed:
            stride, padding, dilation, groups, output_padding = options
            return self._function(*operands, stride, padding, output_padding, groups, dilation)
        return self._function(*operands, *options)

    def problem(self, operands: Operands, options: Options) -> ConvProblem | None:
        image, weight, bias = operands
        stride, padding, dilation, groups, *output_padding = options
        numbers = (*stride, *padding, *dilation, groups)
        if image.dim() != self._rank + 2 or not all(type(number) is int for number in numbers):
            return None
        if weight is None or not same_floats(*operands):
            return None
        problem = ConvProblem(
            **self.basics(image),
            weight=tuple(weight.shape),
            bias=bias is not None,
            stride=per_axis(stride, self._rank),
            padding=per_axis(padding, self._rank),
            dilation=per_axis(dilation, self._rank),
            groups=groups,
            output_padding=output_padding[0] if output_padding else (),
        )
        if not problem.is_valid() or (bias is not None and bias.shape != problem.output[1:2]):
            return None
        if image.numel() and stock.select(problem, image, weight).channels_last:
            return msgspec.structs.replace(problem, layout="channels_last")
        return problem

    def judge(self, problem: ConvProblem, operands: Operands) -> Judge:
        return reference.judge(problem, operands)

    def conformer(
        self, problem: ConvProblem, layout: Layout, operands: Operands
    ) -> Callable[[Tensor], Tensor]:
        return relayouter(problem.result, layout)

    def successors(self, winner: str, tuned: ConvProblem, problem: ConvProblem) -> Iterable[str]:
        return resizing.successors(winner, tuned, problem)

    def counts(self, problem: ConvProblem, operands: Operands) -> str:
        if problem.direction != "forward":
            return ""
        image, weight = (sample_of(each, _SAMPLE).float() for each in operands[:2])
        if not weight.any():
            return ""
        if torch.equal(weight, weight.round()):
            return "its weights are whole numbers, as those that count are"
        is_mask = image.any() and torch.equal(image, image.bool().float())
        return "it adds up a mask" if is_mask and weight.min() >= 0 else ""

    def holdable(self, problem: ConvProblem) -> bool:
        return layouts_differ(problem.output)

    def groups(self, problem: ConvProblem) -> int:
        return problem.groups

    def grad_bias(self, grad_output: Tensor) -> Tensor:
        return grad_output.sum([0, *range(2, grad_output.dim())])
