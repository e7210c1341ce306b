"""Who takes over when a plan meets a far other size.

On a few tiles the time goes to reading the filters, and on many to the products. So what won on one
side of that line loses on the other.
"""

import math
from collections.abc import Iterator

from torchplan.candidates.conv.native import geometry_of
from torchplan.candidates.conv.problem import ConvProblem
from torchplan.candidates.conv.winograd import count_tiles
from torchplan.nouns.candidate import original_name

# Tiles of 4x4 outputs.
_ENOUGH_TILES = 24  # for F(4,3) to beat whatever reads smaller filters
_FEW_TILES = 96  # a race on no more says little about a large image
_VERY_MANY_TILES = 512  # for F(6,3) to beat F(4,3)
_WIDE, _DEEP = 64, 128  # channels
_WINOGRAD_TILES = {"winograd.f2": 2, "winograd.f4": 4, "winograd.f6": 6}
_SPECIAL = ("winograd.strided", "winograd.five")


def successors(winner: str, tuned: ConvProblem, problem: ConvProblem) -> Iterator[str]:
    """The best first. Tiles grow by one step at most, and rounding errors with them."""
    geometry, kind = geometry_of(problem), original_name(winner).rpartition(".")[0]
    tiles, had = count_tiles(geometry, 4), count_tiles(geometry_of(tuned), 4)
    tile = _WINOGRAD_TILES.get(kind)
    if had <= _FEW_TILES and tiles > max(had, _ENOUGH_TILES):
        schedule = "shared" if geometry.in_channels > _DEEP else "small"
        wide = min(geometry.in_channels, geometry.out_channels) >= _WIDE
        if tile:
            larger = tile == 6 or (tile == 4 and tiles > _VERY_MANY_TILES)
            yield f"winograd.f{6 if larger else 4}.{schedule}"
        elif kind in _SPECIAL:
            yield f"{kind}.small"
        elif wide and kind in ("direct", "onednn"):
            yield f"winograd.f4.{schedule}"
            yield from (f"{special}.small" for special in _SPECIAL)
    elif tile and tiles <= _FEW_TILES < had:
        yield f"winograd.f{min(tile, 4 if tiles >= 4 else 2)}.shared"
    # Threads should share whichever is smaller: the input, or the weights.
    if winner.endswith(".channels") and math.prod(problem.input) > math.prod(problem.weight):
        yield f"{kind}.pixels"
