"""Why a tuning did less than its user may think."""

from torchplan.native import private
from torchplan.nouns.outcome import Loser
from torchplan.planning import race
from torchplan.planning.constraints import name_layer
from torchplan.tuning.discovery import Discovery
from torchplan.tuning.racer import Racer, trials_of
from torchplan.tuning.trial_runs import TrialRuns

_ON_A_COPY = (
    "Pass the copy itself to torchplan.tune. If the model keeps it in an attribute, it is enough "
    "to call the model once before tuning it, without max_memory."
)
_NO_CALL = (
    "Tuning saw no call that it can plan in {}, so nothing is faster there. It plans convolutions, "
    "linear layers, attention, recurrent layers, batch norm, pooling and interpolation. {}"
)


def copies_missed(runs: TrialRuns) -> list[str]:
    return [
        f"The example ran another copy of {name_layer(name)}, which gets no plan. {_ON_A_COPY}"
        for name in dict.fromkeys(runs.out_of_reach)
    ]


def unseen(runs: TrialRuns, discovery: Discovery) -> list[str]:
    """The work that tuning could not get at, and the way out."""
    pairs = zip(runs.examples, discovery.by_example, strict=True)
    idle = ", ".join(str(example) for example, usages in pairs if not usages)
    if runs.out_of_reach or not idle:
        return copies_missed(runs)
    if any(map(private.is_compiled, runs.model.modules())):
        way_out = "TorchScript and torch.compile hide those: tune the eager model first."
    else:
        way_out = f"The example must run such layers. Does it run a copy of the model? {_ON_A_COPY}"
    return [_NO_CALL.format(idle, way_out)]


def why_stock(discovery: Discovery, racer: Racer) -> str:
    if not discovery.usages:
        return "no call was seen that torchplan can plan"
    if racer.inaccurate:
        return "the whole model's results differed too much from stock's"
    if any(not it.is_stock for site in racer.raced if (it := race.winner(trials_of(site)))):
        return "the winners of the layers did not make the whole model faster"
    if unraced := len(discovery.usages.keys() - racer.raced):
        return f"the limits left {unraced} of {len(discovery.usages)} problems untimed"
    if best_loser(discovery):
        return "no candidate was clearly faster in any layer"
    return "every other candidate was unsupported, barred or wrong (explain says why)"


def best_loser(discovery: Discovery) -> Loser | None:
    """The candidate that took the least time for each second of stock's."""
    losers = [
        Loser(rival.name, site[0].name, rival.seconds, stock.seconds)
        for site in discovery.usages
        for stock in trials_of(site)[:1]
        for rival in trials_of(site)[1:]
        if stock.seconds and rival.seconds and rival.status in ("ok", "barred")
    ]
    return min(losers, key=lambda it: it.seconds / it.stock_seconds, default=None)
