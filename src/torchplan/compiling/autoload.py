"""Readies torch for our packages as it is imported, and never imports it."""

import importlib
from typing import Any

from torchplan.common.importing import after_import


def _define_operators(torch: Any) -> None:
    importlib.import_module("torchplan.compiling.schemas")


def _check_trailers(package_module: Any) -> None:
    from torchplan.compiling import trailer
    from torchplan.native import private_compiler

    private_compiler.check_packages_with(package_module, trailer.check)


after_import("torch", _define_operators)
after_import("torch._inductor.package", _check_trailers)
