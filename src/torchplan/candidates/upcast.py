"""float16 and bfloat16 computed in float32, for processors that have no such arithmetic."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch
from torch import Tensor

from torchplan.common.shapes import Layout
from torchplan.nouns.candidate import Candidate, Kernel
from torchplan.nouns.problem import Problem


def _wide(problem: Problem) -> Problem:
    return msgspec.structs.replace(problem, dtype="float32")


def _widened(operand: Any) -> Any:
    is_float = isinstance(operand, Tensor) and operand.is_floating_point()
    return operand.float() if is_float else operand


class Upcast(Candidate[Any]):
    """`elements` counts those of a problem's operands and results."""

    def __init__(
        self, inner: Candidate[Any], elements: Callable[[Any], int], ops: tuple[str, ...] = ()
    ) -> None:
        self.name, self._inner, self._elements = f"upcast.{inner.name}", inner, elements
        self.ops, self.directions, self.native = ops or inner.ops, inner.directions, inner.native

    def refusals(self, problem: Problem) -> Iterator[str]:
        if problem.itemsize != 2:
            yield f"needs dtype float16 or bfloat16, got {problem.dtype}"
        else:
            yield from self._inner.refusals(_wide(problem))

    def uses(self, problem: Problem) -> tuple[str, ...]:
        return self._inner.name, *self._inner.uses(_wide(problem))

    def hopeless(self, problem: Problem, arriving: Layout) -> str:
        return self._inner.hopeless(_wide(problem), arriving)

    def workspace(self, problem: Problem) -> int:
        return self._inner.workspace(_wide(problem)) + 4 * self._elements(problem)

    def scratch(self, problem: Problem) -> int:
        return self._inner.scratch(_wide(problem))

    def packed_bytes(self, problem: Problem) -> int:
        return self._inner.packed_bytes(_wide(problem))

    def work(self, problem: Problem) -> float:
        return self._inner.work(_wide(problem))

    def is_deterministic(self, problem: Problem) -> bool:
        return self._inner.is_deterministic(_wide(problem))

    def prepare(self, problem: Problem, layout: Layout) -> Kernel:
        inner, dtype = self._inner.prepare(_wide(problem), layout), getattr(torch, problem.dtype)

        def narrowing(run: Callable[..., Tensor]) -> Callable[..., Tensor]:
            return lambda *operands: run(*map(_widened, operands)).to(dtype)

        pack, unpacked = inner.pack, inner.unpacked
        return Kernel(
            narrowing(inner.run),
            pack and (lambda weight: pack(weight.float())),
            inner.packing,
            unpacked=unpacked and narrowing(unpacked),
        )
