"""The timing store: one SQLite file that many processes share. Keys are text that callers make.

Every operation opens its own connection, so threads and forked children need no care.
"""

import contextlib
import json
import math
import os
import sqlite3
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from torchplan.errors import StoreError

VERSION = 1
MOST_BYTES = 64 << 20
_FILE = "timings.sqlite"
_APPLICATION = int.from_bytes(b"tpln", "big")
_PATIENCE = 10.0  # seconds to wait for another writer
_SCHEMA = """CREATE TABLE races (
    problem TEXT NOT NULL, conditions TEXT NOT NULL, context TEXT NOT NULL,
    seconds TEXT NOT NULL,  -- a JSON object, by candidate
    used INTEGER NOT NULL,  -- days since 1970
    PRIMARY KEY (problem, conditions, context))"""
_MATCH = "problem = ? AND conditions = ? AND context = ?"

Seconds = dict[str, float]


class Key(NamedTuple):
    """Each part is a JSON object."""

    problem: str
    conditions: str
    context: str


class DamagedStore(StoreError):
    pass


def default_path() -> Path:
    folder = os.environ.get("TORCHPLAN_CACHE", "").strip()
    return Path(os.path.expanduser(folder or platformdirs.user_cache_dir("torchplan"))) / _FILE


def _today() -> int:
    return int(time.time() // 86400)


def _decoded(text: object) -> Seconds:
    """Whatever is not a time is left out."""
    try:
        items = json.loads(text).items()  # type: ignore[arg-type]
        return {name: it for name, it in items if type(it) is float and math.isfinite(it)}
    except (ValueError, TypeError, AttributeError, RecursionError):
        return {}


class TimingStore:
    """Its methods raise StoreError, and leave the file as it was if they do."""

    def __init__(self, path: Path) -> None:
        self.path = path / _FILE if os.path.isdir(path) else path

    @contextlib.contextmanager
    def _transaction(self, writes: bool) -> Iterator[sqlite3.Connection | None]:
        """A reader gets None where nothing has been stored yet."""
        try:
            if writes:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            elif not self.path.exists():
                yield None
                return
            opened = sqlite3.connect(self.path, timeout=_PATIENCE, isolation_level=None)
            with contextlib.closing(opened) as database:
                database.execute("PRAGMA synchronous = NORMAL")
                database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield database if self._prepare(database, writes) else None
                database.execute("COMMIT")
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or str(error)
            damaged = type(error) is sqlite3.DatabaseError or cause.startswith(("no such", "Could"))
            kind = DamagedStore if damaged else StoreError
            verb = "write" if writes else "read"
            raise kind(f"Cannot {verb} the timing store {str(self.path)!r}: {cause}.") from error

    def _prepare(self, database: sqlite3.Connection, writes: bool) -> bool:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        (application,) = database.execute("PRAGMA application_id").fetchone()
        if version > VERSION:
            raise StoreError(
                f"The timing store {str(self.path)!r} has format version {version}, and this "
                f"release reads {VERSION}. Upgrade torchplan, or set TORCHPLAN_CACHE."
            )
        if application == _APPLICATION:
            return True
        if database.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise DamagedStore(f"{str(self.path)!r} is a database, but not a timing store.")
        if writes:
            database.execute(_SCHEMA)
            database.execute(f"PRAGMA application_id = {_APPLICATION}")
            database.execute(f"PRAGMA user_version = {VERSION}")
        return writes

    def get(self, key: Key) -> Seconds:
        with self._transaction(writes=False) as database:
            query = f"SELECT seconds, used FROM races WHERE {_MATCH}"
            row = database and database.execute(query, key).fetchone()
        if row and row[1] != _today():
            with contextlib.suppress(StoreError):  # a read-only store is as good for reading
                self.add([(key, {})])
        return _decoded(row[0]) if row else {}

    def keys_like(self, key: Key) -> list[Key]:
        """Those with the same problem."""
        with self._transaction(writes=False) as database:
            query = "SELECT problem, conditions, context FROM races WHERE problem = ?"
            return [Key(*row) for row in database.execute(query, key[:1])] if database else []

    def add(self, races: Iterable[tuple[Key, Seconds]], replace: bool = False) -> int:
        """Gives the number of new timings. Stored ones stay, so that tunings agree."""
        added = 0
        with self._transaction(writes=True) as database:
            assert database
            for key, seconds in races:
                row = database.execute(f"SELECT seconds FROM races WHERE {_MATCH}", key).fetchone()
                stored = _decoded(row[0]) if row and not replace else {}
                added += len(seconds.keys() - stored.keys())
                values = (*key, json.dumps(seconds | stored), _today())
                database.execute("REPLACE INTO races VALUES (?, ?, ?, ?, ?)", values)
                _shrink(database)
        return added

    def races(self) -> Iterator[tuple[Key, Seconds]]:
        with self._transaction(writes=False) as database:
            query = "SELECT problem, conditions, context, seconds FROM races"
            for *key, seconds in database.execute(query) if database else ():
                if all(isinstance(part, str) for part in key):
                    yield Key(*key), _decoded(seconds)

    def clear(self) -> None:
        try:
            for ending in ("", "-journal", ".damaged"):
                Path(f"{self.path}{ending}").unlink(missing_ok=True)
        except OSError as error:
            raise StoreError(f"Cannot clear {str(self.path)!r}: {error.strerror}.") from error

    def rebuild(self) -> None:
        """Replaces a damaged file by what can be read from it, and keeps the old one beside it."""
        saved: list[tuple[Key, Seconds]] = []
        fresh = TimingStore(self.path.with_name(f".{uuid.uuid4().hex}.tmp"))
        try:
            identity = self.path.stat().st_ino
            with contextlib.suppress(StoreError):
                saved.extend(self.races())
            fresh.add(saved)
            if self.path.stat().st_ino == identity:  # or another process has done it meanwhile
                self.path.replace(f"{self.path}.damaged")
                fresh.path.replace(self.path)
        except OSError as error:
            raise StoreError(f"Cannot repair {str(self.path)!r}: {error.strerror}.") from error
        finally:
            with contextlib.suppress(StoreError):
                fresh.clear()


def _shrink(database: sqlite3.Connection) -> None:
    """Near the limit, the quarter that has gone unused for longest makes room."""
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    if (pages - free) * size > 0.9 * MOST_BYTES:
        oldest = (
            "SELECT rowid FROM races ORDER BY used, rowid LIMIT (SELECT count() / 4 FROM races)"
        )
        database.execute(f"DELETE FROM races WHERE rowid IN ({oldest})")
