import functools
import itertools
import logging
import sys

import hypothesis
import pytest
import torch

import torchplan
from torchplan import cli
from torchplan.graph.program import Program
from torchplan.native import extension, system
from torchplan.native.conv import NativeConv
from torchplan.native.fused import CONV, TRANSPOSED_CONV, NativeFused
from torchplan.runtime.choosing import Choosing

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# pytest would give this logger a handler, and so have Dynamo describe all that it does.
logging.getLogger("torch.__trace").propagate = True

_serial = itertools.count()


@functools.cache
def hub_answers():
    try:
        import huggingface_hub

        return bool(huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "config.json"))
    except (ImportError, OSError):
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("pretrained") and not hub_answers():
        pytest.skip("needs huggingface.co")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Every test starts with an empty timing store, on a machine that seems idle."""
    folder = tmp_path_factory.getbasetemp() / f"cache-{next(_serial)}"
    monkeypatch.setenv("TORCHPLAN_CACHE", str(folder))
    monkeypatch.setattr(system, "seconds_waited", lambda: 0.0)
    return folder


@pytest.fixture
def native_calls(monkeypatch):
    """Grows by one item for each launch of one of our convolution or GEMM kernels."""
    calls = []

    def counting(method):
        def counted(self, *arguments, **keywords):
            calls.append(self.packing)
            return method(self, *arguments, **keywords)

        return counted

    for name in ("launch", "run_unpacked"):
        monkeypatch.setattr(NativeConv, name, counting(getattr(NativeConv, name)))

    def counting_fused(method):
        def counted(self, *arguments):
            calls.extend(["fused layer"] * (self.parts.kernel in (CONV, TRANSPOSED_CONV)))
            return method(self, *arguments)

        return counted

    for name in ("forward", "backward"):
        monkeypatch.setattr(NativeFused, name, counting_fused(getattr(NativeFused, name)))

    def run(self, *arguments, original=Program.run, **keywords):
        calls.extend(packings.get(self, ()))
        return original(self, *arguments, **keywords)

    def lower(self, original=Choosing.lower, **keywords):
        lowered = original(self, **keywords)
        kernels = (step.kernel.fused for step in lowered.steps.values())
        packings[lowered.program] = [each.packing for each in kernels if each]
        return lowered

    packings = {}
    monkeypatch.setattr(Choosing, "lower", lower)
    monkeypatch.setattr(Program, "run", run)
    return calls


@pytest.fixture
def registered():
    """Registers candidates for the length of a test."""
    names = set()

    def register(candidate):
        names.add(candidate.name)
        return torchplan.register(candidate)

    yield register
    for name in names:
        torchplan.unregister(name)


# A third instruction set is left to the sweep, which keeps the usual run short.
@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.sweep] * (at > 1))
        for at, name in enumerate(extension.kernel_sets)
    ]
)
def isa(request, monkeypatch):
    monkeypatch.setattr(extension, "kernels", extension.kernel_sets[request.param])
    return extension.kernels


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command line in an empty folder, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["torchplan", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run
