"""Whether a plan still fits a machine, a torch and a model."""

import warnings
from typing import Any

import msgspec
from torch import nn

from torchplan.errors import Error, PlanWarning
from torchplan.explaining.recorder import MISS
from torchplan.nouns.choice import Choice
from torchplan.nouns.machine import Machine
from torchplan.plan import Plan, data_of
from torchplan.planning.constraints import name_layer
from torchplan.verbs.explain import explain
from torchplan.verbs.plans import apply, why_not_here


def misfits(plan: Plan, model: nn.Module | None, example: Any) -> list[str]:
    """Each in a sentence. The plan is applied to the model, and the example is run on it."""
    data = data_of(plan)
    then, now = (msgspec.structs.asdict(machine) for machine in (data.machine, Machine.here()))
    found = [
        f"The plan was tuned with {name} {then[name]}, and here it is {now[name]}."
        for name in now
        if then[name] != now[name]
    ]
    refused = [
        f"{candidate} cannot run {problem} in {name_layer(name)}: {reason}."
        for name, layer in data.layers.items()
        for problem, choice in layer.choices.items()
        for candidate in filter(None, (choice.candidate, choice.narrow))
        if (reason := why_not_here(problem, Choice(candidate)))
    ]
    if model is None or refused:
        return found + refused
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PlanWarning)  # it is in the list already
            apply(model, plan)
        rows = explain(model, example, advice=False).to_dict()["rows"] if example else []
    except Error as error:
        return [*found, str(error)]
    for row in rows:
        where = f"{row['op']} {row['direction']} {row['problem']} in {name_layer(row['layer'])}"
        found += [f"The plan has no choice for {where}."] * (MISS in row["note"])
        wrong = (each for each in row["candidates"] if each["status"] in ("wrong", "failed"))
        found += [f"{each['name']} {each['reasons'][0]} on {where}." for each in wrong]
    return found
