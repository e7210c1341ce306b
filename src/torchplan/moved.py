"""Keeps the module paths of release 0.1 importable. Pickles name some, and programs may."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NOUNS = "candidate choice machine operation outcome problem rules timing"

# Each old path, with the new one and the names in it that have changed.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    **{name: (f"nouns.{name}", {}) for name in _NOUNS.split()},
    **{name: (f"common.{name}", {}) for name in ("accuracy", "text", "trees", "units")},
    "attaching.entry": ("attaching.wrapper", {"Entry": "MethodWrapper"}),
    "compiling.carrying": ("compiling.call_export", {"Fate": "ExportResult"}),
    "placement.post": ("attaching.placing", {"Post": "rule_from_old_pickle"}),
    "placement.shares": ("placement.split", {}),
    "runtime.router": ("runtime.dispatcher", {"Role": "flags_from_old_pickle"}),
    "verbs.steer": ("verbs.pin", {}),
}


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        loader: Any = self
        return ModuleSpec(name, loader) if package == "torchplan" and old in _MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path, renamed = _MOVED[module.__name__.partition(".")[2]]
        names = vars(importlib.import_module(f"torchplan.{path}"))
        vars(module).update({it: names[it] for it in names if not it.startswith("__")})
        vars(module).update({old: names[new] for old, new in renamed.items()})


sys.meta_path.append(_Finder())
