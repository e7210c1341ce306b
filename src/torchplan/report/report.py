"""Report: what `explain` found."""

import fnmatch
import os
from pathlib import Path
from typing import Any

import msgspec

from torchplan.common import files
from torchplan.common.grouping import Names
from torchplan.errors import UsageError, suggest
from torchplan.report import notebook, page, table
from torchplan.report.rows import Findings


class Report:
    """`str(report)` is the table, and `to_dict()` has all the data."""

    def __init__(self, findings: Findings, whole: "Report | None" = None) -> None:
        """`whole` is the report that this one is a part of."""
        self._findings, self._stories = findings, whole is not None
        self._names: Names = whole._names if whole else Names(row.layer for row in findings.rows)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that JSON can hold. docs/reference.md lists the fields."""
        data = msgspec.json.decode(msgspec.json.encode(self._findings))
        for row in data["rows"]:
            del row["sizeless"]
        return data

    def table(self, all_rows: bool = False) -> str:
        """Equal layers share a row, and so do a layer's sizes. The costly come first.

        `all_rows` keeps the cheap ones, and gives each size its own row.
        """
        return table.render(self._findings, self._names, all_rows, self._stories)

    def layer(self, name: str) -> "Report":
        """The whole story of one layer and its descendants, or of those that match a glob."""

        def wanted(layer: str) -> bool:
            inside = layer == name or layer.startswith(f"{name}.")
            return inside or fnmatch.fnmatchcase(layer, name)

        findings = self._findings
        rows = [row for row in findings.rows if wanted(row.layer)]
        if not rows:
            hint = suggest(name, {row.layer for row in findings.rows})
            raise UsageError(
                f"No layer that matches {name!r} made a call that torchplan plans.{hint}"
            )
        fallbacks = [each for each in findings.fallbacks if wanted(each.layer)]
        uncovered = [each for each in findings.nondeterministic if wanted(each.layer)]
        changes = {"rows": rows, "fallbacks": fallbacks, "nondeterministic": uncovered}
        changes["graphs"] = [each for each in findings.graphs if wanted(each.layer)]
        changes["advice"] = []
        changes["draws"] = [each for each in findings.draws if wanted(each.layer)]
        return Report(msgspec.structs.replace(findings, **changes), whole=self)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs nothing else: times, memory, devices and candidates."""
        try:
            files.replace_atomically(Path(path).expanduser(), page.render(self._findings))
        except (OSError, TypeError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UsageError(f"Cannot write the report to {str(path)!r}: {cause}.") from error

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return notebook.render(self._findings, self._names)
