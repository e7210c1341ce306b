"""The other calls that multiply rows by a matrix, read as a linear layer's."""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Product(NamedTuple):
    """Its parts are whatever stood for tensors in the call."""

    rows: Any
    matrix: Any
    bias: Any = None
    transposed: bool = True  # the matrix is [inputs][outputs], unlike a linear layer's weight


def _addmm(bias: Any, rows: Any, matrix: Any, /) -> Product:
    return Product(rows, matrix, bias)


def _matmul(rows: Any, matrix: Any, /) -> Product:
    return Product(rows, matrix)


def _einsum(equation: Any, rows: Any, matrix: Any, /) -> Product | None:
    terms = isinstance(equation, str) and re.fullmatch(
        r"((?:\.\.\.)?[a-zA-Z]*)([a-zA-Z]),([a-zA-Z][a-zA-Z])->\1([a-zA-Z])",
        equation.replace(" ", ""),
    )
    if not terms:
        return None
    outer, summed, axes, made = terms.groups()
    letters = outer.lstrip(".") + summed + made
    usual = len(set(letters)) == len(letters) and set(axes) == {summed, made}
    return Product(rows, matrix, None, axes[0] == summed) if usual else None


# By function, and by the name of a method as a graph has it.
SPELLINGS: dict[Any, Any] = {
    **dict.fromkeys((torch.addmm, Tensor.addmm, "addmm"), _addmm),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__, "matmul"), _matmul),
    **dict.fromkeys((torch.mm, Tensor.mm, "mm", operator.matmul), _matmul),
    torch.einsum: _einsum,
}


def product_in(
    function: Any, args: Any, kwargs: Any, shape_of: Callable[[Any], Any]
) -> Product | None:
    """`shape_of` gives None for what is no tensor. Whether the matrix is a weight is not asked."""
    try:
        product = SPELLINGS[function](*args, **kwargs)
    except TypeError:
        return None
    if product is None:
        return None
    rows, matrix, bias = map(shape_of, product[:3])
    if not rows or not matrix or len(matrix) != 2 or len(rows) < 2:
        return None
    outputs, inputs = matrix[:: -1 if product.transposed else 1]
    flat = len(rows) == 2 or getattr(function, "__name__", function) not in ("addmm", "mm")
    fits = flat and rows[-1] == inputs and (product.bias is None or bias == (outputs,))
    if function is torch.einsum:
        named = sum(map(str.isalpha, args[0].partition(",")[0]))
        fits = fits and (named <= len(rows) if "..." in args[0] else named == len(rows))
    return product if fits else None
