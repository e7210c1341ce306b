"""Runs each family and each check in a process of its own, so that a crash costs only that one."""

import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import msgspec
import torch

import torchplan
from torchplan.candidates import libraries
from torchplan.errors import FallbackWarning, summarize
from torchplan.native import extension
from torchplan.nouns.machine import Machine
from torchplan.selftest.checks import CHECKS, Fault, Skip
from torchplan.selftest.families import Report, check_family, families
from torchplan.selftest.result import Result, without_paths

SECONDS = 280  # for everything
_JOB_SECONDS = 120
_THREADS, _MOST_JOBS = 2, 4  # in each process, and at once


class Job(NamedTuple):
    device: str
    subject: str


def devices() -> list[str]:
    """One card of each model."""
    names = [*map(torch.cuda.get_device_name, range(torch.cuda.device_count()))]
    return [*(f"cuda:{names.index(it)}" for it in dict.fromkeys(names)), "cpu"]


def subjects() -> list[str]:
    return [*CHECKS, *families()]


def environment() -> dict[str, Any]:
    found = {
        name: detail if has else None for name, (has, detail) in libraries.availability().items()
    }
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        "torchplan": f"{torchplan.__version__}+{extension.build_id()}",
        "python": sys.version.split()[0],
        "machine": msgspec.to_builtins(Machine.here()),
        "instructions": [it for it in ("vnni", "bfloat16") if extension.has(it)],
        "libraries": {name: it and without_paths(it) for name, it in found.items()},
        "cards": [f"{it.name}, capability {it.major}.{it.minor}" for it in cards],
    }


def _run_check(job: Job, report: Report) -> None:
    for what, check in CHECKS[job.subject](job.device):
        report(what)
        try:
            check()
            report(Result(*job, "passed", what))
        except Skip as reason:
            report(Result(*job, "skipped", what, str(reason)))
        except Exception as error:
            detail = str(error) if isinstance(error, Fault | torchplan.Error) else summarize(error)
            report(Result(*job, "failed", what, detail))


def _work(job: Job, modules: Sequence[str], path: list[str], store: str, pipe: Connection) -> None:
    sys.path[:], os.environ["TORCHPLAN_CACHE"] = path, store
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", FallbackWarning if job.subject in CHECKS else ResourceWarning)
    torch.set_num_threads(_THREADS)
    torch.backends.cudnn.allow_tf32 = job.subject not in CHECKS
    try:
        for name in modules:
            importlib.import_module(name)
        if job.device != "cpu":
            torch.cuda.set_device(job.device)
        _run_check(job, pipe.send) if job.subject in CHECKS else check_family(*job, pipe.send)
    except Exception as error:
        pipe.send(Result(*job, "failed", "", summarize(error)))
    pipe.send(None)


def _in_own_process(
    job: Job, context: Any, modules: Sequence[str], deadline: float
) -> list[Result]:
    if time.monotonic() > deadline:
        return [Result(*job, "skipped", "", "the time was up")]
    results, running, hung = list[Result](), "", time.monotonic() + _JOB_SECONDS
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as store, ours:
        process = context.Process(target=_work, args=(job, modules, sys.path, store, theirs))
        process.start()
        theirs.close()
        try:
            while ours.poll(max(min(hung, deadline) - time.monotonic(), 0)):
                if (message := ours.recv()) is None:
                    return results or [Result(*job, "skipped", "", "no case is for it")]
                if isinstance(message, str):
                    running, hung = message, time.monotonic() + _JOB_SECONDS
                else:
                    results.append(message)
            if hung < deadline:
                return [*results, Result(*job, "failed", running, f"hung for {_JOB_SECONDS} s")]
            return [
                *results,
                Result(*job, "skipped", f"{running}, and the rest", "the time was up"),
            ]
        except EOFError:
            process.join()
            ended = f"ended its process, with status {process.exitcode}"
            return [*results, Result(*job, "failed", running, ended)]
        finally:
            process.kill()
            process.join()


def run(jobs: Sequence[Job], modules: Sequence[str]) -> Iterator[list[Result]]:
    """The results of each job, in order. `modules` register candidates when they are imported."""
    deadline, context = time.monotonic() + SECONDS, multiprocessing.get_context("forkserver")
    sys.warnoptions.append("ignore:Failed to initialize NumPy")  # which the server inherits
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    at_once = min(max((os.cpu_count() or 1) // _THREADS, 1), _MOST_JOBS)
    with ThreadPoolExecutor(at_once) as pool:
        for results in pool.map(lambda it: _in_own_process(it, context, modules, deadline), jobs):
            yield [msgspec.structs.replace(it, detail=without_paths(it.detail)) for it in results]
