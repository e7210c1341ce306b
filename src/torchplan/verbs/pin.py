"""pin and require: the user's own word on some layers."""

import itertools
import warnings
from collections.abc import Container
from typing import Any

import msgspec
import torch
from torch import nn

from torchplan.attaching import installation
from torchplan.candidates import OPERATIONS, operation_of
from torchplan.errors import FallbackWarning, PlanWarning, RuleError, UsageError
from torchplan.native import private
from torchplan.nouns.choice import AUTO, EVERY_OP, Pin, with_pins
from torchplan.nouns.operation import FLOATS, Operation
from torchplan.nouns.problem import Direction, Problem
from torchplan.nouns.rules import Rules, overlay
from torchplan.plan import Plan
from torchplan.planning.constraints import Constraints, name_layer, pin_applies
from torchplan.planning.race import winner
from torchplan.runtime.layer import Layer
from torchplan.tuning import copies
from torchplan.verbs import arguments
from torchplan.verbs.plans import snapshot
from torchplan.verbs.uncalled_layers import borrowed_by


def pin(
    model: nn.Module,
    layers: arguments.Selection,
    candidate: str | None = None,
    *,
    forward: str | None = None,
    grad_input: str | None = None,
    grad_weight: str | None = None,
    op: str | None = None,
) -> Plan:
    """Makes some layers use a candidate, or the best member of a family. "auto" unpins.

    `candidate` binds every operation and direction that it implements, and the keywords bind one
    direction each. `op` narrows the pin to one operation ("conv2d") or kind ("conv"). A pin runs
    or raises: here if the module already shows that it cannot run, else at the call.
    """
    given: dict[Direction | None, str | None] = {
        None: candidate,
        "forward": forward,
        "grad_input": grad_input,
        "grad_weight": grad_weight,
    }
    names = {d: arguments.candidate_name(n, [AUTO]) for d, n in given.items() if n is not None}
    if not names:
        raise UsageError("Name a candidate to pin, such as 'winograd', or 'auto' to unpin.")
    ops = arguments.operation_names(op)
    each_op: list[str | None] = [*ops] if ops else [None]
    with installation.editing(model) as all_layers:
        chosen = _chosen_layers(model, layers, all_layers, ops)
        for direction, name in names.items():
            pins = [Pin(name, direction, each) for each in each_op]
            bound = False
            for layer, operations in chosen.items():
                applying = [each for each in pins if any(_binds(each, o) for o in operations)]
                layer.plan.pins = with_pins(layer.plan.pins, applying)
                bound = bound or bool(applying)
            if not bound and name != AUTO:
                raise _implements_nothing(name, direction, chosen)
        for layer in chosen:
            _check_module(layer)
            _choose_again(layer)
        if all_layers[""].settings.bound and any(
            Constraints(pin=it).lowers() for it in names.values()
        ):
            message = "max_error was measured without this pin, and may not hold. Tune again."
            warnings.warn(message, PlanWarning, stacklevel=2)
        if set(names.values()) != {AUTO}:
            _warn_if_borrowed(chosen, all_layers)
    copies.pass_plan_on(model)
    return snapshot(model)


def require(
    model: nn.Module,
    layers: arguments.Selection,
    *,
    deterministic: bool | None = None,
    max_workspace: int | str | None = None,
    tolerance: float | None = None,
    exclude: str | list[str] | tuple[str, ...] | None = None,
    op: str | None = None,
    flush_denormals: bool | None = None,
) -> Plan:
    """Sets rules for some layers, and leaves the choice open within them.

    The rules are those of `tune`, and take precedence over them. `exclude` bars families, and stock
    PyTorch where it would use one; an empty list lifts it. None keeps what is in force.
    """
    rules = arguments.rules_from(deterministic, max_workspace, tolerance, flush_denormals, exclude)
    ops = arguments.operation_names(op)
    with installation.editing(model) as all_layers:
        chosen = _chosen_layers(model, layers, all_layers, ops)
        _warn_if_borrowed(chosen, all_layers)
        for layer, operations in chosen.items():
            own = layer.plan.rules
            keys = [each.name for each in operations] if ops else [EVERY_OP, *own]
            if rules != Rules():
                own |= {key: overlay(own.get(key, Rules()), rules) for key in keys}
            _check_module(layer)
            _choose_again(layer)
    copies.pass_plan_on(model)
    return snapshot(model)


def _chosen_layers(
    model: nn.Module,
    selection: arguments.Selection,
    layers: installation.Layers,
    ops: list[str] | None,
) -> dict[Layer, list[Operation[Any]]]:
    """Those that can make a call, each with the operations that it can be of."""
    modules = arguments.select_layers(model, selection)
    if hidden := [name for name, module in modules.items() if private.is_compiled(module)]:
        message = (
            f"TorchScript or torch.compile runs {name_layer(hidden[0])}, out of the plan's reach."
        )
        warnings.warn(message, FallbackWarning, stacklevel=3)
    chosen = {
        layers[name]: [
            each for each in installation.operations_in(module) if not ops or each.name in ops
        ]
        for name, module in modules.items()
        if name in layers
    }
    if not any(chosen.values()):
        kinds = ", ".join(sorted({type(module).__name__ for module in modules.values()}))
        what = f"a {' or '.join(ops)} call" if ops else "a call that torchplan plans"
        raise UsageError(f"None of these layers ({kinds}) makes {what}.")
    return {layer: operations for layer, operations in chosen.items() if operations}


def _warn_if_borrowed(chosen: Container[Layer], layers: installation.Layers) -> None:
    for name, layer in layers.items():
        owner, _, attribute = name.rpartition(".")
        if name and layer in chosen and layers[owner] not in chosen:
            kind: Any = type(layers[owner].module())
            if attribute in borrowed_by(kind):
                message = (
                    f"This has no effect on {name_layer(name)}: {name_layer(owner)} "
                    f"({kind.__name__}) uses its weights without calling it, and so the call is "
                    "that layer's. Name that layer, with op= to narrow it."
                )
                warnings.warn(message, FallbackWarning, stacklevel=3)
                return


def _binds(pin: Pin, operation: Operation[Any]) -> bool:
    return any(pin_applies(pin, operation.name, direction) for direction in operation.directions)


def _implements_nothing(
    name: str, direction: Direction | None, chosen: dict[Layer, list[Operation[Any]]]
) -> RuleError:
    operations = {each.name: each for each in itertools.chain(*chosen.values())}
    families = sorted({c.family for each in operations.values() for c in each.candidates})
    its_own = [each.name for each in OPERATIONS.values() if _binds(Pin(name), each)]
    what = f"{direction} of " if direction else ""
    return RuleError(
        f"The pin {name!r} cannot run {what}{', '.join(operations)}: it implements "
        f"{', '.join(its_own)}. These would work: {', '.join(families)}."
    )


def _sketches(module: nn.Module, operation: Operation[Any]) -> list[Problem]:
    """On any device that the module may be called on, in any dtype that autocast may give."""
    weight = next(module.parameters(), None)
    if weight is None:
        devices, dtype = ["cpu", *["cuda"] * torch.cuda.is_available()], "float32"
    elif nn.parameter.is_lazy(weight) or weight.is_meta or weight.dtype not in FLOATS:
        return []
    else:
        devices, dtype = [weight.device.type], FLOATS[weight.dtype]
    dtypes = [dtype, "bfloat16", "float16"] if dtype == "float32" else [dtype]
    return [
        problem
        for device, dtype in itertools.product(devices, dtypes)
        for problem in operation.sketches(
            module, op=operation.name, direction="forward", device=device, dtype=dtype
        )
        if problem.is_valid()
    ]


def _check_module(layer: Layer) -> None:
    """Raises if the constraints leave no candidate whatever the input."""
    module = layer.module()
    operation = module is not None and operation_of(type(module))
    if module is None or not operation:
        return
    named = {pin.direction for pin in layer.plan.pins}
    sketches = _sketches(module, operation)
    for direction in (d for d in operation.directions if d == "forward" or d in named):
        refusal = None
        for problem in (sketch.towards(direction) for sketch in sketches):
            constraints = layer.constraints(problem)
            constraints = constraints._replace(
                rules=msgspec.structs.replace(constraints.rules, max_workspace=None)
            )
            trials = constraints.screen_all(problem)
            if any(it.status == "ok" for it in trials) or _needs_sizes(constraints.pin, problem):
                break
            where = f"{problem.op} {direction} in {name_layer(layer.name)}"
            refusal = refusal or constraints.impasse(where, problem, trials)
        else:
            if refusal:
                raise refusal


def _needs_sizes(pin: str | None, problem: Problem) -> bool:
    """Whether the pin names a member of a family that varies with them, and the family can run."""
    return pin is not None and any(
        it not in it.members(problem, pin) and not any(it.refusals(problem))
        for it in OPERATIONS[problem.op].candidates
        if pin != it.name and it.answers_to(pin)
    )


def _choose_again(layer: Layer) -> None:
    """Where tuning has timed the candidates, new pins and rules need no new timing."""
    for problem, (trials, tuned) in layer.races.items():
        constraints = layer.constraints(problem)
        allowed = {trial.name for trial in constraints.screen_all(problem) if trial.status == "ok"}
        tolerance = constraints.rules.tolerance
        entrants = [
            trial
            for trial in trials
            if trial.name in allowed and (tolerance is None or (trial.error or 0) <= tolerance)
        ]
        if any(trial.name == tuned.candidate for trial in entrants):
            layer.plan.choices[problem] = tuned
        elif best := winner(entrants):
            layer.plan.choices[problem] = tuned.with_candidate(best.name)
