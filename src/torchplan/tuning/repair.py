"""Where stock PyTorch is itself wrong, the right outputs are those of stock with that mended."""

import warnings

from torchplan.attaching.transformers import BIAS
from torchplan.errors import FallbackWarning
from torchplan.nouns.choice import Choice
from torchplan.planning.constraints import name_layer
from torchplan.tuning.discovery import Discovery
from torchplan.tuning.racer import chosen_trial, trials_of
from torchplan.tuning.trial_runs import TrialRuns


def mend_expected(runs: TrialRuns, discovery: Discovery) -> None:
    """After the races. It also tells the user."""
    sites = [*discovery.usages]
    wrong = [it for it in sites if any(t.is_stock and t.status == "wrong" for t in trials_of(it))]
    faults = [
        f"In {name_layer(layer.name)}, stock PyTorch {trials_of((layer, problem))[0].reasons[0]}"
        + (
            f", so {chosen.name} runs."
            if chosen and not chosen.is_stock
            else ". All others are too."
        )
        for layer, problem in wrong
        for chosen in [chosen_trial((layer, problem))]
    ]
    faults += [
        f"In {name_layer(name)}, stock PyTorch is wrong: {BIAS}. Its plain path runs."
        for name, layer in runs.layers.items()
        if layer.plan.exact == BIAS
    ]
    if not faults:
        return
    more = f" The same in {len(faults) - 1} more." * (len(faults) > 1)
    warnings.warn(faults[0] + more, FallbackWarning, stacklevel=4)
    if discovery.expected is None:
        return
    choices = {site: site[0].plan.choices[site[1]] for site in sites}
    for (layer, problem), choice in choices.items():
        mends = (layer, problem) in wrong
        layer.plan.choices[problem] = Choice(choice.candidate) if mends else Choice()
    try:
        runs.install()
        discovery.expected = runs.run_all()
    finally:
        for (layer, problem), choice in choices.items():
            layer.plan.choices[problem] = choice
