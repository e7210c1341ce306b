"""The operator `admit`, which every input of a package goes through first.

AOTInductor takes sizes, strides and dtypes on trust, and would read past a smaller input.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from torchplan.common.shapes import Shape
from torchplan.common.units import format_shape
from torchplan.errors import PlanError, RuleError, UsageError
from torchplan.native import extension

FORMAT = 2


class Input(msgspec.Struct, frozen=True):
    dtype: str
    device: str
    order: Shape  # of the axes in memory, the outermost first
    copied: bool = True  # or else its readers check it too, and wait for an empty tensor


class Inputs(msgspec.Struct, frozen=True):
    """For all inputs. The formulas are csrc/executor/words.h's, and are given all their sizes."""

    format: int
    inputs: list[Input]
    formulas: str = "0 0"
    described: str = ""

    def text(self) -> str:
        return msgspec.json.encode(self).decode()


class _Fixed(msgspec.Struct, frozen=True):
    """Format 1 has these for each input."""

    sizes: Shape
    strides: Shape
    dtype: str
    device: str


def kind_of(tensor: Tensor) -> tuple[str, str]:
    return str(tensor.dtype).removeprefix("torch."), tensor.device.type


def describe(kinds: Sequence[tuple[str, str, Any]]) -> str:
    return " and ".join(
        f"a{'n' * (dtype[0] == 'i')} {dtype} input of the sizes {format_shape(sizes)} on {device}"
        for dtype, device, sizes in kinds
    )


def _refusal(wanted: str, tensors: Sequence[Tensor]) -> UsageError:
    got = describe([(*kind_of(it), it.shape) for it in tensors])
    return UsageError(
        f"The package was exported for {wanted}, and got {got}. Export the model with an example "
        "like this input, or with `dynamic` axes."
    )


@functools.lru_cache(maxsize=1024)
def _parse(text: str, kind: Any) -> Any:
    if msgspec.json.decode(text)["format"] > FORMAT:
        raise PlanError("The package is from a later torchplan. Upgrade, or export it again.")
    return msgspec.json.decode(text, type=kind)


@functools.lru_cache(maxsize=1024)
def _takes(text: str, *given: tuple[str, str, Shape]) -> bool:
    expected = _parse(text, Inputs)
    if [(*it[:2], len(it[2])) for it in given] != [
        (it.dtype, it.device, len(it.order)) for it in expected.inputs
    ]:
        return False
    if extension.core is None:
        raise RuleError(f"The package cannot run: {extension.missing}.")
    sizes = [size for *_, shape in given for size in shape]
    return extension.core.Words(expected.formulas).evaluate(sizes) is not None


def takes(text: str, tensors: Iterable[Tensor]) -> bool:
    return _takes(text, *((*kind_of(it), it.shape) for it in tensors))


def admit_all(tensors: list[Tensor], text: str) -> list[Tensor]:
    if not takes(text, tensors):
        raise _refusal(_parse(text, Inputs).described, tensors)
    copies = zip(fake_admit_all(tensors, text), tensors, strict=True)
    return [copy.copy_(it.detach()) if copy.numel() else copy for copy, it in copies]


def fake_admit_all(tensors: list[Tensor], text: str) -> list[Tensor]:
    return [
        torch.empty_permuted(it.shape, own.order, dtype=it.dtype, device=it.device)
        if own.copied
        else it.new_empty(0)
        for it, own in zip(tensors, _parse(text, Inputs).inputs, strict=True)
    ]


def admit(tensor: Tensor, text: str) -> Tensor:
    expected = _parse(text, _Fixed)
    if (*kind_of(tensor), tensor.shape) != (
        wanted := (expected.dtype, expected.device, expected.sizes)
    ):
        raise _refusal(describe([wanted]), [tensor])
    return fake_admit(tensor, text).copy_(tensor.detach())


def fake_admit(tensor: Tensor, text: str) -> Tensor:
    expected = _parse(text, _Fixed)
    return tensor.new_empty_strided(expected.sizes, expected.strides)
