"""Threads take turns at the Python that leads up to a native call.

Each torch call lets go of the GIL. Two threads that meet in a row of tiny ones hand it back and
forth, finish together, and so meet again in every request. One short wait puts them out of step.
Nothing depends on the lock for being right.
"""

import threading

_PATIENCE = 1e-3  # seconds

_lock = threading.Lock()


class _Turn(threading.local):
    lock: "threading.Lock | None" = None


_turn = _Turn()


def take() -> None:
    global _lock
    if _turn.lock is None:
        if (lock := _lock).acquire(timeout=_PATIENCE):
            _turn.lock = lock
        else:  # its holder is in a long call, or was left behind by a fork
            _lock = threading.Lock()


def end() -> None:
    if lock := _turn.lock:
        _turn.lock = None
        lock.release()
