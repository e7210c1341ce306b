"""Groups operations so that each group is one pass over memory:

[scale, shift, activation, padding] -> kernel -> scale, shift -> residual -> activation

In training, a kernel's own result must be saved, so all that follows goes before the next:

[scale, shift -> residual -> activation -> gate -> dropout] -> kernel
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchplan.graph import ops
from torchplan.graph.ops import Op, Value
from torchplan.graph.sizes import now
from torchplan.graph.strided import Strided
from torchplan.native.pointwise import Activation


@dataclass(eq=False)
class Group:
    """A kernel's operation, or None for a pointwise pass, with what is done in the same pass."""

    op: Op | None
    input: Value
    result: Value
    axis: int | None = None  # of the result's channels, if it matters
    members: list[Op] = field(default_factory=list)
    before: "Group | None" = None  # a pointwise pass that the kernel reads its input through
    gate: Value | None = None  # a factor for each channel of each image
    affines: list[ops.Affine] = field(default_factory=list)
    residual: Value | None = None
    activation: Activation | None = None
    adds_last: bool = False
    border: ops.Pad | None = None
    dropout: ops.Dropout | None = None
    factor: "Group | None" = None  # a product on the same input, whose result multiplies this one's

    def names(self) -> tuple[str, ...]:
        """Of the calls after the kernel, as plans and reports have them."""
        ends = ["add"] * bool(self.residual) + ([self.activation.name] if self.activation else [])
        return (*(it.name for it in self.affines), *ends[:: -1 if self.adds_last else 1])


def fuse(operations: list[Op], results: list[Value], kernels: Mapping[Any, Any]) -> list[Group]:
    """`kernels` has the NativeConv of the planned calls that have one."""
    operations = _live(list(_simplified(operations)), results)
    users, taken = _users(operations, results), set[Op]()
    grown = functools.partial(_grown, _extend, users, taken)

    # Of two layers that meet in a sum, the later one adds.
    weighted = (op for op in reversed(operations) if isinstance(op, ops.Planned) and op.weight)
    groups = [grown(Group(op, op.input, op.result, op.axis, [op])) for op in weighted]
    for op in operations:
        if isinstance(op, ops.LayerNorm | ops.Lookup):
            groups.append(grown(Group(op, op.input, op.result, len(op.result.shape) - 1, [op])))
        elif op not in taken:
            started = _pointwise(op)
            groups.append(grown(started) if started else Group(op, op.input, op.result, None, [op]))

    passes = {group.result: group for group in groups if group.op is None and not group.residual}
    for group in groups:
        before = passes.get(group.input) if len(users[group.input]) == 1 else None
        gathers = group.op in kernels and kernels[group.op].gathers
        if before and isinstance(group.op, ops.Planned) and gathers:
            group.before = before if before.axis in (None, group.op.axis) else None
    inner = {group.before for group in groups}
    inner |= _gated(groups, users, kernels)
    position = {op.result: at for at, op in enumerate(operations)}
    return sorted((it for it in groups if it not in inner), key=lambda it: position[it.result])


def fuse_for_training(operations: list[Op], results: list[Value]) -> list[Group]:
    """A pointwise pass that gains nothing over torch's own calls is in no group."""
    users, taken, groups = _users(operations, results), set[Op](), dict[Value, Group]()
    for op in (it for it in operations if it not in taken):
        if isinstance(op, ops.Planned | ops.LayerNorm):
            last = len(op.input.shape) - 1
            group = Group(op, op.input, op.result, getattr(op, "axis", last), [op])
            before = groups.get(op.input) if len(users[op.input]) == 1 else None
            if before and not before.op and before.axis in (None, group.axis):
                group.before = groups.pop(op.input)
            groups[op.result] = group
        else:
            image = next((it for it in op.operands() if it.shape == op.result.shape), op.input)
            if _extend_for_training(group := Group(None, image, image), op):
                groups[_grown(_extend_for_training, users, taken, group).result] = group
    position = {op.result: at for at, op in enumerate(operations)}
    worthy = (it for it in groups.values() if it.axis is not None)
    return sorted(worthy, key=lambda it: position[it.result])


def _users(operations: list[Op], results: list[Value]) -> Mapping[Value, list[Op | None]]:
    users: defaultdict[Value, list[Op | None]] = defaultdict(list)
    for user, values in [(None, results), *((op, op.operands()) for op in operations)]:
        for value in values:
            users[value].append(user)
    return users


def _grown(extend: Any, users: Mapping[Value, Any], taken: set[Op], group: Group) -> Group:
    taken.update(group.members)
    while len(readers := users[group.result]) == 1 and (op := readers[0]) and op not in taken:
        if not extend(group, op):
            break
        taken.add(op)
    return group


def _extend_for_training(group: Group, op: Op) -> bool:
    multiplied, last = bool(group.gate or group.dropout), len(op.result.shape) - 1
    if group.adds_last or op.result.shape != group.result.shape:
        return False
    if isinstance(op, ops.Dropout) and not group.dropout and group.axis in (None, last):
        group.dropout, group.axis = op, last
    elif isinstance(op, ops.Arithmetic) and op.kind == ops.MULTIPLY and not group.gate:
        gate = op.other if op.input is group.result else op.input
        axes = (it for it in (1, last) if group.axis in (None, it) and _is_gate(gate, it, last))
        if (axis := next(axes, None)) is None or gate.shape == op.result.shape:
            return False
        group.gate, group.axis = gate, axis
    elif isinstance(op, ops.Arithmetic):
        extends = _extend(group, op)
        group.adds_last = extends and (multiplied or group.adds_last)
        return extends
    else:
        late = isinstance(op, ops.BatchNorm) and bool(group.members)
        odd_axis = isinstance(op, ops.Affine) and op.axis not in (None, 1, last)
        return not (multiplied or late or odd_axis) and _extend(group, op)
    group.members.append(op)
    group.result = op.result
    return True


def _is_gate(value: Value, axis: int, last: int) -> bool:
    """Whether it has at most a number for each channel of each image."""
    others = (size for at, size in enumerate(value.shape) if at not in (0, axis))
    return len(value.shape) == last + 1 > 2 and all(size == 1 for size in others)


def _gated(
    groups: list[Group], users: Mapping[Value, Any], kernels: Mapping[Any, Any]
) -> set[Group]:
    """Joins two products on one input whose results are multiplied. Gives what that takes in."""
    joining = (it for it in groups if it.op in kernels and kernels[it.op].joins)
    products = {it.result: it for it in joining if not it.residual and len(users[it.result]) == 1}
    inner = set[Group]()
    for group in groups:
        if isinstance(op := group.op, ops.Arithmetic) and op.kind == ops.MULTIPLY:
            pair = [products[it] for it in op.operands() if it in products]
            kinds = {(it.input, it.result.shape, it.axis, kernels[it.op].kernel) for it in pair}
            if pair[1:] and len(kinds) == 1:
                pair[1].factor, pair[1].result = pair[0], op.result
                inner |= {pair[0], group}
    return inner


def _pointwise(op: Op) -> Group | None:
    """A pointwise pass that starts with this operation."""
    if isinstance(op, ops.Arithmetic) and op.kind == ops.MULTIPLY and len(op.result.shape) == 4:
        for image, gate in ((op.input, op.other), (op.other, op.input)):
            if image.shape == op.result.shape != gate.shape == (*image.shape[:2], 1, 1):
                return Group(None, image, op.result, 1, [op], gate=gate)
    group = Group(None, op.input, op.input)
    return group if _extend(group, op) else None


def _extend(group: Group, op: Op) -> bool:
    """Adds an operation on the group's result, if the same pass can do it."""
    if group.border or (isinstance(group.op, ops.LayerNorm) and not isinstance(op, ops.Affine)):
        return False
    if isinstance(op, ops.Affine):
        ended = group.gate or group.residual or group.activation
        if ended or (None not in (group.axis, op.axis) and group.axis != op.axis):
            return False
        group.affines.append(op)
        group.axis = op.axis if group.axis is None else group.axis
    elif isinstance(op, ops.Activate) and not group.activation:
        group.activation = op.activation
    elif isinstance(op, ops.Arithmetic) and op.kind == ops.ADD and not group.residual:
        if not op.input.shape == op.other.shape == op.result.shape:
            return False
        group.residual = op.other if op.input is group.result else op.input
        group.adds_last = group.activation is not None
    elif isinstance(op, ops.Pad) and op.mode != "constant":
        if group.op or group.residual or group.axis not in (None, 1):
            return False
        group.border, group.axis = op, 1
    elif isinstance(op, ops.Select) and op.order and group.op and not group.residual:
        # One that moves only the channels, as around a linear layer on an image, changes nothing.
        others = [axis for axis in op.order if axis != group.axis]
        if others != sorted(others):
            return False
        group.axis = op.order.index(group.axis)
    elif isinstance(op, ops.Reshape) and group.op and not group.residual:
        # Nor does one that counts a linear layer's rows in another way, as GPT-2's does.
        rows = (
            isinstance(group.op, ops.Planned)
            and group.op.weight
            and len(group.op.weight.shape) == 2
        )
        last = group.axis == len(op.input.shape) - 1 and op.input.shape[-1] == op.result.shape[-1]
        if not (rows and last):
            return False
        group.axis = len(op.result.shape) - 1
    else:
        return False
    group.members.append(op)
    group.result = op.result
    return True


def _simplified(operations: list[Op]) -> Iterator[Op]:
    """With channel shuffles recognised, and concatenations of all of a split undone."""
    made: dict[Value, Op] = {}
    for op in operations:
        result = op.result
        if isinstance(op, ops.Reshape):
            op = _shuffle(op, made) or op
        if isinstance(op, ops.Shuffle):
            source = made.get(op.input)
            if type(source) is ops.Cat and len({it.shape for it in source.parts}) == 1:
                parts = source.parts if len(source.parts) == op.groups else op.parts
                op = dataclasses.replace(op, parts=parts)
        elif isinstance(op, ops.Cat):
            op = dataclasses.replace(op, parts=_rejoined(op.parts, made))
        op.result, made[result] = result, op
        yield op


def _shuffle(last: Op, made: dict[Value, Op]) -> Op | None:
    """x.view(n, groups, -1, h, w).transpose(1, 2).reshape(n, -1, h, w)"""
    middle = made.get(last.input)
    if not (isinstance(middle, ops.Select) and middle.order == (0, 2, 1, 3, 4)):
        return None
    first, shape, split = made.get(middle.input), last.result.shape, middle.input.shape
    if not (isinstance(first, ops.Reshape) and first.input.shape == shape):
        return None
    alike = shape == (split[0], split[1] * split[2], *split[3:])
    return ops.Shuffle(first.input, [first.input], split[1]) if alike else None


def _rejoined(parts: list[Value], made: dict[Value, Op]) -> list[Value]:
    """With one image in the place of each run of parts that are all its channels, in order."""
    spans: list[tuple[Value, int, Any, list[Value]]] = []
    for part in parts:
        image, start = _channels_of(part, made)
        if spans and spans[-1][0] is image and spans[-1][2] == start:
            _, first, _, run = spans.pop()
        else:
            first, run = start, []
        spans.append((image, first, start + part.shape[1], [*run, part]))
    runs = ([it] if stop - start == it.shape[1] else run for it, start, stop, run in spans)
    return [part for run in runs for part in run]


def _channels_of(part: Value, made: dict[Value, Op]) -> tuple[Value, int]:
    """The image of which a part is a slice of channels, or else itself, and the first of them."""
    image, steps = part, list[Callable[[Any], Any]]()
    while isinstance(op := made.get(image), ops.Select):
        image, steps = op.input, [op.apply, *steps]
    whole = view = Strided.dense(image.shape)
    for step in steps:
        view = step(view)
    others = [(*it.shape[:1], *it.shape[2:]) for it in (view, whole)]
    if view.strides != whole.strides or others[0] != others[1]:
        return part, 0
    start = now(view.offset) // now(whole.strides[1])
    return (image, start) if view.offset == start * whole.strides[1] else (part, 0)


def _live(operations: list[Op], results: list[Value]) -> list[Op]:
    needed, live = set(results), []
    for op in reversed(operations):
        if op.result in needed:
            needed.update(op.operands())
            live.append(op)
    return live[::-1]
