"""Acts on a module once other code imports it, and never imports it first."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

Step = Callable[[Any], None]


class _Finder:
    """It lets the other finders find a module, and adds steps to its loading."""

    def __init__(self) -> None:
        self.steps: dict[str, list[Step]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.steps or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.import_module("importlib.util").find_spec(name)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for step in _finder.steps.pop(module.__name__, ()):
            step(module)


_finder = _Finder()


def after_import(name: str, step: Step) -> None:
    if module := sys.modules.get(name):
        step(module)
        return
    _finder.steps.setdefault(name, []).append(step)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
