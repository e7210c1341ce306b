"""Answers: what a run of an example gave, in a form that can be compared with another run's."""

import collections
import contextlib
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchplan.common import accuracy
from torchplan.tuning import reachable

_SEQUENCES = (list, tuple, collections.deque)
_TIES = 0.005  # of the pixels or labels in an array, which rounding may tip the other way


class Value(NamedTuple):
    data: Tensor
    converted: bool = False  # from an array, numbers or text
    telling: bool = True  # unlike a name or a size, which is the same whatever the model computes


class Answers(NamedTuple):
    values: list[Value | None]  # None for one that stock itself does not repeat, such as a time
    gradients: list[Tensor]

    def tensors(self) -> list[Tensor]:
        return [*(value.data for value in self.values if value), *self.gradients]

    def floats(self) -> list[Tensor]:
        """Without single numbers, which beside labels may be anything."""
        arrays = (it.data for it in self.values if it and (it.data.dim() or not it.converted))
        return [it for it in arrays if it.is_floating_point()]


class Gap(NamedTuple):
    """The largest relative errors. None where nothing could be compared."""

    outputs: float | None
    gradients: float | None
    noise: float = 0.0  # what rounding alone can make of the gradients

    @property
    def worst(self) -> float | None:
        return _largest([self.outputs, self.gradients])

    def is_within(self, allowance: float) -> bool:
        outputs, gradients = self.outputs or 0.0, self.gradients or 0.0
        return outputs <= allowance and gradients <= max(allowance, self.noise)


def leaves_of(result: Any) -> Iterator[tuple[Any, bool]]:
    """Each tensor, array, number, list of numbers and text, and whether it is an attribute's."""
    pending, seen = [(result, False)], {}
    while pending:
        value, attribute = pending.pop()
        if isinstance(value, Tensor | numbers.Number | str) or _is_array(value):
            yield value, attribute
        elif id(value) not in seen and not isinstance(value, nn.Module):
            seen[id(value)] = value
            if isinstance(value, Mapping):
                pending += ((each, attribute) for each in value.values())
            elif isinstance(value, _SEQUENCES) or _is_array(value, kinds="OU"):
                items = value if isinstance(value, _SEQUENCES) else value.ravel().tolist()
                pending += ((each, attribute) for each in items)
            else:
                pending += ((each, True) for each in reachable.attributes_of(value))


def _is_array(value: Any, kinds: str = "biufc") -> bool:
    """Of numpy, or else a list of numbers, or of such lists that are equally long."""
    if isinstance(value, _SEQUENCES):
        return bool(_shape_of(value))
    numpy = sys.modules.get("numpy")
    is_numpys = numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)
    return is_numpys and value.dtype.kind in kinds


def _shape_of(value: Any) -> tuple[int, ...] | None:
    if not isinstance(value, _SEQUENCES):
        return () if isinstance(value, numbers.Real) else None
    shapes = set(map(_shape_of, value)) if value and _starts_with_number(value) else {None}
    inner = shapes.pop()
    return None if shapes or inner is None else (len(value), *inner)


def _starts_with_number(value: Any, depth: int = 8) -> bool:
    if isinstance(value, _SEQUENCES):
        return bool(value and depth) and _starts_with_number(value[0], depth - 1)
    return isinstance(value, numbers.Real)


def values_in(result: Any) -> Iterator[Value]:
    """Copies, since a result may be a buffer that the next run writes to."""
    for leaf, attribute in leaves_of(result):
        if isinstance(leaf, Tensor):
            parts = leaf.detach().unbind() if leaf.is_nested else [leaf.detach()]
            yield from (Value(part.to_dense().clone()) for part in parts if not part.is_meta)
        elif isinstance(leaf, str):
            yield Value(torch.tensor(hash(leaf), device="cpu"), converted=True, telling=False)
        else:
            with contextlib.suppress(TypeError, ValueError, RuntimeError):  # no dtype can hold it
                data = _as_tensor(leaf)
                whole = not (data.is_floating_point() or data.is_complex())
                yield Value(data, converted=True, telling=not (attribute and whole))


def _as_tensor(leaf: Any) -> Tensor:
    if hasattr(leaf, "__array__"):
        return torch.from_numpy(leaf.__array__().copy())
    data = torch.tensor(leaf, device="cpu")
    return (
        torch.tensor(leaf, dtype=torch.float64, device="cpu") if data.is_floating_point() else data
    )


def drop_what_varies(expected: list[Answers], run_again: Callable[[], list[Answers]]) -> None:
    """Beside its tensors, a result may hold times, counts or names that are new in every call."""
    if any(value and value.converted for each in expected for value in each.values):
        for first, second in zip(expected, run_again(), strict=True):
            for at, (one, other) in enumerate(zip(first.values, second.values, strict=False)):
                if one and one.converted and _error(other, one):
                    first.values[at] = None


def gap_between(actual: list[Answers], expected: list[Answers], ties: float = _TIES) -> Gap:
    """Over all examples."""
    outputs: list[float | None] = []
    gradients = []
    for got, wanted in zip(actual, expected, strict=True):
        same_count = len(got.values) == len(wanted.values)
        pairs = zip(got.values, wanted.values, strict=False)
        outputs += [_error(*pair, ties) for pair in pairs] if same_count else [math.inf]
        if got.gradients or wanted.gradients:
            gradients.append(accuracy.joint_error(got.gradients, wanted.gradients))
    return Gap(_largest(outputs), _largest(gradients))


def _largest(errors: Iterable[float | None]) -> float | None:
    return max((error for error in errors if error is not None), default=None)


def _error(actual: Value | None, expected: Value | None, ties: float = _TIES) -> float | None:
    if actual is None or expected is None:
        return None
    got, wanted = actual.data, expected.data
    steps = zip(got.shape, got.stride(), wanted.stride(), strict=False)
    if got.shape != wanted.shape or any(size > 1 and one != other for size, one, other in steps):
        return math.inf
    if not (error := accuracy.relative_error(got, wanted)):
        return 0.0 if expected.telling and wanted.numel() else None
    rounded = expected.converted and not wanted.is_floating_point()
    return None if rounded and (got != wanted).sum() <= ties * wanted.numel() else error
