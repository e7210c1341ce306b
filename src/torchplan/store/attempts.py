"""Notes of first launches, beside the timings. One that outlasts its process marks a fatal kernel.

A note is locked while its launch is under way, which tells it from one that was left behind. Where
the folder cannot be written, launches go ahead without notes.
"""

import contextlib
import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

_FOLDER = "attempts"


class Attempt:
    def __init__(self, store: Path, description: str) -> None:
        self._description, self._fatal = description, False
        name = hashlib.sha256(description.encode(errors="replace")).hexdigest()[:32]
        self._note = store.with_name(_FOLDER) / name

    @contextlib.contextmanager
    def under_way(self) -> Iterator[bool]:
        """Gives whether an earlier one was fatal. It waits for another process's to end."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self._note.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self._note.with_suffix(".lock")))
                self._fatal = self._note.exists()
                self._note.write_text(self._description, errors="replace")
                stack.callback(self._end)
            yield self._fatal

    def _end(self) -> None:
        if not self._fatal:
            self._note.unlink(missing_ok=True)

    def was_fatal(self) -> None:
        """For a process that lives on, without its device."""
        self._fatal = True


def clear(store: Path) -> None:
    shutil.rmtree(store.with_name(_FOLDER), ignore_errors=True)
