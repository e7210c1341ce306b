"""Imports point one way, and importing the package costs next to nothing."""

import ast
import graphlib
import importlib
from collections import defaultdict
from pathlib import Path

from support import python

import torchplan
from torchplan import moved

# A part may import from its own layer and from those below it, but never in a circle.
LAYERS = """
    __main__ cli cmake comparing selftest verbs plan
    explaining tuning
    attaching compiling capture
    runtime graph
    planning placement report store
    candidates nouns
    native common errors moved
"""
DEPTH = {part: at for at, line in enumerate(LAYERS.splitlines()) for part in line.split()}
ROOT = Path(torchplan.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torchplan"):
            inner = node.module.partition(".")[2]
            named = (f"{inner}.{alias.name}".lstrip(".") for alias in node.names)
            yield from (it if it in FILES else inner for it in named)


def test_imports_point_one_way():
    files, parts = {name: {*imports_of(path)} for name, path in FILES.items()}, defaultdict(set)
    for name, imported in files.items():
        own = name.partition(".")[0]
        parts[own] |= {it.partition(".")[0] for it in imported} - {own}
    assert [(own, it) for own in parts for it in parts[own] if DEPTH[it] < DEPTH[own]] == []
    for graph in (files, parts):
        graphlib.TopologicalSorter(graph).prepare()  # which raises for a circle


def test_the_paths_of_the_first_release_still_import():
    for old in moved._MOVED:
        assert not (ROOT / f"{old.replace('.', '/')}.py").exists()
        importlib.import_module(f"torchplan.{old}")
    assert importlib.import_module("torchplan.candidate").Candidate is torchplan.Candidate


def test_the_package_and_the_command_start_without_torch():
    assert python("import sys, torchplan.cli; print('torch' in sys.modules)") == "False\n"
