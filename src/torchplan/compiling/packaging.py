"""Has AOTInductor build an exported program, and finishes the result."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from torchplan.compiling import trailer
from torchplan.errors import Error, summarize
from torchplan.native import private_compiler, system

# The features that a compiler may use when it builds for the machine that it runs on.
_NATIVE_FEATURES = re.compile(r"avx|amx|fma|f16c|bmi|s?sse|movbe|gfni|sve|asimd|atomics|i8mm|bf16")


def check_tools() -> None:
    if not (private_compiler.package_compiler() and private_compiler.package_loader()):
        raise Error("This torch has no AOTInductor that torchplan knows. Use torch 2.11 to 2.14.")
    try:
        found = shutil.which(private_compiler.cpp_compiler())
    except (RuntimeError, OSError, subprocess.SubprocessError):
        found = None
    if not found:
        tried = f" (CXX is {os.environ['CXX']!r})" if "CXX" in os.environ else ""
        raise Error(
            f"Exporting needs a C++ compiler, and none works here{tried}. Install g++ or clang++, "
            "or name one in CXX. The tuned model runs without one."
        )


def build(program: Any, path: Path, metadata: dict[str, str]) -> None:
    # Without an architecture, the code would need every feature of this very processor.
    portable = {"cpp.march": "x86-64"} if platform.machine() == "x86_64" else {}
    options = private_compiler.inductor_options({"aot_inductor.metadata": metadata, **portable})
    try:
        compile_package = private_compiler.package_compiler()
        compile_package(program, package_path=str(path), inductor_configs=dict(options))
    except Exception as error:
        raise Error(f"AOTInductor cannot build the model. {summarize(error)}") from error
    flags = private_compiler.vector_flags() if "cpp.march" in options else None
    here = system.cpu_features()
    if flags is None:
        trailer.add(path, list(filter(_NATIVE_FEATURES.match, here)))
    else:
        trailer.add(path, here & {re.sub("^-m|-", "", flag) for flag in flags.split()})
