"""Plain-text tables, safe to print whatever the names in them hold."""

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """With control characters and the like spelt out, so that a terminal does not obey them."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def layer_label(name: str) -> str:
    return printable(name) or "(model)"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def some(names: Iterable[str]) -> str:
    """The first three that differ, and how many more there are."""
    distinct = [*dict.fromkeys(names)]
    more = f" and {len(distinct) - 3} more" if len(distinct) > 3 else ""
    return ", ".join(map(layer_label, distinct[:3])) + more


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
