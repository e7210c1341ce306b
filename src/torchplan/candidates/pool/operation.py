"""Turns pooling calls and modules into problems."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchplan.candidates.calls import per_axis, same_floats
from torchplan.candidates.pool import stock
from torchplan.candidates.pool.problem import IN_BOTH_LAYOUTS, PoolProblem
from torchplan.common.shapes import Shape
from torchplan.native.layout import layouts_differ, suggested_layout
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.operation import Dispatch, Operands, Options, Unary


class _Sizes(NamedTuple):
    """A call's options, under the names of PoolProblem's fields."""

    kernel: Shape = ()
    stride: Shape = ()
    padding: Shape = ()
    dilation: Shape = ()
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor: int | None = None
    size: Shape = ()
    indices: bool = False


# For each style, a module's attributes in the order of the function's arguments.
_ATTRIBUTES = {
    "max": "kernel_size stride padding dilation ceil_mode return_indices",
    "avg": "kernel_size stride padding ceil_mode count_include_pad divisor_override",
    "adaptive_max": "output_size return_indices",
    "adaptive_avg": "output_size",
    "fractional_max": "kernel_size output_size output_ratio return_indices _random_samples",
}


class Pooling(Unary[PoolProblem]):
    kind = "pool"
    problem_type = PoolProblem

    def __init__(self, name: str, candidates: list[Candidate[Any]]) -> None:
        self.name, self._rank, self._style = name, int(name[-2]), name.partition("_pool")[0]
        self.candidates = [each for each in candidates if name in each.ops]
        self.likes_channels_last = name in IN_BOTH_LAYOUTS
        self._handler = getattr(self, f"_{self._style.partition('_')[0]}")
        handlers = {getattr(F, name): self._handler}
        if "max" in name:
            handlers[getattr(F, f"{name}_with_indices")] = functools.partial(
                self._handler, always=True
            )
        if self._style == "max":
            handlers[getattr(torch, name)] = self._handler
        self.handlers = handlers
        self.module_types = (getattr(nn, name.title().replace("_", "")[:-1] + "d"),)
        self._attributes = _ATTRIBUTES[self._style].split()[: 5 if name == "avg_pool1d" else None]
        self.shortcut = self._shortcut

    def _shortcut(self, dispatch: Dispatch, module: Any, input: Tensor) -> Any:
        return self._handler(dispatch, input, *[getattr(module, name) for name in self._attributes])

    def _windows(self, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> list[Shape]:
        unset = stride is None or (isinstance(stride, Sequence) and not stride)
        sizes = (kernel_size, kernel_size if unset else stride, padding, dilation)
        return [per_axis(each, self._rank) for each in sizes]

    def _max(
        self,
        dispatch: Dispatch,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        always: bool = False,
    ) -> Any:
        kernel, *steps = self._windows(kernel_size, stride, padding, dilation)
        sizes = _Sizes(
            kernel, steps[0], steps[1], steps[2], ceil_mode, indices=always or return_indices
        )
        return self._batched(dispatch, (input,), sizes)

    def _avg(
        self,
        dispatch: Dispatch,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        kernel, *steps = self._windows(kernel_size, stride, padding, 1)
        rest = (ceil_mode, count_include_pad, divisor_override)
        return self._batched(
            dispatch, (input,), _Sizes(kernel, steps[0], steps[1], steps[2], *rest)
        )

    def _adaptive(
        self,
        dispatch: Dispatch,
        input: Tensor,
        output_size: Any,
        return_indices: bool = False,
        always: bool = False,
    ) -> Any:
        if isinstance(output_size, Sequence):
            if len(output_size) != self._rank or input.dim() <= self._rank:
                return NotImplemented
            pairs = zip(output_size, input.shape[-self._rank :], strict=True)
            output_size = [kept if size is None else size for size, kept in pairs]
        sizes = _Sizes(size=per_axis(output_size, self._rank), indices=always or return_indices)
        return self._batched(dispatch, (input,), sizes)

    def _fractional(
        self,
        dispatch: Dispatch,
        input: Tensor,
        kernel_size: Any,
        output_size: Any = None,
        output_ratio: Any = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
        always: bool = False,
    ) -> Any:
        rank, samples = self._rank, _random_samples
        if output_size is None:
            ratios = output_ratio if isinstance(output_ratio, Sequence) else [output_ratio] * rank
            if len(ratios) != rank or None in ratios or input.dim() <= rank:
                return NotImplemented
            output_size = [
                int(n * ratio) for n, ratio in zip(input.shape[-rank:], ratios, strict=True)
            ]
        if samples is None:  # drawn as stock draws them
            images = input.size(0) if input.dim() > rank + 1 else 1
            shape = (images, input.size(-rank - 1), rank)
            samples = torch.rand(shape, dtype=input.dtype, device=input.device)
        kernel, size = per_axis(kernel_size, rank), per_axis(output_size, rank)
        sizes = _Sizes(kernel, size=size, indices=always or return_indices)
        return self._batched(dispatch, (input, samples), sizes)

    def _batched(self, dispatch: Dispatch, operands: Operands, sizes: _Sizes) -> Any:
        if operands[0].dim() != self._rank + 1:
            return dispatch(self, operands, sizes)
        result = dispatch(self, (operands[0].contiguous().unsqueeze(0), *operands[1:]), sizes)
        return tuple(part.squeeze(0) for part in result) if sizes.indices else result.squeeze(0)

    def sketches(self, module: Any, **common: Any) -> list[PoolProblem]:
        found: list[PoolProblem] = []
        for side in (64, 360, 448):
            if self._style == "fractional_max":  # whose handler draws random numbers
                break
            image = torch.empty(1, device="meta").expand(1, 8, *[side] * self._rank)
            sizes = self._shortcut(lambda _, __, sizes: sizes, module, image)
            if sizes is not NotImplemented:
                found.append(PoolProblem(**common, input=tuple(image.shape), **sizes._asdict()))
        return found

    def stock(self, operands: Operands, options: Options) -> Any:
        return stock.call(self.name, operands[0], operands[1] if operands[1:] else None, options)

    def problem(self, operands: Operands, options: Any) -> PoolProblem | None:
        image = operands[0]
        if not same_floats(*operands):
            return None
        problem = PoolProblem(
            **self.basics(image),
            layout=suggested_layout(image) if self.likes_channels_last else "contiguous",
            **options._asdict(),
        )
        fitting = all(each.shape == (*image.shape[:2], self._rank) for each in operands[1:])
        return problem if fitting and problem.is_valid() else None

    def with_indices(self, problem: PoolProblem) -> PoolProblem:
        return msgspec.structs.replace(problem, indices="max" in self._style)

    def holdable(self, problem: PoolProblem) -> bool:
        return self.likes_channels_last and layouts_differ(problem.output)

    def follows_layout(self, problem: PoolProblem) -> bool:
        return self.likes_channels_last and problem.direction == "forward"

    def gives_one_tensor(self, problem: PoolProblem) -> bool:
        return not problem.indices

    def reference_dtype(self, problem: PoolProblem) -> torch.dtype:
        # Where fractional windows fall depends on the arithmetic, and a maximum is exact in any.
        exact = self._style == "fractional_max" and problem.direction == "forward"
        return getattr(torch, problem.dtype) if exact else torch.float64

    def autocast_dtype(self, device: str) -> torch.dtype | None:
        widened = device == "cpu" and (self._rank == 3 or self._style == "fractional_max")
        return torch.float32 if widened else None
