"""Sizes that differ between calls, so that one program serves them all.

A Size is a Python expression of a segment's inputs. It stands in for an int while a program is
made, and whatever is decided by its value becomes a condition. A later call evaluates the
expressions and the conditions, which takes microseconds.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

Dim = Any  # an int or a Size
Dims = tuple[Dim, ...]
Evaluate = Callable[[Sequence[Any]], list[int] | None]

_FIRST_CODE = -(1 << 62)
_APART = 192  # a multiple of the usual strides, so that sizes that are rounded by those stay equal


def _arithmetic(sign: str, neutral: int | None, mirrored: bool = False) -> Any:
    def apply(self: "Size", other: Dim) -> Dim:
        if type(other) is int and other == neutral:
            return self
        if type(other) is int and other == 0 and sign == "*":
            return 0
        left, right = (other, self) if mirrored else (self, other)
        return self.sizes.of(f"({left}) {sign} ({right})")

    return apply


def _comparison(sign: str, compare: Callable[[Any, Any], bool]) -> Any:
    def apply(self: "Size", other: Dim) -> bool:
        holds = compare(self.now, now(other))
        self.sizes.require(f"{self} {sign} {other}" if holds else f"not {self} {sign} {other}")
        return holds

    return apply


class Size:
    """`now` is its value in the call that the program is made for, and `other` in an imagined one.

    Two sizes are equal only if they are so in both: a length of 12 is not the number of heads. So
    code must be right, if slower, when it takes equal sizes for different ones.
    """

    def __init__(self, sizes: "Sizes", name: str, now: int, other: int) -> None:
        self.sizes, self._name, self.now, self.other = sizes, name, now, other

    __add__ = __radd__ = _arithmetic("+", 0)
    __mul__ = __rmul__ = _arithmetic("*", 1)
    __sub__, __rsub__ = _arithmetic("-", 0), _arithmetic("-", None, mirrored=True)
    __floordiv__, __rfloordiv__ = _arithmetic("//", 1), _arithmetic("//", None, mirrored=True)
    __mod__ = _arithmetic("%", None)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> Dim:
        return 0 - self

    def __eq__(self, that: object) -> bool:
        both = (that.now, that.other) if isinstance(that, Size) else (that, that)
        equal = (self.now, self.other) == both
        if equal and that is not self:
            self.sizes.require(f"{self} == {that}")
        return equal

    def __hash__(self) -> int:
        return hash(self.now)

    def __bool__(self) -> bool:
        self.sizes.require(f"{self} != 0" if self.now else f"{self} == 0")
        return bool(self.now)

    def __index__(self) -> int:
        """Code that needs a plain number gets one, and the program is then for that alone."""
        self.sizes.require(f"{self} == {self.now}")
        if self.now > 1:
            self.sizes.fixed_by.add(self.sizes.user)
        return self.now

    def __repr__(self) -> str:
        return self._name


def _mapped(function: Callable[[Size], Any], value: Any) -> Any:
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_mapped(function, it) for it in value)
    if isinstance(value, slice):
        return slice(*_mapped(function, (value.start, value.stop, value.step)))
    return function(value) if isinstance(value, Size) else value


def now(value: Any) -> Any:
    """With no condition: for reports, and for choices that any answer leaves right."""
    return _mapped(operator.attrgetter("now"), value)


def fixed(value: Any) -> Any:
    return _mapped(operator.index, value)


def computed(expression: str, value: Dim) -> Dim:
    """Any Python of one size, which stands in it as {}."""
    text = expression.format(value)
    return value.sizes.of(text) if isinstance(value, Size) else eval(text)


def largest(values: Sequence[Dim]) -> Dim:
    """With no condition on which it is."""
    distinct = {str(it): it for it in values}
    varying = next((it for it in values if isinstance(it, Size)), None)
    if varying is None or len(distinct) == 1:
        return max(distinct.values())
    return varying.sizes.of(f"max({', '.join(distinct)})")


class Sizes:
    """Those of one program. Expressions may read `given`, which describes a call's inputs."""

    def __init__(self) -> None:
        self._scopes: list[dict[str, Any]] = [{"math": math}, {"math": math}]
        self._known: dict[str, Size] = {}
        self.definitions: dict[str, str] = {}
        self.conditions: dict[str, None] = {}
        self.user: Any = None  # the node that they are now being used for
        self.fixed_by: set[Any] = set()  # those that needed a plain number
        self._encoded: dict[str, int] = {}  # positions, by name
        self._shifts: dict[int, int] = {}
        self._compiled = False

    def symbol(self, name: str, source: str, value: int) -> Size:
        """Symbols that are equal now are taken to stay so, where that helps."""
        shift = self._shifts.setdefault(value, _APART * (len(self._shifts) + 1))
        self._known[name] = self._define(name, source, value, value + shift)
        return self._known[name]

    def of(self, expression: Any) -> Any:
        """From Facts.sizes, or from arithmetic."""
        if not isinstance(expression, str):
            return tuple(map(self.of, expression)) if isinstance(expression, tuple) else expression
        if expression not in self._known:
            code = compile(expression, "<size>", "eval")
            values = [eval(code, scope) for scope in self._scopes]
            self._known[expression] = self._define(f"e{len(self._known)}", expression, *values)
        return self._known[expression]

    def _define(self, name: str, source: str, *values: int) -> Size:
        self.definitions[name] = source
        for scope, value in zip(self._scopes, values, strict=True):
            scope[name] = value
        return Size(self, name, *values)

    def require(self, condition: str) -> None:
        assert not self._compiled, "a condition came too late"
        self.conditions[condition] = None

    def position(self, size: Size) -> int:
        """Among the numbers that a call's program is given."""
        return self._encoded.setdefault(str(size), len(self._encoded))

    def encoded(self, value: Any) -> Any:
        """With a code in the place of each size, which `decoded` understands."""
        return _mapped(lambda size: _FIRST_CODE + self.position(size), value)

    def names(self) -> list[str]:
        """Of the encoded sizes."""
        return [*self._encoded]

    def values(self) -> list[int]:
        """Of the encoded sizes, now."""
        return [self._scopes[0][name] for name in self._encoded]

    def compiled(self) -> Evaluate:
        """A function of `given`: the encoded sizes, or None if a condition fails."""
        self._compiled = True
        test = " and ".join(f"({it})" for it in self.conditions) or "True"
        last = f"return [{', '.join(self._encoded)}] if {test} else None"
        body = "\n ".join([*(f"{name} = {it}" for name, it in self.definitions.items()), last])
        scope: dict[str, Any] = {"math": math}
        exec(f"def evaluate(given):\n {body}", scope)
        return scope.pop("evaluate")


def decoded(codes: Sequence[int], values: list[int]) -> tuple[int, ...]:
    return tuple([it if it > _FIRST_CODE // 2 else values[it - _FIRST_CODE] for it in codes])
