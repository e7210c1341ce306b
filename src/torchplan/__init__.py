"""See, choose, tune and remember the backend of every layer of an eager PyTorch model."""

import importlib
from typing import TYPE_CHECKING, Any

from torchplan import moved  # noqa: F401  (so that old pickles load)
from torchplan.compiling import autoload  # noqa: F401  (so that packages load)
from torchplan.errors import (
    Error,
    ExampleError,
    FallbackWarning,
    PlanError,
    PlanWarning,
    RuleError,
    StoreWarning,
    UsageError,
)

if TYPE_CHECKING:
    from torchplan.nouns.candidate import Candidate
    from torchplan.placement.devices import best_device
    from torchplan.placement.on_device import OnDevice
    from torchplan.plan import Plan
    from torchplan.report.report import Report
    from torchplan.verbs.explain import explain
    from torchplan.verbs.export import export
    from torchplan.verbs.load import load_package
    from torchplan.verbs.pin import pin, require
    from torchplan.verbs.pipeline import pipeline_stage
    from torchplan.verbs.place import place
    from torchplan.verbs.plans import apply, plan_of, refresh, reset
    from torchplan.verbs.register import register, unregister
    from torchplan.verbs.tune import tune

__version__ = "0.1.0"

__all__ = [
    "Candidate",
    "Error",
    "ExampleError",
    "FallbackWarning",
    "OnDevice",
    "Plan",
    "PlanError",
    "PlanWarning",
    "Report",
    "RuleError",
    "StoreWarning",
    "UsageError",
    "apply",
    "best_device",
    "explain",
    "export",
    "load_package",
    "pin",
    "pipeline_stage",
    "place",
    "plan_of",
    "refresh",
    "register",
    "require",
    "reset",
    "tune",
    "unregister",
]

# These load on first use, so that the command can answer --help without importing torch.
_HOMES = {
    "nouns.candidate": ("Candidate",),
    "placement.devices": ("best_device",),
    "placement.on_device": ("OnDevice",),
    "plan": ("Plan",),
    "report.report": ("Report",),
    "verbs.explain": ("explain",),
    "verbs.export": ("export",),
    "verbs.load": ("load_package",),
    "verbs.pipeline": ("pipeline_stage",),
    "verbs.place": ("place",),
    "verbs.plans": ("apply", "plan_of", "refresh", "reset"),
    "verbs.register": ("register", "unregister"),
    "verbs.pin": ("pin", "require"),
    "verbs.tune": ("tune",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"torchplan.{home}"), name)
            return value
    raise AttributeError(f"module 'torchplan' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
