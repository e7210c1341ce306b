"""torchplan run: a script runs in this process, as it would by itself."""

import functools
import os
import runpy
import subprocess
import sys
import threading
import types
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL
from typing import Any, NamedTuple

import click

from torchplan.cli import options
from torchplan.common.importing import after_import
from torchplan.errors import UsageError


class Wishes(NamedTuple):
    tune: bool
    explain: bool
    plan: Path | None
    output: Path | None
    device: str | None
    tuning: dict[str, Any]  # keywords for torchplan.tune


class Handover(BaseException):
    """Carries the script out of click, which has its own ideas about Ctrl-C and broken pipes."""

    def __init__(self, start: Callable[[], None]) -> None:
        self.start = start


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--tune",
    is_flag=True,
    help="Tune each model at its first call. With no other wish, the default.",
)
@click.option("--explain", is_flag=True, help="Print a report on each model, on stderr.")
@click.option("--plan", type=click.Path(path_type=Path), help="Apply this plan where it fits.")
@click.option(
    "--device",
    metavar="NAME",
    help="Move each model of a script for the CPU to this device, or with 'auto' to the best.",
)
@options.tuning_options
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def run(
    tune: bool,
    explain: bool,
    plan: Path | None,
    output: Path | None,
    device: str | None,
    is_module: bool,
    script: str,
    arguments: tuple[str, ...],
    **tuning: Any,
) -> None:
    """Run an unmodified script, and tune, explain, move or plan the models that it calls."""
    if not (is_module or os.path.exists(script)):
        raise UsageError(f"There is no script {script!r}. For a module, put -m before its name.")
    if plan:  # in another process, as this one must not import torch before the script does
        command = [sys.executable, "-m", "torchplan", "show", "--", str(plan)]
        if status := subprocess.run(command, stdin=DEVNULL, stdout=DEVNULL).returncode:
            raise SystemExit(status)
    plan, output = (path and path.expanduser().absolute() for path in (plan, output))
    wishes = Wishes(tune or not (explain or plan or device), explain, plan, output, device, tuning)
    if not wishes.tune and any(tuning[key] is not None for key in ("max_memory", "budget")):
        raise UsageError("--max-memory and --budget go with --tune.")
    if not wishes.tune and tuning["max_error"] is not None:
        raise UsageError("--max-error goes with --tune.")
    raise Handover(lambda: _start(script, is_module, arguments, wishes))


def _start(script: str, is_module: bool, arguments: tuple[str, ...], wishes: Wishes) -> None:
    process = os.getpid()

    @functools.cache
    def watcher() -> Any:
        from torchplan.cli.watcher import Watcher

        return Watcher(*wishes)

    def meet(*call: Any) -> None:
        if os.getpid() == process:  # and not in a DataLoader's worker
            watcher().meet(*call)

    # The script imports torch itself, since it may set variables that torch reads only once.
    after_import("torch", lambda torch: _watch_outermost_calls(torch, meet))
    sys.argv = [script, *arguments]
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))
    try:
        _run_as_main(script, is_module)
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)
    finally:
        if os.getpid() == process and "torch" in sys.modules:
            watcher().finish()


class _Depth(threading.local):
    inside = False


def _watch_outermost_calls(torch: Any, meet: Callable[..., None]) -> None:
    """A global hook would do, but hooks keep layers from being fused."""
    call, depth = torch.nn.Module.__call__, _Depth()

    def watched_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or depth.inside:
            return call(module, *args, **kwargs)
        depth.inside = True
        try:
            meet(module, args, kwargs)
            # A wrapper that has no weights may keep the model where `parameters` does not look.
            depth.inside = next(module.parameters(), None) is not None
            return call(module, *args, **kwargs)
        finally:
            depth.inside = False

    torch.nn.Module.__call__ = watched_call


def _run_as_main(script: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    elif os.path.isdir(script):
        runpy.run_path(script, run_name="__main__")
    else:  # the module outlives the script, for its threads and its atexit functions
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__file__ = os.path.abspath(script)
        exec(compile(Path(script).read_bytes(), main.__file__, "exec"), vars(main))
