"""Everything that torchplan raises or warns."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that torchplan raises."""


class UsageError(Error, ValueError):
    """An argument makes no sense."""


class ExampleError(Error):
    """The model rejects an example."""


class PlanError(Error):
    """A plan cannot be read or written, or does not fit the model."""


class RuleError(Error):
    """A pin cannot run, or the rules leave no candidate."""


class StoreError(Error):
    """The timing store cannot be read or written. Only the cache command raises it."""


class StoreWarning(UserWarning):
    """Tuning goes on without the timing store, or with a repaired one."""


class FallbackWarning(UserWarning):
    """Something other than the planned or pinned candidate ran."""


class PlanWarning(UserWarning):
    """The plan may not make the model any faster, or max_error may not hold."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a complaint about `word`, or nothing if no name is close."""
    close = difflib.get_close_matches(word, set(known), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def summarize(error: BaseException) -> str:
    """Somebody else's exception in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
