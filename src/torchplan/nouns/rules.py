"""Rules: what the user allows for a layer."""

from typing import Annotated, TypeVar

import msgspec

from torchplan.common.units import format_size

DEFAULT_TOLERANCE = {
    "float64": 1e-10,
    "float32": 1e-4,
    "tf32": 3e-3,
    "float16": 3e-3,
    "bfloat16": 2e-2,
    "int16": 1e-3,
    "weights8": 5e-2,
    "int8": 1e-1,
    "weights4": 4e-1,
}

_S = TypeVar("_S", bound=msgspec.Struct)


class Rules(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """None means that nothing was said."""

    deterministic: bool | None = None
    max_workspace: Annotated[int, msgspec.Meta(ge=0)] | None = None
    tolerance: Annotated[float, msgspec.Meta(ge=0)] | None = None
    exclude: tuple[str, ...] | None = None
    flush_denormals: bool | None = None

    def tolerance_for(self, arithmetic: str) -> float:
        return DEFAULT_TOLERANCE[arithmetic] if self.tolerance is None else self.tolerance

    def __str__(self) -> str:
        shown = msgspec.structs.asdict(self) | {
            "max_workspace": self.max_workspace and format_size(self.max_workspace),
            "exclude": self.exclude and ",".join(self.exclude),
        }
        return ", ".join(f"{name}={value}" for name, value in shown.items() if value is not None)

    def can_bar_stock(self) -> bool:
        """Or change how it runs."""
        return (
            bool(self.deterministic or self.flush_denormals or set(self.exclude or ()) - {"fused"})
            or self.max_workspace is not None
        )


def overlay(base: _S, update: _S) -> _S:
    """`base` with every field that `update` sets."""
    fields = msgspec.structs.asdict(update)
    return msgspec.structs.replace(base, **{k: v for k, v in fields.items() if v is not None})
