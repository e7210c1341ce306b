"""apply, plan_of, refresh and reset: putting a plan on a model, and reading it back."""

import hashlib
import os
import warnings

import msgspec
from torch import nn

from torchplan.attaching import installation, placing
from torchplan.attaching.attach import detach
from torchplan.candidates import candidates_for, is_known, known_names
from torchplan.candidates.quantized import INT16
from torchplan.common import accuracy
from torchplan.common.text import printable
from torchplan.common.units import format_shape
from torchplan.errors import FallbackWarning, PlanError, PlanWarning, UsageError, suggest
from torchplan.native import memory
from torchplan.nouns.candidate import STOCK, original_name
from torchplan.nouns.choice import (
    AUTO,
    EVERY_OP,
    Choice,
    Identity,
    LayerPlan,
    OnMiss,
    Placement,
    PlanData,
    Settings,
    with_pins,
)
from torchplan.nouns.machine import Machine
from torchplan.nouns.outcome import Outcome
from torchplan.nouns.problem import Problem
from torchplan.nouns.rules import Rules, overlay
from torchplan.placement import assignment, devices
from torchplan.placement.split import Split
from torchplan.plan import Plan, data_of
from torchplan.planning.constraints import Constraints, name_layer
from torchplan.runtime.layer import OTHER_WEIGHTS, Layer
from torchplan.tuning import copies
from torchplan.verbs import arguments


def plan_of(model: nn.Module) -> Plan:
    """The plan that the model follows now, with all that it has learnt since it was tuned."""
    return snapshot(model)


def snapshot(model: nn.Module, outcome: Outcome | None = None, split: Split | None = None) -> Plan:
    modules, layers = installation.named_layers(model), installation.layers_of(model)
    whole = {name: _with_own_rules(layer, layers[""].settings) for name, layer in layers.items()}
    plans = {name: plan for name, plan in whole.items() if plan}
    identities = {name: _identity(modules[name]) for name in plans}
    settings = msgspec.structs.replace(layers[""].settings, bound=layers[""].own_bound())
    data = PlanData(
        _type_name(model),
        _fingerprint(model),
        Machine.here(),
        settings,
        plans,
        identities,
        placing.placement_of(model),
    )
    return Plan(data, outcome, split)


def _with_own_rules(layer: Layer, overall: Settings) -> LayerPlan:
    """A part that was tuned by itself has rules that the whole model has not."""
    plan = layer.plan.copy()
    if layer.settings.rules != overall.rules:
        plan.rules[EVERY_OP] = overlay(layer.settings.rules, plan.rules.get(EVERY_OP, Rules()))
    return plan


def apply(
    model: nn.Module, plan_or_path: Plan | str | os.PathLike[str], on_miss: OnMiss | None = None
) -> Plan:
    """Makes the model follow a plan, without timing anything.

    The plan's choices replace the model's. Its pins and rules go on top of those in force. If
    it has a placement, the model is moved.
    """
    data = data_of(plan_or_path if isinstance(plan_or_path, Plan) else Plan.load(plan_or_path))
    with installation.editing(model) as layers:
        _check_fit(data, model)
        base = msgspec.structs.replace(data.settings, rules=layers[""].settings.rules)
        settings = arguments.updated_settings(base, data.settings.rules, on_miss, None)
        dropped: list[str] = []
        widened: list[str] = []
        for name, layer in layers.items():
            given = data.layers.get(name, LayerPlan())
            _check_names(name, given)
            choices = {}
            for problem, choice in given.choices.items():
                if Machine.here().kernels != "avx512":
                    choice = choice.with_candidate(original_name(choice.candidate))
                if choice.narrow and (reason := why_not_here(problem, Choice(choice.narrow))):
                    widened.append(f"{choice.narrow} {reason}")
                    choice = choice.narrowed(_more_precise(problem, choice))
                if reason := why_not_here(problem, choice):
                    dropped.append(f"{choice.candidate} in {name_layer(name)} ({reason})")
                else:
                    choices[problem] = choice
            rules = dict(layer.plan.rules)
            rules |= {op: overlay(rules.get(op, Rules()), new) for op, new in given.rules.items()}
            pins = with_pins(layer.plan.pins, given.pins)
            layer.plan = msgspec.structs.replace(given, choices=choices, pins=pins, rules=rules)
            layer.settings, layer.races = settings, {}
            layer.packed.clear()
        if dropped:
            _report_dropped(dropped, strict=settings.on_miss == "error")
        if data.placement:
            placing.move_to(model, layers, _placement_here(data.placement, model))
        _report_other_machine(data)
        _report_bound(model, layers, widened)
    copies.pass_plan_on(model)
    return plan_of(model)


def _more_precise(problem: Problem, choice: Choice) -> str:
    """int16 is, of all narrow candidates. Winograd's float32 is faster than that."""
    gains = "winograd" not in choice.candidate and not why_not_here(problem, Choice(INT16))
    return INT16 if gains else ""


def _report_bound(model: nn.Module, layers: installation.Layers, widened: list[str]) -> None:
    root = layers[""]
    root.metric, bound = None, root.settings.bound
    root.warned.discard(OTHER_WEIGHTS)
    if widened:
        warnings.warn(
            f"{'; '.join(dict.fromkeys(widened))}. More precise candidates take the place of "
            f"{len(widened)} of the plan's choices, so max_error holds. Tune here for more speed.",
            FallbackWarning,
            stacklevel=3,
        )
    if bound and bound.weights and bound.weights != accuracy.digest_of(model):
        warnings.warn(OTHER_WEIGHTS.format("this model"), PlanWarning, stacklevel=3)


def _report_other_machine(data: PlanData) -> None:
    """Pins and rules hold anywhere. Timings do not, unless a GPU did the work."""
    then, now = data.machine, Machine.here()
    changes = [
        f"{label} {printable(str(old))} (here {new})"
        for label, old, new in [
            ("a thread count of", then.threads, now.threads),
            ("the processor", then.cpu, now.cpu),
        ]
        if old != new
    ]
    problems = (problem for layer in data.layers.values() for problem in layer.choices)
    if changes and any(problem.device == "cpu" for problem in problems):
        warnings.warn(
            f"The plan was tuned for {' and '.join(changes)}, so its choices may be slower than "
            "stock PyTorch. Run torchplan.tune here.",
            PlanWarning,
            stacklevel=3,
        )


def _placement_here(given: Placement, model: nn.Module) -> Placement:
    """With this machine's names for the devices, and this model's ties."""
    try:
        named = [*given.devices, *filter(None, [given.output])]
        here = {each: str(devices.resolve(each)) for each in named}
        outline = assignment.Outline(model)
        found = assignment.by_mapping(outline, {n: here[it] for n, it in given.layers.items()})
    except UsageError as error:
        raise PlanError(
            f'The plan\'s placement cannot be used here. {error} Take "placement" out of the plan '
            "file, and place the model anew."
        ) from None
    order = [here[each] for each in given.devices]
    return assignment.placement_from(outline, found, order, given.output and here[given.output])


def refresh(model: nn.Module) -> None:
    """Drops the packed weights, so that the next call packs them from the weights as they are."""
    layers = installation.layers_of(model)
    for layer in layers.values():
        layer.packed.clear()
    layers[""].warn_of_other_weights()


def reset(model: nn.Module) -> None:
    """Makes the model stock again: no plan, and no trace in its pickles. No weight is moved."""
    installation.uninstall(model)
    for copy in copies.held_by(model):
        for module in copy.modules():
            detach(module)
    memory.release_scratch()


def _type_name(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("Parametrized").removeprefix("Lazy")


def _identity(module: nn.Module) -> Identity:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    known = weight is not None and not nn.parameter.is_lazy(weight)
    return Identity(
        _type_name(module), tuple(weight.shape) if weight is not None and known else None
    )


def _fingerprint(model: nn.Module) -> str:
    """Of the names of the modules that hold weights, which adding a dropout layer leaves alone."""
    names = [name for name, module in model.named_modules() if _identity(module).weight is not None]
    return hashlib.sha256("\0".join(names).encode(errors="replace")).hexdigest()[:16]


def _check_fit(data: PlanData, model: nn.Module) -> None:
    def describe(identity: Identity) -> str:
        weight = f" with a {format_shape(identity.weight)} weight" if identity.weight else ""
        return f"a {identity.type}{weight}"

    modules, cause = installation.named_layers(model), ""
    lazy = any(map(nn.parameter.is_lazy, model.parameters()))
    for name, planned in data.identities.items():
        if name not in modules:
            cause = f"it has a layer {name!r}, and this model has none.{suggest(name, modules)}"
            break
        actual = _identity(modules[name])
        weights = planned.weight and actual.weight and planned.weight != actual.weight
        if weights or planned.type not in ("", actual.type):
            cause = f"{name_layer(name)} is {describe(planned)} there, and {describe(actual)} here."
            break
    else:
        if data.fingerprint not in ("", _fingerprint(model)) and not lazy:
            cause = "the two do not have the same layers."
    if cause:
        raise PlanError(
            f"The plan was made for another model ({data.model}): {cause} "
            "Run torchplan.tune on this one."
        )


def _check_names(layer: str, plan: LayerPlan) -> None:
    named = [(choice.candidate, problem.op) for problem, choice in plan.choices.items()]
    for name, op in [
        *named,
        *((pin.candidate, pin.op) for pin in plan.pins if pin.candidate != AUTO),
    ]:
        if not is_known(name, op):
            raise PlanError(
                f"The plan names {name!r} in {name_layer(layer)}, and there is no such candidate"
                f"{f' for {op}' if op else ''}.{suggest(name, known_names(op))} "
                "A kernel of your own must be registered before the plan is applied."
            )


def why_not_here(problem: Problem, choice: Choice) -> str:
    if choice.candidate == STOCK:
        return ""
    family = candidates_for(problem, choice.candidate)
    trials = [Constraints().screen(candidate, problem) for candidate in family]
    if any(trial.status in ("ok", "barred") for trial in trials):
        return ""
    return "; ".join(trials[0].reasons) if trials else f"it has no {problem.direction}"


def _report_dropped(dropped: list[str], strict: bool) -> None:
    more = f", and {len(dropped) - 3} more" if len(dropped) > 3 else ""
    message = (
        f"{len(dropped)} of the plan's choices cannot run here: {', '.join(dropped[:3])}{more}."
    )
    if strict:
        raise PlanError(f"{message} Tune here, or apply with on_miss='nearest' to drop them.")
    warnings.warn(f"{message} They are dropped.", FallbackWarning, stacklevel=3)
