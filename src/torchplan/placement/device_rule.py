"""DeviceRule: what one module does about devices when it is called. This is a hot path."""

import contextlib
import functools
import inspect
import re
import threading
from collections.abc import Callable
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor, nn

from torchplan.common.trees import tensors_in
from torchplan.native import private
from torchplan.nouns.choice import Placement
from torchplan.placement.copies import Copies
from torchplan.placement.default_device import DefaultDevice, outside_default_devices
from torchplan.placement.nesting import Replacer

CONVERT = "_apply"  # the method behind `to`, `cuda`, `half` and the like

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
Run = Callable[[Arguments, Keywords, Wrap | None], Any]  # calls a method, wrapped if need be
Follow = Callable[[nn.Module, Callable[[Tensor], Tensor]], None]  # told of a call such as `to`

_LENGTHS = re.compile(r"(^|_)(len|lens|length|lengths)$")


class DeviceRule(msgspec.Struct, frozen=True, kw_only=True):
    """Pickles hold it, so fields can only be added.

    A module that `takes` "all" gets its inputs on its device. One that takes "earlier" has no
    state, and does not fetch a tensor back from a later device. One that takes "none" leaves
    that to its children, or works in place and sends on the result.
    """

    device: torch.device
    anchor: tuple[str, ...] = ()  # the way to a weight, which knows better in a replica
    methods: frozenset[str] = frozenset()  # those that must come here
    plain: frozenset[str] = frozenset()  # those that need no default-device mode
    takes: Literal["all", "earlier", "none"] = "all"
    spans: bool = False  # its descendants are on several devices
    order: tuple[torch.device, ...] = ()
    placement: Placement | None = None  # on the module that was placed
    follow: Follow | None = None


class _Visit:
    """One call of a placed model from outside."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.copies = module, Copies()
        self.found: dict[torch.device, torch.device] = {}  # where each device's weights really are


class _State(threading.local):
    visit: _Visit | None = None


_state = _State()


def is_lengths(tensor: Tensor, name: object) -> bool:
    """Whether it looks like the lengths of sequences, which PyTorch wants on the CPU."""
    counts = tensor.dtype in (torch.int64, torch.int32) and tensor.dim() == 1 and tensor.is_cpu
    return counts and isinstance(name, str) and _LENGTHS.search(name) is not None


def weight_at(module: Any, path: tuple[str, ...]) -> Tensor | None:
    """Looked up without running a property or a parametrization."""
    for name in path[:-1]:
        if (module := module._modules.get(name)) is None:
            return None
    for table in (module._parameters, module._buffers, module.__dict__) if path else ():
        if isinstance(weight := table.get(path[-1]), Tensor):
            return weight
    return None


def is_idle(rule: DeviceRule, method: str, args: Arguments, kwargs: Keywords) -> bool:
    """Whether `call` would add nothing. torch.compile traces this."""
    if method not in rule.plain and (rule.spans or rule.device.type != "cpu"):
        return False
    if rule.placement is not None and (rule.spans or rule.placement.output is not None):
        return False
    return all(tensor.device == rule.device for tensor in tensors_in((args, kwargs)))


def call(
    rule: DeviceRule, module: nn.Module, method: str, run: Run, args: Arguments, kwargs: Keywords
) -> Any:
    """Runs a method of a module on its device."""
    outer = _state.visit
    if outer is not None and (rule.placement is None or outer.module is module):
        if rule.placement is not None:
            _cover_checkpoints(module, None)
        return outside_default_devices(_call, outer, False, rule, module, method, run, args, kwargs)
    try:
        visit = _state.visit = _Visit(module)
        is_root = rule.placement is not None
        return outside_default_devices(
            _call, visit, is_root, rule, module, method, run, args, kwargs
        )
    finally:
        _state.visit = outer


def _call(
    visit: _Visit,
    from_outside: bool,
    rule: DeviceRule,
    module: nn.Module,
    method: str,
    run: Run,
    args: Arguments,
    kwargs: Keywords,
) -> Any:
    copies, weight = visit.copies, weight_at(module, rule.anchor)
    if weight is None:
        device = visit.found.get(rule.device, rule.device)
    else:
        device = weight.device
        visit.found.setdefault(rule.device, device)
    # On the CPU there is nothing to do, unless somebody has set another default device.
    lands = method not in rule.plain and (rule.spans or device.type != "cpu" or _has_default())
    wrap = (
        functools.partial(_default_device, module, device, rule.order * rule.spans)
        if lands
        else None
    )
    target = _target(rule, method, args, kwargs) if from_outside else None

    copies.reconcile()
    if (rule.takes == "none" and not from_outside) or _are_on(device, args, kwargs):
        result = run(args, kwargs, wrap)
    else:
        stays = rule.order[rule.order.index(rule.device) :] if rule.takes == "earlier" else ()

        def fetch(tensor: Tensor, name: object) -> Tensor:
            if tensor.device in stays or (lands and is_lengths(tensor, name)):
                return tensor
            return copies.fetch(tensor, device)

        replace = Replacer(fetch)
        names = _parameter_names(getattr(type(module), method))
        moved = tuple(replace(each, names.get(at)) for at, each in enumerate(args))
        result = run(moved, {name: replace(each, name) for name, each in kwargs.items()}, wrap)
        replace.mirror()
    copies.reconcile()

    if target is not None:
        if rule.placement and rule.placement.output:
            target = visit.found.get(target, target)
        return result if _are_on(target, (result,), {}) else _sent(result, target)
    if rule.takes == "none" and not rule.spans and isinstance(result, Tensor):
        behind = result.device not in rule.order[rule.order.index(rule.device) :]
        return copies.fetch(result, device) if behind else result
    return result


def _has_default() -> bool:
    modes = map(private.function_mode_at, range(private.function_modes()))
    return any(map(private.only_sets_device, modes))


def _are_on(device: torch.device, args: Arguments, kwargs: Keywords) -> bool:
    """True only if that can be seen at a glance."""
    for each in (*args, *kwargs.values()) if kwargs else args:
        if each.device != device if isinstance(each, Tensor) else each is not None:
            return False
    return True


def _target(
    rule: DeviceRule, method: str, args: Arguments, kwargs: Keywords
) -> torch.device | None:
    """Where the results go. Those of a method such as `init_hidden` stay where they are made."""
    assert rule.placement
    first = args[0] if args else None
    if not isinstance(first, Tensor):
        found: list[Tensor] = []

        def note(tensor: Tensor, _: object) -> Tensor:
            found.append(tensor)
            return tensor

        Replacer(note)((args, kwargs))
        first = found[0] if found else None
    if rule.placement.output and (first is not None or method == "forward"):
        return torch.device(rule.placement.output)
    return None if first is None else first.device


def _sent(result: Any, device: torch.device) -> Any:
    def send(tensor: Tensor, name: object) -> Tensor:
        stays = isinstance(tensor, nn.Parameter) or tensor.is_meta or is_lengths(tensor, name)
        return tensor if stays else tensor.to(device)

    return Replacer(send)(result)


@functools.lru_cache(maxsize=1024)
def _parameter_names(method: Callable[..., Any]) -> dict[int, str]:
    try:
        return dict(enumerate(list(inspect.signature(method).parameters)[1:]))
    except (TypeError, ValueError):
        return {}


def _default_device(
    module: nn.Module,
    device: torch.device,
    order: tuple[torch.device, ...],
    function: Callable[..., Any],
) -> Callable[..., Any]:
    wrap = functools.partial(_default_device, module, device, order)
    cover = functools.partial(_cover_checkpoints, module, wrap)
    may_checkpoint = torch.is_grad_enabled()

    def landed(*args: Any, **kwargs: Any) -> Any:
        assert _state.visit
        with_default = DefaultDevice(
            device, order, _state.visit.copies, cover if may_checkpoint else lambda: None
        )
        with _as_current(device), with_default:
            return function(*args, **kwargs)

    return landed


def _as_current(device: torch.device) -> Any:
    """Triton and many extensions launch on the current card, wherever their tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _cover_checkpoints(module: nn.Module, wrap: Wrap | None) -> None:
    """A checkpoint runs its function again after the visit has ended, and must see it alike."""

    def covered(function: Any) -> Any:
        inner = function
        while isinstance(inner, functools.partial) and inner.args:  # ours, or a scope's
            if inner.func is _again and (inner.args[1] or not wrap):
                return function
            inner = inner.args[-1]
        return functools.partial(_again, module, wrap, function)

    private.wrap_recomputations(_call.__code__, covered)


def _again(
    module: nn.Module, wrap: Wrap | None, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    outer = _state.visit
    try:
        _state.visit = _Visit(module)
        return outside_default_devices(
            lambda: (wrap(function) if wrap else function)(*args, **kwargs)
        )
    finally:
        _state.visit = outer
