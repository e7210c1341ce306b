"""The engines that PyTorch blocks as broken. It cannot be asked, so this restates its lists.

cpp/src/cudnn.cpp has the same. A test compares both with those inside the installed torch.
"""

import functools
import os
from pathlib import Path

import msgspec

from torchplan.errors import UsageError
from torchplan.native.cudnn import library

FILE = "CUDNN_ERRATA_JSON_FILE"
OPERATIONS = {"y": "ConvFwd", "x": "ConvBwdData", "w": "ConvBwdFilter"}  # by the result's role


class Rule(msgspec.Struct, frozen=True):
    """The first four fields are an errata file's. The end is not included, and -1 is none."""

    operation: str
    engine: int
    cudnn_version_start: int = 0
    cudnn_version_end: int = -1
    fault: str = f"{FILE} lists it"
    capability: tuple[int, int] | None = None
    rank: int | None = None


class _File(msgspec.Struct):
    rules: list[Rule]


_CORRUPTS, _WRONG = "it can write outside its memory", "it gives wrong numbers in 3-D"
BUILT_IN = (
    Rule("ConvFwd", 5, 9_23_01, 9_24_00, "it is not deterministic", (8, 6)),
    Rule("ConvFwd", 58, 9_23_00, -1, _CORRUPTS, (12, 0)),
    Rule("ConvBwdData", 63, 9_23_00, -1, _CORRUPTS, (12, 0)),
    Rule("ConvBwdFilter", 63, 9_23_00, -1, _CORRUPTS, (12, 0)),
    Rule("ConvFwd", 23, 9_08_00, 9_15_00, _WRONG, rank=3),
    Rule("ConvBwdData", 23, 8000, -1, _WRONG, rank=3),
)


@functools.cache
def _users_rules(path: str) -> list[Rule]:
    """A rule for some knobs or shapes is taken for the whole engine."""
    try:
        return msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=_File).rules
    except FileNotFoundError:  # which PyTorch passes over too
        return []
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise UsageError(
            f"{FILE} names {path!r}, which is not an errata file: {error}. Mend or unset it."
        ) from None


def fault(result: str, engine: int, rank: int, capability: tuple[int, int]) -> str:
    """Why an engine is blocked, or nothing."""
    path, version = os.environ.get(FILE), library.version_number()
    for rule in (*BUILT_IN, *(_users_rules(path) if path else ())):
        ended = 0 <= rule.cudnn_version_end <= version
        if (
            (rule.operation, rule.engine) == (OPERATIONS[result], engine)
            and rule.cudnn_version_start <= version
            and not ended
            and rule.capability in (None, capability)
            and rule.rank in (None, rank)
        ):
            return rule.fault
    return ""
