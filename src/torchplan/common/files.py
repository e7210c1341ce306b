"""Writes text so that a crash loses nothing."""

import os
import shutil
import uuid
from pathlib import Path


def replace_atomically(path: Path, text: str) -> None:
    if path.exists() and not (path.is_file() or path.is_dir()):  # such as /dev/stdout
        path.write_text(text, encoding="utf-8")
        return
    target = path.resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("x", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
