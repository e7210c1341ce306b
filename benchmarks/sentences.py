"""Text for the benchmarks, drawn from a list of words."""

import random

_WORDS = """
    the of and to in that it with for as on was by at from but not they this which have were been
    city river winter garden market doctor station letter window engine harbour village evening
    library mountain question children government afternoon neighbour telescope orchestra recipe
    opened carried believed followed repaired measured promised wandered translated overlooked
    small early quiet bright heavy distant careful ordinary unfamiliar northern wooden expensive
    slowly never again together perhaps yesterday reluctantly seventeen photosynthesis zeppelins
"""


def sentences(count: int, seed: int) -> list[str]:
    """Most have 8 to 30 words and a few up to 100, as queries and passages do."""
    draw, words = random.Random(seed), _WORDS.split()
    lengths = (min(3 + int(draw.lognormvariate(2.5, 0.7)), 100) for _ in range(count))
    return [" ".join(draw.choices(words, k=length)).capitalize() + "." for length in lengths]
