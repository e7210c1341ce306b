"""Gives each buffer a place in one arena, so that no two that are alive together overlap."""

from collections.abc import Iterable, Mapping

_LINE = 16  # floats


def offsets(floats: Mapping[int, int], uses: Iterable[Iterable[int]]) -> tuple[dict[int, int], int]:
    """Where each buffer starts, and the arena's size. `uses` has each instruction's buffers.

    The largest goes first, to the lowest gap that it fits, as in XNNPACK's planner.
    """
    lives: dict[int, tuple[int, int]] = {}
    for step, buffers in enumerate(uses):
        for buffer in floats.keys() & buffers:
            lives[buffer] = lives.get(buffer, (step,))[0], step
    placed: dict[int, tuple[int, int]] = {}
    for buffer in sorted(lives, key=lambda it: (-floats[it], it)):
        (born, dies), size, start = lives[buffer], -(-floats[buffer] // _LINE) * _LINE, 0
        alive = (at for it, at in placed.items() if lives[it][0] <= dies and born <= lives[it][1])
        for begin, end in sorted(alive):
            if start + size <= begin:
                break
            start = max(start, end)
        placed[buffer] = start, start + size
    size = max((end for _, end in placed.values()), default=0)
    return {buffer: start for buffer, (start, _) in placed.items()}, size
