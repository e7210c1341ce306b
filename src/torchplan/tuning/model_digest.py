"""A digest of all that can be seen to decide how long a model takes on an example."""

import functools
import hashlib
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import Tensor, nn

from torchplan.planning.evidence import digest_of_code
from torchplan.tuning import reachable


def digest(model: nn.Module, others: Iterable[Any]) -> str:
    """Of their classes, code, settings and shapes, and not of the values of any weight."""
    kinds = {type(module) for module in model.modules()}
    forwards = [kind.forward for kind in kinds if not kind.__module__.startswith("torch.")]
    found = reachable.everything_from(model.modules(), [*others, *forwards])
    facts = sorted(repr(_facts_of(each)) for each in found)
    return hashlib.sha256("\0".join(facts).encode(errors="replace")).hexdigest()[:32]


def _facts_of(value: Any) -> list[Any]:
    kind: Any = type(value)
    facts: list[Any] = [kind.__qualname__, reachable.atoms_in(value)]
    if isinstance(value, FunctionType):
        facts.append(digest_of_code([value]))
    elif isinstance(value, nn.Module):
        facts.append(_code_of(kind))
    elif isinstance(value, Tensor):
        facts += [value.dtype, value.device.type, value.requires_grad]
        facts += [] if value.is_nested else value.shape
    elif isinstance(value, BuiltinFunctionType | type):
        facts.append(value.__name__)
    elif kind.__module__ == "numpy":
        facts.append(getattr(value, "shape", None))
    return facts


@functools.lru_cache(maxsize=1024)
def _code_of(kind: Any) -> int:
    bases = (base for base in kind.__mro__ if not base.__module__.startswith("torch."))
    return digest_of_code(method for base in bases for method in vars(base).values())
