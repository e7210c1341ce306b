import collections
import fcntl
import filecmp
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import Block, Call, conv, holding, image, pinned
from torch import nn

import torchplan

ROOT = Path(__file__).parents[2]
SANITIZER = os.environ.get("TORCHPLAN_SANITIZE", "")  # "address" or "thread", for the C++ build


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Graphs from Inductor's cache would hide the pass that is under test."""
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1):
        yield


@pytest.fixture(scope="session")
def manual():
    """The code blocks of docs/cpp.md, by language."""
    blocks = collections.defaultdict(list)
    page = (ROOT / "docs" / "cpp.md").read_text()
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        blocks[language].append(code)
    return blocks


@pytest.fixture(scope="session")
def shell():
    """Runs commands in a folder that is kept, so that a second build has little to do."""
    folder, python = (
        ROOT / "build" / f"cpp-{torch.__version__}{SANITIZER}",
        shlex.quote(sys.executable),
    )
    folder.mkdir(parents=True, exist_ok=True)
    prelude = f'python() {{ {python} "$@"; }}; torchplan() {{ python -m torchplan "$@"; }}'

    path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])

    def run(commands):
        environment = {"CMAKE_BUILD_PARALLEL_LEVEL": "2"} | os.environ | {"PATH": path}
        script = ["bash", "-ec", f"{prelude}\n{commands}"]
        done = subprocess.run(script, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run.folder = folder
    return run


@pytest.fixture(scope="session", autouse=True)
def building(request, manual, shell):
    """The C++ build, which goes on beside the tests that do not need it."""

    def build():
        """Against a copy of the package that pip has installed."""
        site = shell.folder / "site"
        install = "python -m pip install -q --no-build-isolation --no-deps --no-compile --upgrade"
        shell(f"{install} --target site.new {shlex.quote(str(ROOT))}")
        for old in [it for it in site.rglob("*") if it.is_file()]:
            if not (site.with_name("site.new") / old.relative_to(site)).exists():
                old.unlink()
        shell("cp -rTpu site.new site && rm -r site.new")  # what is as it was is not built again
        # The cache has the kernels under the checkout's paths, and they take minutes to compile.
        kernels = site / "torchplan/csrc/kernels", ROOT / "csrc/kernels"
        names = sorted(os.listdir(kernels[1]))
        assert filecmp.cmpfiles(*kernels, names, shallow=False)[0] == names
        launcher = shell.folder / "launch"
        cache = os.environ.get("CMAKE_CXX_COMPILER_LAUNCHER", "")
        swap = "from={} to={}".format(*(shlex.quote(f"{it}/") for it in kernels))
        launcher.write_text(f'#!/usr/bin/env bash\n{swap}\nexec {cache} "${{@/#"$from"/$to}}"\n')
        launcher.chmod(0o755)
        driver = Path(__file__).with_name("driver.cmake")
        options = [
            f"-DCMAKE_PROJECT_torchplan_examples_INCLUDE={driver}",
            f"-DCMAKE_CXX_COMPILER_LAUNCHER={launcher}",
            f"-DTORCHPLAN_SANITIZE={SANITIZER}",
        ]
        paths = shlex.quote(f"site:{Path(torch.__file__).parents[1]}")
        prelude = [
            f'python() {{ PYTHONPATH={paths} {shlex.quote(sys.executable)} -S "$@"; }}',
            f"options=({shlex.join(options)})",
            'cmake() { [ $1 = --build ] || set -- "$@" "${options[@]}"; command cmake "$@"; }',
        ]
        shell("\n".join([*prelude, manual["sh"][0]]))
        assert str(site) in (shell.folder / "build/CMakeCache.txt").read_text()
        return shell.folder / "build"

    def build_alone():
        with (shell.folder / "lock").open("w") as lock:  # each of pytest's workers comes here
            fcntl.flock(lock, fcntl.LOCK_EX)
            return build()

    wanted = any("built" in getattr(item, "fixturenames", ()) for item in request.session.items)
    with ThreadPoolExecutor() as pool:
        yield pool.submit(build_alone) if wanted else None


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    """An exported model of any size, with programs and a library's layer."""

    def forward(m, x):
        y = m.pool(m.block(m.stem(x)))
        y = m.merge(F.relu(m.norm(torch.cat([m.up(y), m.side(x)], 1))))
        return m.linear(F.gelu(y).mean((2, 3)))

    torch.manual_seed(0)
    parts = {"stem": conv(), "block": Block(), "pool": nn.MaxPool2d(2), "side": conv()}
    parts |= {"up": nn.ConvTranspose2d(8, 8, 2, 2), "norm": nn.BatchNorm2d(16)}
    model = Call(forward, **parts, merge=nn.Conv2d(16, 8, 3), linear=nn.Linear(8, 4))
    path, x = tmp_path_factory.mktemp("export") / "model.pt2", image()
    with mock.patch.dict(os.environ, TORCHPLAN_CACHE=str(path.parent)):
        model, stock = holding(model, x)
    pins = {"block": "winograd", "pool": "simd", "up": "direct", "side": "onednn.prepacked"}
    for layer, candidate in (pins | {"linear": "gemm"}).items():
        torchplan.pin(model, layer, candidate)
    with torch.no_grad():
        result = torchplan.export(model, x, path, dynamic=[0, 2, 3])
        return SimpleNamespace(result=result, path=path, x=x, y=stock(x), stock=stock)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(20, 8), nn.LSTM(8, 8, 2, batch_first=True)
        self.gru = nn.GRU(8, 8, batch_first=True, bidirectional=True)
        self.untuned = nn.RNN(16, 16, batch_first=True)
        self.query, self.head = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, tokens, state, *, mask):
        y, (h, _) = self.lstm(self.embed(tokens), (state, state.cos()))
        y = self.untuned(self.gru(y)[0])[0]
        q = self.query(y).unflatten(2, (2, 8)).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, q, q, mask[:, None, None])
        return {"scores": self.head(y.transpose(1, 2).flatten(2)), "h": h}


@pytest.fixture(scope="session")
def sequences(tmp_path_factory):
    """The same for a model of tokens, with recurrent layers, attention and a narrow layer."""

    torch.manual_seed(0)
    model, stock = pinned(Sequences().eval(), "gemm.cell", ["lstm", "gru"])
    torchplan.pin(model, "", "simd", op="attention"), torchplan.pin(model, "query", "int16")

    def inputs(batch, length):
        mask = torch.ones(batch, length, dtype=torch.bool).tril(length // 2)
        return (torch.randint(20, (batch, length)), torch.randn(2, batch, 8)), {"mask": mask}

    path, (args, kwargs) = tmp_path_factory.mktemp("export") / "sequences.pt2", inputs(1, 6)
    axes = {0: [0, 1], 1: [1], "mask": [0, 1]}
    result = torchplan.export(model, lambda m: m(*args, **kwargs), path, dynamic=axes)
    return SimpleNamespace(result=result, path=path, inputs=inputs, stock=stock)


@pytest.fixture
def spoilt(package, tmp_path):
    """Makes copies of the package: damaged, cut short, or in need of unheard-of instructions."""
    whole = package.path.read_bytes()
    middle = len(whole) // 2
    kinds = {
        "damaged": whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :],
        "cut": whole[:middle],
        "later": whole.replace(b'"format": 2, "machine"', b'"format": 9, "machine"'),
        "foreign": whole.replace(b'"needs": [', b'"needs": ["avx4096", ').replace(b", ]}", b"]}"),
    }
    for name, data in kinds.items():
        (tmp_path / f"{name}.pt2").write_bytes(data)
    return {name: str(tmp_path / f"{name}.pt2") for name in kinds}
