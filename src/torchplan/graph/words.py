"""Writes the text that csrc/executor/words.h reads."""

import ast
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torchplan.graph.sizes import Size

_BITS, _HUGE = 53, sys.float_info.max


def text_of(value: Any) -> str:
    """A tuple is a struct, and a list is a list. What is optional is a list of one item or none."""
    return " ".join(_words(value))


def section(text: str) -> str:
    """What a reader can pass over."""
    return f"{len(text.split())} {text}"


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, tuple | list):
        yield from [str(len(value))] * isinstance(value, list)
        for item in value:
            yield from _words(item)
    elif isinstance(value, Size):
        yield f"${value.sizes.position(value)}"
    elif isinstance(value, float):
        fraction, exponent = math.frexp(min(max(value, -_HUGE), _HUGE))
        yield f"{int(fraction * 2**_BITS)}p{exponent - _BITS + _BITS * math.isinf(value)}"
    else:
        yield value if isinstance(value, str) else str(int(value))


class Formulas:
    """Translates Python on numbers. It raises ValueError for what the executor cannot compute."""

    def __init__(self, given: Sequence[str]) -> None:
        """`given` is how Python spells each of a call's numbers."""
        self._known = {name: f"${at}" for at, name in enumerate(given)}
        self._first, self._lines = len(given), dict[tuple[str, str, str], int]()

    def define(self, name: str, expression: str) -> None:
        self._known[name] = self.of(expression)

    def require(self, condition: str) -> None:
        self._line("require", self.of(condition))

    def of(self, expression: str) -> str:
        return self._word(ast.parse(expression, mode="eval").body)

    def text(self, results: Sequence[str] = ()) -> str:
        words = [*map(self.of, results)]
        return text_of(([*self._lines], words))

    def _line(self, name: str, one: str, other: str = "0") -> str:
        return f"${self._first + self._lines.setdefault((name, one, other), len(self._lines))}"

    def _folded(self, name: str, words: Sequence[str]) -> str:
        return functools.reduce(functools.partial(self._line, name), words)

    def _word(self, node: ast.AST) -> str:
        if known := self._known.get(ast.unparse(node)):
            return known
        match node:
            case ast.Constant(int() | float() as number):
                return text_of(number)
            case ast.UnaryOp(ast.USub(), operand):
                return self._line("sub", "0", self._word(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return self._line("eq", self._word(operand))
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Pow() as sign, right) | (
                ast.BinOp(left, ast.Div() | ast.FloorDiv() | ast.Mod() as sign, right)
            ):
                return self._line(type(sign).__name__.lower(), self._word(left), self._word(right))
            case ast.BoolOp(sign, values):
                return self._folded(
                    "min" if isinstance(sign, ast.And) else "max", [*map(self._word, values)]
                )
            case ast.Compare(left, signs, rights):
                words = [*map(self._word, (left, *rights))]
                return self._folded("min", [*map(self._comparison, signs, words, words[1:])])
            case ast.Call(function, [*arguments], []):
                name = ast.unparse(function).rpartition(".")[2].removeprefix("sym_")
                words = [*map(self._word, arguments)]
                if name in ("max", "min", "pow"):
                    return self._folded(name, words)
                if name in ("floor", "ceil", "trunc", "int"):
                    return self._line(name.replace("int", "trunc"), *words)
                if name == "float":
                    return words[0]
        raise ValueError(f"the executor cannot compute {ast.unparse(node)}")

    def _comparison(self, sign: ast.cmpop, left: str, right: str) -> str:
        if isinstance(sign, ast.Gt | ast.LtE):
            left, right = right, left
        word = self._line("eq" if isinstance(sign, ast.Eq | ast.NotEq) else "lt", left, right)
        return self._line("eq", word) if isinstance(sign, ast.NotEq | ast.LtE | ast.GtE) else word
