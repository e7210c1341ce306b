"""What each layer's rounding does to the model's output.

One pass gives every candidate's error in its own layer. A small error reaches the output in
proportion, so one candidate in each layer is then enough to find the factor for all.
"""

import contextlib
import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator

from torch import Tensor

from torchplan.planning.frontier import Option
from torchplan.tuning.examples import Example
from torchplan.tuning.first_pass import CallSite
from torchplan.tuning.precision.probe import Enough, Probe, squared_error
from torchplan.tuning.trial_runs import TrialRuns

_SURVEYED, _MOST_REPEATS = 2, 4  # examples
_TELLING = 1e-6  # a squared error that is far above float32's, and still acts in proportion


def _signal(runs: TrialRuns, probe: Probe, example: Example) -> list[Tensor]:
    """The outputs that are floats. Tokens and labels have the last layer's result for them."""
    probe.begin(example)
    with contextlib.suppress(Enough):
        if floats := runs.run(example)[1].floats():
            return floats
    return [] if probe.last_result is None else [probe.last_result]


def options_for(
    runs: TrialRuns,
    probe: Probe,
    examples: list[Example],
    savings: dict[CallSite, dict[str, float]],
    seconds: float,
) -> dict[CallSite, list[Option]]:
    """Where `seconds` do not allow a run for each layer, neighbours share one."""
    discrete = []
    for example in examples:
        times = Counter(unit for reached in probe.reached.values() for unit in reached)
        probe.first_passes = {unit for unit in savings if times[unit] < _SURVEYED}
        probe.begin(example)
        discrete.append(not runs.run(example)[1].floats())
    probe.first_passes, probe.stops_at_last = (), all(discrete)
    local = {
        unit: fit
        for unit, errors in probe.local.items()
        if (fit := {name: it for name, it in errors.items() if it < math.inf})
    }
    expected = [_signal(runs, probe, it) for it in examples]
    started = time.perf_counter()
    _signal(runs, probe, examples[0])
    count = 2 ** int(math.log2(max(seconds / (time.perf_counter() - started), 1)))
    size = max(-(-len(local) // count), 1)
    repeats = max(min(count // max(len(local), 1), len(examples), _MOST_REPEATS), 1)

    options, turns = {}, itertools.cycle(zip(examples, expected, strict=True))
    for group in _groups(probe, examples, [*local], size):
        probe.narrow = {unit: _most_telling(local[unit]) for unit in group}
        tried = itertools.islice((it for it in turns if group[0] in probe.reached[it[0]]), repeats)
        effect = sum(squared_error(_signal(runs, probe, it), wanted) for it, wanted in tried)
        cause = sum(local[unit][name] for unit, name in probe.narrow.items())
        factor = effect / repeats / cause if cause else 0.0
        for unit in group:
            # What these outputs do not show, others may: such a layer gets its most precise.
            errors = sorted(local[unit].items(), key=lambda it: it[1])[: None if effect else 1]
            options[unit] = [Option(name, savings[unit][name], factor * it) for name, it in errors]
    probe.narrow, probe.stops_at_last = {}, False
    return options


def _groups(
    probe: Probe, examples: list[Example], units: list[CallSite], size: int
) -> Iterator[list[CallSite]]:
    """Of neighbours that the same examples reach."""
    for _, run in itertools.groupby(
        units, lambda unit: [unit in probe.reached[it] for it in examples]
    ):
        alike = [*run]
        yield from (alike[at : at + size] for at in range(0, len(alike), size))


def _most_telling(errors: dict[str, float]) -> str:
    return min(errors, key=lambda name: abs(math.log(errors[name] / _TELLING + 1e-30)))
