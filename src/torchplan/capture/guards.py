"""Reads Dynamo's guards, which say what the tracer has read."""

import functools
from collections import defaultdict
from types import MethodType, ModuleType
from typing import Any, NamedTuple

from torchplan.capture import tree

# Kinds of guard, by the names of the functions that make them.
_ABSENT = "NOT_PRESENT_IN_GENERIC_DICT"
_ON_A_VALUE = {"CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH"}
_ON_A_MODULE = {"TYPE_MATCH", "DUPLICATE_INPUT", _ABSENT}
_ON_A_TABLE = {
    "TYPE_MATCH",
    "DICT_KEYS_MATCH",
    "DICT_CONTAINS",
    "DICT_NOT_CONTAINS",
    "SEQUENCE_LENGTH",
}
_ON_A_WEIGHT = {"TENSOR_MATCH", "TYPE_MATCH", "DUPLICATE_INPUT", *_ON_A_VALUE}
_BY_ADDRESS = ("ID_", "CLOSURE_", "FUNCTION_", "CLASS_", "MODULE_", "BUILTIN_")
_CACHED_FUNCTION = type(functools.cache(id))


class CaptureError(Exception):
    """Its message says why a module cannot be one graph."""


class _Located(NamedTuple):
    """A guard on something that is reached from one of the traced modules."""

    guard: Any
    kind: str
    module: Any  # the last on the way
    steps: list[Any]  # the attributes and keys from there

    def attribute(self) -> str | None:
        """The one whose value or absence it pins, if that is all that it says."""
        if not self.steps:
            return self.guard.create_fn.keywords["attr"] if self.kind == _ABSENT else None
        value = vars(self.module).get(self.steps[0], self)
        fixed = tree.is_immutable(value) and self.kind in _ON_A_VALUE
        return self.steps[0] if fixed or tree.is_method_of(self.module, value) else None

    def is_covered(self, reads: set[str], is_root: bool) -> bool:
        if not self.steps:
            return self.kind in _ON_A_MODULE
        first, *rest = self.steps
        if first in tree.TABLES:
            return len(rest) <= 1 and self.kind in (_ON_A_WEIGHT if rest else _ON_A_TABLE)
        return first in reads or (not is_root and str(first).startswith(tree.HOOK_TABLES))

    def is_ours(self) -> bool:
        """Whether it is from the way through our forward method, and back to the module's own.

        A step of None is to a class, or to one of its bases.
        """
        if self.steps[:1] == ["forward"]:
            return not tree.is_method_of(self.module, self.module.forward)
        if self.steps[1:] and self.steps[0] in tree.WEIGHT_TABLES:
            return self.steps[2:] == [None]  # the weight's class
        in_a_class = self.kind == "DICT_NOT_CONTAINS" and self.steps[:2] == [None, None]
        return in_a_class or self.steps in ([], [None], [None, "forward"])


class Guards:
    """`names` has the name of each traced module, by its id."""

    def __init__(
        self, guards: Any, arguments: dict[str, Any], scope: dict[str, Any], names: dict[int, str]
    ) -> None:
        from torch._dynamo.guards import _get_closure_vars

        self._guards, self._names = guards, names
        self._namespace = {**_get_closure_vars(), "L": arguments, "G": scope}
        self._values: dict[str, Any] = {}  # by the names of sources, which are Python expressions
        self._located = [it for it in map(self._locate, guards) if it]

    def _value(self, source: Any) -> Any:
        if source.name not in self._values:
            try:
                self._values[source.name] = eval(source.name, self._namespace)
            except Exception:  # it is torch's state, or something that is not there
                self._values[source.name] = None
        return self._values[source.name]

    def _locate(self, guard: Any) -> _Located | None:
        source, steps = self._module_before(guard.originating_source)
        return source and _Located(guard, guard.create_fn_name(), self._value(source), steps)

    def _module_before(self, source: Any) -> tuple[Any, list[Any]]:
        """The source of the last module on the way, if there is one, and the steps from there."""
        steps = list[Any]()
        while source is not None and id(self._value(source)) not in self._names:
            steps.insert(0, getattr(source, "member", getattr(source, "index", None)))
            source = getattr(source, "base", None)
        return source, steps[1:] if steps[:1] == ["__dict__"] else steps

    def refuse_other_ways(self, planned: tree.Tree, entry: Any) -> None:
        """For a trace of the real modules. `entry` is the source of the root's handle.

        An argument that happens to be one of its modules or weights may be another next time.
        """
        own, known = {*self._names, *planned.weights()}, dict[str, bool]()
        starts = {f"{entry.name.removesuffix('.stamp.handle')}.layer.module()"}
        while (entry := getattr(entry, "base", None)) is not None:
            starts |= {entry.name, f"{entry.name}.module()"}

        def is_from_root(source: Any) -> bool:
            if source.name not in known:
                before, steps = self._module_before(getattr(source, "base", None))
                module, value = before and self._value(before), self._value(source)
                tables = [vars(module)[it] for it in tree.TABLES] if before else []
                named = (it.get(getattr(source, "member", "")) for it in tables if not steps)
                inside = value is module or any(it is value for it in named)
                inside = inside or any(steps[:1] == [it] for it in tree.TABLES)
                is_start = source.name in starts and value is planned.modules[""]
                known[source.name] = is_start or bool(before and inside and is_from_root(before))
            return known[source.name]

        for guard in self._guards:
            source = guard.originating_source
            while source is not None:
                if id(self._value(source)) in own and not is_from_root(source):
                    raise CaptureError(f"it reaches a module or weight by {source.name}")
                source = getattr(source, "base", None)

    def refuse_what_is_not_followed(self, real: tree.Tree) -> None:
        """The tracer had copies, so it took a real module that it reached for another object."""
        originals = {*map(id, real.modules.values()), *real.weights()}
        for value in self._values.values():
            inside = [*value] if type(value) in (list, tuple, set, frozenset, dict) else []
            owner = value.__self__ if type(value) is MethodType else value
            if not originals.isdisjoint(map(id, [owner, *inside])):
                raise CaptureError("it reaches one of its own modules or weights from elsewhere")
            if type(value) is _CACHED_FUNCTION:
                raise CaptureError(f"it calls {value.__name__}, whose cache a graph would pass by")

    def take_over(self, planned: tree.Tree | None = None) -> tree.Reads:
        """Removes the guards that Tree.describe covers with these reads, which are nearly all.

        Tree's own guard is far quicker, and knows our methods on a module from others. If the
        tracer saw those, on the `planned` modules, the caller guards what it read there too.
        """
        reads: defaultdict[str, set[str]] = defaultdict(set)
        for it in self._located:
            if attribute := it.attribute():
                reads[self._names[id(it.module)]].add(attribute)
        for it in self._located:
            name = self._names[id(it.module)]
            if it.is_covered(reads[name], is_root=not name) or (planned and name and it.is_ours()):
                self._guards.inner.discard(it.guard)
        for guard in [*filter(self._is_on_our_code, self._guards)] if planned else ():
            self._guards.inner.discard(guard)
        return dict(reads)

    def _is_on_our_code(self, guard: Any) -> bool:
        source = guard.originating_source
        while source is not None and not isinstance(self._value(source), ModuleType):
            source = getattr(source, "base", None)
        return source is not None and self._value(source).__name__.startswith("torchplan.")

    def compared_by_address(self) -> list[Any]:
        """These must be kept, or another object could get the same address."""
        by_address = (it for it in self._guards if it.create_fn_name().startswith(_BY_ADDRESS))
        return [self._value(it.originating_source) for it in by_address]
