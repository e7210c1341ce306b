"""Package: what torchplan.export wrote."""

from pathlib import Path
from typing import Any, NamedTuple

from torchplan.compiling.call_export import ExportResult


class Package(NamedTuple):
    path: Path
    carried: tuple[ExportResult, ...]
    dropped: tuple[ExportResult, ...]  # stock PyTorch stands in for these
    difference: float | None  # from the model on the example, or None if its results are random
    takes: str = ""  # the inputs, in words

    def to_dict(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "carried": [result._asdict() for result in self.carried],
            "dropped": [result._asdict() for result in self.dropped],
            "difference": self.difference,
            "takes": self.takes,
        }

    def __str__(self) -> str:
        count = len(self.carried)
        lines = [f"Wrote {self.path} with {count} of {count + len(self.dropped)} choices."]
        lines += [f"It takes {self.takes}."] * bool(self.takes)
        if self.difference is not None:
            lines.append(
                f"It differs from the model by {self.difference:.0e} of the largest output."
            )
        if self.dropped:
            lines += ["Not carried over:", *(f"  {result}" for result in self.dropped)]
        return "\n".join(lines)
