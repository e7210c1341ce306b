"""Replaces tensors inside nested containers, and copies only the containers that it has to."""

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

from torchplan.common.trees import MUTABLE, SCALARS, Items, fill, items_of, like


def _same(one: Items, other: Items) -> bool:
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(a[0] == b[0] and a[1] is b[1] for a, b in pairs)


class Replacer:
    """`replace` gets each tensor once, with the key or field under which it was found.

    `copies` says which lists and mappings to copy: those in which something is replaced, all of
    them, or none, so that they are changed in place.
    """

    def __init__(
        self,
        replace: Callable[[Tensor, Any], Tensor],
        copies: Literal["changed", "all", "none"] = "changed",
    ) -> None:
        self._replace, self._copies = replace, copies
        self._seen: dict[int, tuple[Any, Any]] = {}  # each value and what stands for it
        self._copied: list[tuple[Any, Any, Items]] = []

    def __call__(self, value: Any, key: Any = None) -> Any:
        if type(value) in SCALARS:
            return value
        if known := self._seen.get(id(value)):
            return known[1]
        self._seen[id(value)] = value, value  # it may contain itself
        if isinstance(value, Tensor):
            is_packing = key == "batch_sizes" and value.is_cpu  # of a PackedSequence
            result = value if is_packing else self._replace(value, key)
        else:
            result = self._inside(value)
        self._seen[id(value)] = value, result
        return result

    def _inside(self, value: Any) -> Any:
        before, is_mutable = items_of(value), isinstance(value, MUTABLE)
        after = [(name, self(item, name)) for name, item in before]
        if _same(before, after) and not (is_mutable and self._copies == "all"):
            return value
        if is_mutable and self._copies == "none":
            fill(value, after)
            return value
        self._copied.append((value, twin := like(value, after), after))
        return twin

    def mirror(self) -> None:
        """Repeats on the original containers what has been done to their copies since."""
        for original, twin, before in self._copied:
            if not _same(before, after := items_of(twin)):
                origins = {id(result): value for value, result in self._seen.values()}
                fill(original, [(key, origins.get(id(item), item)) for key, item in after])
