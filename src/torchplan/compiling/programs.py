"""The operator `program`: one segment of a graph, on the executor.

In a package, `bundle` has the segment's programs and weights, as csrc/executor/bundle.h describes.
Under torch.compile it is a handle, whose model runs the segment as it does eagerly. `numbers` are
the segment's own and then the sizes that it depends on. `results` has each one's rank, sizes and
strides.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads

from torchplan.errors import PlanError, RuleError, UsageError
from torchplan.native import extension, memory
from torchplan.native.layout import with_strides

ELEMENTS = (torch.float32, torch.bool, torch.int64)  # csrc/executor/bundle.h's Element
_MOST_CALLS = 256


def layouts_in(results: Sequence[Any]) -> Iterator[tuple[tuple[Any, ...], ...]]:
    numbers = iter(results)
    for rank in numbers:
        yield tuple(itertools.islice(numbers, rank)), tuple(itertools.islice(numbers, rank))


def program(inputs: list[Tensor], numbers: list[int], results: list[int], bundle: Tensor) -> Any:
    if bundle.dtype is not torch.uint8:
        from torchplan.compiling.stamps import run_part

        made = run_part(bundle, numbers, inputs)
        return [with_strides(it, to) for it, (_, to) in zip(made, layouts_in(results), strict=True)]
    loaded = vars(bundle).get("loaded")  # so it is freed with its package
    return (loaded or vars(bundle).setdefault("loaded", _Loaded(bundle))).run(
        inputs, (*numbers[1:],), results
    )


def fake_program(inputs: list[Tensor], numbers: Any, results: Any, bundle: Tensor) -> Any:
    like = functools.partial(inputs[0].new_empty_strided, dtype=torch.float32)
    return [*itertools.starmap(like, layouts_in(results))]


def _damaged(cause: object) -> PlanError:
    return PlanError(f"The package's program cannot run: {cause}. Export the model again.")


class _Loaded:
    def __init__(self, bundle: Tensor) -> None:
        if extension.kernels is None:
            raise RuleError(f"The package cannot run: {extension.missing}.")
        if not (bundle.is_cpu and bundle.is_contiguous()):
            raise _damaged("it is not in the CPU's memory")
        try:
            self._core = extension.core.Bundle(bundle.data_ptr(), bundle.numel(), extension.kernels)
        except ValueError as error:
            raise _damaged(error) from None
        self._calls: dict[Any, Any] = {}

    def _prepare(self, sizes: tuple[int, ...], threads: int) -> tuple[Any, ...]:
        try:
            call = self._core.call_for(sizes, threads)
        except ValueError as error:
            raise _damaged(error) from None
        except RuntimeError as error:
            raise RuleError(f"The package cannot run: {error}.") from None
        if call is None:
            raise UsageError(
                f"The package has no program for the sizes {sizes}. Export the model with an "
                "example like this input."
            )
        inputs, outputs = (
            [(ELEMENTS[it.element], tuple(it.sizes), tuple(it.strides)) for it in layouts]
            for layouts in (call.inputs, call.outputs)
        )
        return call, inputs, outputs, call.scratch_floats(threads)

    def run(self, inputs: list[Tensor], sizes: tuple[int, ...], results: list[int]) -> list[Tensor]:
        inputs = inputs[: len(inputs) - (not inputs[-1].numel())]  # which is from `admit`
        key = sizes, (threads := get_num_threads())
        if not (prepared := self._calls.get(key)):
            self._calls = self._calls if len(self._calls) < _MOST_CALLS else {}
            prepared = self._calls[key] = self._prepare(*key)
        call, reads, writes, floats = prepared
        if [(it.is_cpu and it.dtype, it.shape) for it in inputs] != [it[:2] for it in reads]:
            raise _damaged("its inputs are not those that it was made for")
        if [(ELEMENTS[0], *it) for it in layouts_in(results)] != writes:
            raise _damaged("its results are not those that are expected")
        dense = [with_strides(it, layout[2]) for it, layout in zip(inputs, reads, strict=True)]
        made = [torch.empty_strided(*it[1:], dtype=it[0], device="cpu") for it in writes]
        call.run([*map(Tensor.data_ptr, dense + made)], memory.scratch(floats), threads)
        return made
