"""Imports point one way, and importing the package costs next to nothing."""

import ast
from pathlib import Path

from support import python

import torchplan

# A part may import from itself and from the lines below its own.
ORDER = """
    cli __main__ cmake
    selftest comparing
    verbs
    explaining
    tuning
    attaching
    compiling
    capture
    runtime
    plan graph
    planning placement report
    store
    candidates
    operation
    outcome
    choice timing
    candidate machine
    native
    accuracy rules example
    problem grouping
    units text trees
    errors importing
"""
LEVELS = {name: -at for at, line in enumerate(ORDER.splitlines()) for name in line.split()}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torchplan"):
            inner = node.module.split(".")[1:]
            yield from inner[:1] or [alias.name for alias in node.names]


def test_imports_point_one_way():
    root, wrong = Path(torchplan.__file__).parent, []
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        if own != "__init__":
            others = set(imported_parts(path)) - {own}
            ranked = (it for it in others if LEVELS[it] >= LEVELS[own] and own != "__main__")
            wrong += [f"{path.relative_to(root)} imports {other}" for other in ranked]
    assert wrong == []


def test_the_package_and_the_command_start_without_torch():
    assert python("import sys, torchplan.cli; print('torch' in sys.modules)") == "False\n"
