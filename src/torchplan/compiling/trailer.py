"""The trailer at the end of a package: a checksum, and what its code needs of a processor.

It is the zip file's comment, so torch's loader passes over it. cpp/src/package.cpp reads it too.
"""

import json
import os
import platform
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from torchplan.errors import PlanError
from torchplan.native import system

_MARK = b"torchplan-seal "
_FORMAT = 2  # of the package. Release 0.1 wrote none
_LONGEST = 4096
_BLOCK = 1 << 20


def _checksum(file: IO[bytes], size: int) -> int:
    file.seek(0)
    checksum = 0
    for start in range(0, size, _BLOCK):
        checksum = zlib.crc32(file.read(min(_BLOCK, size - start)), checksum)
    return checksum


def add(path: Path, needs: Iterable[str]) -> None:
    """`path` is a zip file with no comment."""

    def trailer(checksum: int) -> bytes:
        facts = json.dumps(
            {"format": _FORMAT, "machine": platform.machine(), "needs": sorted(needs)}
        )
        return _MARK + f'{{"crc32": {checksum:10}, {facts[1:]}'.encode()

    with path.open("r+b") as file:
        size = file.seek(-2, os.SEEK_END) + 2
        file.write(len(trailer(0)).to_bytes(2, "little"))  # the comment's length
        file.write(trailer(_checksum(file, size)))


def check(package: Any, required: bool = False) -> None:
    """Takes a path or an open file. One with no trailer is left to torch, unless `required`."""
    if isinstance(package, str | os.PathLike) and Path(package).is_file():
        with Path(package).open("rb") as file:
            fault, name = _fault_in(file, required), f" {os.fspath(package)!r}"
    elif hasattr(package, "seekable") and package.seekable():
        position = package.tell()
        fault, name = _fault_in(package, required), ""
        package.seek(position)
    else:
        return
    if fault:
        raise PlanError(f"Cannot load the package{name}: {fault}.")


def _fault_in(file: IO[bytes], required: bool) -> str:
    start = file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST, 0))
    before, mark, text = file.read().rpartition(_MARK)
    if not mark:
        return "it is cut short, or torchplan.export did not write it" * required
    damaged = "it is damaged. Copy or export it again"
    try:
        trailer = json.loads(text)
        if trailer.get("format", 1) > _FORMAT:
            return "it is from a later torchplan. Upgrade, or export it again"
        checksum, machine, needs = (
            trailer["crc32"],
            str(trailer["machine"]),
            set(map(str, trailer["needs"])),
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        return damaged
    if checksum != _checksum(file, start + len(before)):
        return damaged
    lacking = (
        needs - (system.cpu_features() or needs) if machine == platform.machine() else {machine}
    )
    if not lacking:
        return ""
    return (
        f"it was built for instructions that this processor lacks: {' '.join(sorted(lacking))}. "
        "Export the model on a machine like this one"
    )
