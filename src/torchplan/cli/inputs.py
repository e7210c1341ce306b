"""--input: shapes as people type them."""

import math
import re
from typing import NamedTuple

from torchplan.common.units import format_shape
from torchplan.errors import UsageError, suggest

FLOATS = ("float32", "float64", "float16", "bfloat16")
DTYPES = (*FLOATS, "int64", "int32", "bool")
MOST_ELEMENTS = 2**33
_MOST_CHARACTERS = 200

_FORM = re.compile(
    r"(?:(?P<name>[A-Za-z_]\w*)\s*=)?(?P<shape>[^:=]*)(?::(?P<dtype>.*))?", re.DOTALL
)


class Input(NamedTuple):
    name: str | None  # of a keyword argument
    shape: tuple[int, ...]
    dtype: str | None

    def __str__(self) -> str:
        return (
            f"{self.name}=" * bool(self.name)
            + format_shape(self.shape)
            + f":{self.dtype}" * bool(self.dtype)
        )


def parse_input(text: str) -> Input:
    """[NAME=]SHAPE[:DTYPE], where a shape is like 1x3x224x224 or (1, 3, 224, 224)."""
    match = _FORM.fullmatch(text.strip()) if len(text) <= _MOST_CHARACTERS else None
    inner = match["shape"].strip().strip("()[]").strip().removesuffix(",") if match else ""
    parts = re.split(r"\s*[xX\N{MULTIPLICATION SIGN},*]\s*|\s+", inner)
    if not (match and all(part.isascii() and part.isdigit() for part in parts)):
        raise UsageError(
            f"--input {text[:_MOST_CHARACTERS]!r} is not a shape. Write one like 1x3x224x224, or "
            "input_ids=1x128:int64 for a keyword argument with a dtype."
        )
    shape = tuple(map(int, parts))
    if not 0 < math.prod(shape) <= MOST_ELEMENTS:
        raise UsageError(
            f"--input {text!r} must have from 1 to 2^33 elements, got {math.prod(shape)}."
        )
    dtype = match["dtype"] and match["dtype"].strip().lower().removeprefix("torch.")
    if dtype is not None and dtype not in DTYPES:
        hint = suggest(dtype, DTYPES) or f" The dtypes are {', '.join(DTYPES)}."
        raise UsageError(f"--input {text!r} has the unknown dtype {dtype!r}.{hint}")
    return Input(match["name"], shape, dtype)
