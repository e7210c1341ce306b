"""Finds the examples in a page of the manual, and runs them."""

import contextlib
import io
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

DOCS = Path(__file__).parents[1] / "docs"

# Some code, and the block after it that shows its output, if there is one.
EXAMPLE = re.compile(r"```(python|sh)\n(.*?)```\n(?:\n```text\n(.*?)```\n)?", re.DOTALL)

# Or ultralytics would go online, and write its settings to the home folder.
_ENVIRONMENT = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": "."}
_ENVIRONMENT |= {"YOLO_VERBOSE": "0"}


def sections(text: str) -> list[str]:
    return re.split(r"(?m)^(?=## )", text)


@contextlib.contextmanager
def by_itself() -> Iterator[dict[str, object]]:
    """Gives the names for one section. Ultralytics changes the environment and torch's threads."""
    threads = torch.get_num_threads()
    try:
        with mock.patch.dict(os.environ, _ENVIRONMENT):
            yield {}
    finally:
        torch.set_num_threads(threads)


def output_of(language: str, code: str, names: dict[str, object]) -> str:
    """It runs in the current folder. Python's blocks share their `names`."""
    if language == "sh":
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        command, environment = ["bash", "-ec", code], os.environ | {"PATH": path}
        return subprocess.check_output(command, env=environment, text=True)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, names)
    return printed.getvalue()
