"""Split: what a split asks of each device."""

import msgspec

from torchplan.common.text import columns, layer_label
from torchplan.common.units import format_size


class Share(msgspec.Struct, frozen=True, kw_only=True):
    """Sizes are bytes."""

    device: str
    layers: tuple[str, ...]  # the smallest that can be placed, in the order in which they run
    memory: int  # at its peak
    capacity: int  # less the reserve


class Split(msgspec.Struct, frozen=True, kw_only=True):
    shares: tuple[Share, ...]
    copied: int | None  # bytes in one step, gradients included; None if there was no example

    def __str__(self) -> str:
        rows = [("device", "layers", "weights" if self.copied is None else "memory", "of", "")]
        for share in self.shares:
            ends = dict.fromkeys(map(layer_label, share.layers[:1] + share.layers[-1:]))
            sizes = format_size(share.memory), format_size(share.capacity)
            fill = f"{share.memory / max(share.capacity, 1):.0%}"
            rows.append((share.device, " to ".join(ends) or "none", *sizes, fill))
        traffic = [] if self.copied is None else [f"{format_size(self.copied)} copied per step"]
        return "\n".join(columns(rows) + traffic)
