"""What a self-test finds, in a form that can be attached to a bug report."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal

import msgspec

Status = Literal["passed", "failed", "skipped"]

_FOLDERS = re.compile(r"(?<![\w.])(?:[A-Za-z]:\\|~?/)(?:[^/\\\n'\":]*[/\\])+")


class Result(msgspec.Struct, frozen=True, omit_defaults=True):
    device: str
    subject: str  # a family of candidates, or a check of the whole
    status: Status
    what: str = ""  # the candidate and its problem, or a part of the check
    detail: str = ""  # why it failed or was skipped
    error: float | None = None  # against float64, as a share of the largest output


def without_paths(text: str) -> str:
    """Of a file, only the name stays."""
    return _FOLDERS.sub(".../", text)


def verdict(results: Iterable[Result]) -> tuple[Status, Counter[str]]:
    """What ran nothing has not passed."""
    counts = Counter[str](it.status for it in results)
    return "failed" if counts["failed"] else "passed" if counts["passed"] else "skipped", counts
