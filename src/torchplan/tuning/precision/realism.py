"""Whether the examples can stand for a model's real inputs."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from torchplan.tuning.answers import Answers
from torchplan.tuning.examples import Example

FEWEST_INPUTS = 4
_FEWEST_NUMBERS, _FEWEST_IDS, _MOST_NUMBERS = 64, 9, 1 << 16
_CHANCE = 1.95  # Kolmogorov's statistic, times the root of the count, passes it once in 1,000


def count_inputs(examples: list[Example], answers: Iterable[Answers]) -> int:
    """An example counts for each entry of its batch, if its input and its output agree on that."""
    total = 0
    for example, each in zip(examples, answers, strict=True):
        given, made = (
            [len(it) for it in tensors if it.dim() > 1 and not it.is_nested]
            for tensors in (example.tensors(), each.tensors())
        )
        total += max(next((it for it in made if it in given or not given), 1), 1)
    return total


def _follows(values: Tensor, shares_below: Tensor) -> bool:
    ranks = torch.linspace(0, 1, len(values), dtype=torch.float64, device="cpu")
    step = 1 / len(values.unique())
    return float((shares_below - ranks).abs().max()) < _CHANCE / len(values) ** 0.5 + step


def looks_random(tensors: list[Tensor]) -> bool:
    """Whether together they are what `randn`, `rand` or `randint` would give."""
    values = torch.cat([it.detach().flatten()[:_MOST_NUMBERS].cpu().double() for it in tensors])
    if len(values) < _FEWEST_NUMBERS or len(values.unique()) < _FEWEST_IDS:
        return False
    standard = (values - values.mean()) / values.std()
    if not abs(float((standard[1:] * standard[:-1]).mean())) < 4 / len(values) ** 0.5:
        return False  # neighbours are alike, as in images, sound and positions
    values, standard = values.sort().values, standard.sort().values
    uniform = (values - values[0]) / (values[-1] - values[0])
    floats = tensors[0].is_floating_point()
    return _follows(values, uniform) or (floats and _follows(values, torch.special.ndtr(standard)))


def doubts(examples: list[Example], inputs: int) -> Iterator[str]:
    plain = ([t for t in it.tensors() if t.layout is torch.strided] for it in examples)
    tensors = [[t for t in each if not (t.is_nested or t.is_complex())] for each in plain]
    if any(looks_random([*same]) for same in zip(*tensors, strict=False)):
        yield "look like random numbers"
    if inputs < FEWEST_INPUTS:
        yield f"are too few to judge by ({inputs} input{'s' * (inputs > 1)})"
