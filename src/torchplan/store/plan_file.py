"""The plan file, as docs/plan-format.md describes it."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from torchplan.candidates import NARROW, OPERATIONS
from torchplan.common import files
from torchplan.common.units import format_size
from torchplan.errors import PlanError, suggest
from torchplan.native.pointwise import is_chain
from torchplan.nouns.choice import (
    EVERY_OP,
    Choice,
    Identity,
    LayerPlan,
    Pin,
    Placement,
    PlanData,
    Settings,
)
from torchplan.nouns.machine import Machine
from torchplan.nouns.operation import FLOATS
from torchplan.nouns.problem import Problem
from torchplan.nouns.rules import Rules

FORMAT = "torchplan-plan"
VERSION = 2  # with max_error. A plan without it is written as version 1, which release 0.1 reads
MOST_BYTES = 32 << 20
MOST_DEPTH = 16

_T = TypeVar("_T")


class _Choice(msgspec.Struct, forbid_unknown_fields=True):
    candidate: str
    problem: dict[str, Any]
    hold: bool = False
    fuse: tuple[str, ...] = ()
    narrow: str = ""


class _Layer(msgspec.Struct, forbid_unknown_fields=True):
    type: str = ""
    weight: tuple[int, ...] | None = None
    pins: tuple[Pin, ...] = ()
    rules: dict[str, Rules] = {}
    choices: tuple[_Choice, ...] = ()
    uncaptured: str = ""
    exact: str = ""
    error_share: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    weights: str = ""


class _File(msgspec.Struct, forbid_unknown_fields=True):
    format: str
    version: int
    machine: Machine
    model: str = ""
    fingerprint: str = ""
    settings: Settings = Settings()
    placement: Placement | None = None
    layers: dict[str, dict[str, Any]] = {}


def normal_name(name: str) -> str:
    """A candidate's name as it is written in the registry."""
    return "".join(name.split()).lower()


def natural_order(name: str) -> list[tuple[str, int, str]]:
    """Sorts "layer.2" before "layer.10"."""
    return [(text, len(digits), digits) for text, digits in re.findall(r"(\D*)(\d*)", name)]


def dumps(plan: PlanData) -> str:
    """One line for each choice, in a fixed order, so that a diff shows what changed."""

    def line(value: Any) -> str:
        return json.dumps(msgspec.to_builtins(value), sort_keys=True)

    def block(brackets: str, lines: list[str], depth: int) -> str:
        inner = ",\n".join("  " * (depth + 1) + each for each in lines)
        return f"{brackets[0]}\n{inner}\n{'  ' * depth}{brackets[1]}" if lines else brackets

    def layer(name: str) -> str:
        own, identity = plan.layers[name], plan.identities[name]
        choices = sorted(own.choices.items(), key=lambda item: natural_order(line(item[0])))
        entries = [
            {key: value for key, value in msgspec.structs.asdict(choice).items() if value}
            | {"problem": problem}
            for problem, choice in choices
        ]
        fields = [f'"choices": {block("[]", [*map(line, entries)], 3)}'] if entries else []
        rest = {
            "error_share": own.error_share,
            "exact": own.exact,
            "pins": own.pins,
            "rules": own.rules,
            "type": identity.type,
            "uncaptured": own.uncaptured,
            "weight": identity.weight,
            "weights": own.weights,
        }
        fields += [f'"{key}": {line(value)}' for key, value in rest.items() if value]
        return f"{line(name)}: {block('{}', fields, 2)}"

    def placement(given: Placement) -> str:
        names = sorted(given.layers, key=natural_order)
        devices = block("{}", [f"{line(name)}: {line(given.layers[name])}" for name in names], 2)
        fields = [f'"devices": {line(given.devices)}', f'"layers": {devices}']
        return block("{}", fields + [f'"output": {line(given.output)}'] * bool(given.output), 1)

    settings = msgspec.structs.asdict(plan.settings)
    if plan.settings.capture:
        del settings["capture"]
    if plan.settings.bound is None:
        del settings["bound"]
    narrows = plan.settings.bound or any(it.narrows() for it in plan.layers.values())
    layers = block("{}", [layer(name) for name in sorted(plan.layers, key=natural_order)], 1)
    fields = {
        "fingerprint": line(plan.fingerprint),
        "format": line(FORMAT),
        "layers": layers,
        "machine": line(plan.machine),
        "model": line(plan.model),
        **({"placement": placement(plan.placement)} if plan.placement else {}),
        "settings": line(settings),
        "version": line(VERSION if narrows else 1),
    }
    return block("{}", [f'"{key}": {text}' for key, text in fields.items()], 0) + "\n"


def save(plan: PlanData, path: Path) -> None:
    try:
        files.replace_atomically(path, dumps(plan))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PlanError(f"Cannot write the plan to {str(path)!r}: {cause}.") from error


def load(path: Path) -> PlanData:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PlanError(f"Cannot read the plan {str(path)!r}: {cause}.") from error
    try:
        if len(data) > MOST_BYTES:
            raise PlanError(f"it is larger than the limit of {format_size(MOST_BYTES)}")
        return _plan_from(_parse(data))
    except PlanError as error:
        cause = str(error) if str(error).endswith("?") else f"{error}."
        raise PlanError(f"Cannot load the plan {str(path)!r}: {cause}") from None


def _parse(data: bytes) -> Any:
    def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise PlanError(f"the key {key!r} appears twice in one object")
            found[key] = value
        return found

    def no_constant(word: str) -> None:
        raise PlanError(f"{word} is not a JSON number")

    too_deep = PlanError(f"it is nested deeper than the limit of {MOST_DEPTH} levels")
    try:
        text = data.decode(json.detect_encoding(data))
        if not text.strip():
            raise PlanError("the file is empty")
        tree = json.loads(text, object_pairs_hook=no_repeats, parse_constant=no_constant)
    except UnicodeDecodeError as error:
        raise PlanError(f"it is not text (byte {error.start})") from None
    except json.JSONDecodeError as error:
        conflict = text.startswith(("<<<<<<<", "======="), error.pos)
        cause = "an unresolved merge conflict" if conflict else f"not JSON: {error.msg}"
        raise PlanError(f"line {error.lineno}, column {error.colno} is {cause}") from None
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise PlanError("it holds a number with thousands of digits") from None
    level = [tree]
    for _ in range(MOST_DEPTH + 1):
        nested = [each for each in level if isinstance(each, dict | list)]
        level = [
            item for each in nested for item in (each.values() if isinstance(each, dict) else each)
        ]
    if nested:
        raise too_deep
    return tree


def _convert(tree: Any, kind: type[_T], place: str) -> _T:
    try:
        return msgspec.convert(tree, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        cause, _, within = str(error).partition(" - at `$")
        place = f"{place}{within.rstrip('`')}".lstrip(".")
        raise PlanError(
            f"{f'at {place}: ' if place else ''}{cause[0].lower()}{cause[1:]}"
        ) from None


def _plan_from(tree: Any) -> PlanData:
    if not isinstance(tree, dict) or normal_name(str(tree.get("format"))) != FORMAT:
        raise PlanError(f'it is not a torchplan plan, which has "format": "{FORMAT}"')
    version = _convert(tree.get("version"), int, "version")
    if not 1 <= version <= VERSION:
        advice = ". Upgrade torchplan" if version > VERSION else ""
        raise PlanError(
            f"it has format version {version}, and this release reads 1 to {VERSION}{advice}"
        )
    file = _convert(tree, _File, "")
    layers, identities = {}, {}
    for name in sorted(file.layers, key=natural_order):
        place = f"layers[{name!r}]"
        layer = _convert(file.layers[name], _Layer, place)
        layers[name] = _layer_from(layer, place)
        identities[name] = Identity(layer.type, layer.weight)
    settings = msgspec.structs.replace(file.settings, rules=_normal_rules(file.settings.rules))
    placement = file.placement and _checked_placement(file.placement)
    return PlanData(
        file.model, file.fingerprint, file.machine, settings, layers, identities, placement
    )


def _checked_placement(given: Placement) -> Placement:
    devices = tuple(dict.fromkeys(map(normal_name, given.devices)))
    layers = {name: normal_name(device) for name, device in given.layers.items()}
    output = None if given.output is None else normal_name(given.output)
    for device in (*devices, *([] if output is None else [output])):
        if not re.fullmatch(r"[a-z_]+(:[0-9]{1,3})?", device):
            raise PlanError(f"at placement: {device!r} is not a device such as 'cpu' or 'cuda:0'")
    if "" not in layers:
        raise PlanError('at placement.layers: the model itself, whose name is "", has no device')
    for name, device in layers.items():
        if device not in devices:
            raise PlanError(
                f"at placement.layers[{name!r}]: {device!r} is not in placement.devices"
            )
    return Placement(devices=devices, layers=layers, output=output)


def _layer_from(layer: _Layer, place: str) -> LayerPlan:
    choices: dict[Problem, Choice] = {}
    for number, entry in enumerate(layer.choices):
        where = f"{place}.choices[{number}].problem"
        operation = OPERATIONS[_known_op(entry.problem.get("op"), where)]
        problem = _convert(entry.problem | {"op": operation.name}, operation.problem_type, where)
        device, dtype = _known_device(problem.device, where), _known_dtype(problem.dtype, where)
        problem = msgspec.structs.replace(problem, device=device, dtype=dtype)
        if problem.direction not in operation.directions or not problem.is_valid():
            raise PlanError(
                f"at {where}: no {operation.name} call has this direction and these sizes"
            )
        fuse = tuple(map(normal_name, entry.fuse))
        if not is_chain(fuse):
            order = "batch_norm, scale and shift, then one add and one activation"
            raise PlanError(f"at {place}.choices[{number}].fuse: only {order}, can be fused")
        if problem in choices:
            raise PlanError(f"at {where}: the layer already has a choice for this problem")
        narrow = normal_name(entry.narrow)
        if narrow and narrow not in NARROW:
            known = ", ".join(NARROW)
            raise PlanError(f"at {place}.choices[{number}].narrow: {narrow!r} is none of {known}")
        choices[problem] = Choice(normal_name(entry.candidate), entry.hold, fuse, narrow)
    pins = tuple(
        Pin(
            normal_name(pin.candidate), pin.direction, pin.op and _known_op(pin.op, f"{place}.pins")
        )
        for pin in layer.pins
    )
    rules = {
        op if op == EVERY_OP else _known_op(op, f"{place}.rules"): _normal_rules(each)
        for op, each in sorted(layer.rules.items())
    }
    return LayerPlan(
        choices, pins, rules, layer.uncaptured, layer.exact, layer.error_share, layer.weights
    )


def _known_op(op: object, place: str) -> str:
    name = normal_name(str(op))
    if name not in OPERATIONS:
        raise PlanError(
            f"at {place}: there is no operation {op!r}.{suggest(name, OPERATIONS)}".rstrip(".")
        )
    return name


def _known_device(device: str, place: str) -> str:
    """By its form alone, since a torch extension can bring a kind of its own."""
    if not re.fullmatch("[a-z_]+", name := normal_name(device)):
        raise PlanError(f"at {place}.device: {device!r} is not a kind of device, such as 'cuda'")
    return name


def _known_dtype(dtype: str, place: str) -> str:
    if (name := normal_name(dtype)) not in FLOATS.values():
        raise PlanError(f"at {place}.dtype: {dtype!r} is none of {', '.join(FLOATS.values())}")
    return name


def _normal_rules(rules: Rules) -> Rules:
    exclude = rules.exclude and tuple(sorted(set(map(normal_name, rules.exclude))))
    return msgspec.structs.replace(rules, exclude=exclude)
