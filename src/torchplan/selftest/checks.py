"""Checks of what surrounds the kernels: plans, limits, streams and devices."""

import contextlib
import copy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

import torchplan
from torchplan.common import accuracy
from torchplan.common.trees import tensors_in

_TOLERANCE = 1e-4
_MIB = 1 << 20
_ALGORITHMS = ("cudnn.standard", "cudnn.persistent", "cudnn.persistent_small")
_REPLAY = "import sys; from torchplan.selftest.checks import replay; replay(*sys.argv[1:])"

Part = tuple[str, Callable[[], None]]


class Fault(Exception):
    pass


class Skip(Exception):
    pass


def _expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Fault(otherwise)


def _need_cards(device: str, count: int = 1) -> None:
    if not device.startswith("cuda") or torch.cuda.device_count() < count:
        raise Skip("needs a CUDA device" if count == 1 else f"needs {count} CUDA devices")


def _cnn() -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.Conv2d(16, 32, 3, padding=1), nn.Tanh(), nn.ConvTranspose2d(32, 8, 2, 2)]
    return nn.Sequential(*layers)


def _images(side: int = 20, batch: int = 4) -> Tensor:
    return torch.randn(batch, 16, side, side, generator=torch.Generator().manual_seed(1))


def _step(model: nn.Module, x: Any) -> list[Tensor]:
    """The outputs, and the gradients of the weights."""
    outputs = [it for it in tensors_in(model(x)) if it.is_floating_point()]
    loss = sum(it.square().sum() for it in outputs)
    return [*(it.detach() for it in outputs), *torch.autograd.grad(loss, [*model.parameters()])]  # type: ignore[arg-type]


def _compare(results: list[Tensor], wide: nn.Module, x: Any) -> None:
    expected = _step(wide, x.to("cpu", torch.float64))
    error = accuracy.joint_error([it.cpu() for it in results], expected)
    _expect(error <= _TOLERANCE, f"is off by {error:.1e} of the largest value")


def _pinned(model: nn.Module, device: str, candidate: str = "") -> tuple[nn.Module, nn.Module]:
    """With a float64 copy on the CPU."""
    wide = copy.deepcopy(model).double()
    torchplan.pin(model.to(device), "*", candidate or ("direct" if device == "cpu" else "cudnn"))
    return model, wide


def _ran(model: nn.Module, x: Tensor) -> list[str]:
    return [row["ran"] for row in torchplan.explain(model, x).to_dict()["rows"]]


def replay(device: str, folder: str) -> None:
    """The other process's side of `_replay`."""
    torch.backends.cudnn.allow_tf32 = False
    model, x = _cnn().to(device), _images().to(device)
    torchplan.apply(model, Path(folder, "plan.json"), on_miss="error")
    torch.save((_step(model, x), _ran(model, x)), Path(folder, "results.pt"))


def _replay(device: str) -> Iterator[Part]:
    def check() -> None:
        (model, wide), x = _pinned(_cnn(), device), _images().to(device)
        torchplan.tune(model, x, deterministic=True)
        torchplan.pin(model, "0", forward=_ran(model, x)[0])
        _compare(results := _step(model, x), wide, x)
        with tempfile.TemporaryDirectory() as folder:
            torchplan.plan_of(model).save(Path(folder, "plan.json"))
            command = [sys.executable, "-c", _REPLAY, device, folder]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            _expect(not done.returncode, f"the new process said: {done.stderr[-300:]}")
            again, ran = torch.load(Path(folder, "results.pt"))
        _expect(ran == _ran(model, x), f"the new process ran {ran}")
        _expect(all(map(torch.equal, again, results)), "the new process got other bits")

    yield "a pinned engine gives the same bits in a new process", check


def _recurrent(device: str) -> Iterator[Part]:
    def check(candidate: str, lengths: list[int]) -> None:
        if candidate.startswith("cudnn"):
            _need_cards(device)
        x: Any = pack_padded_sequence(torch.randn(9, len(lengths), 32), lengths)
        try:
            model, wide = _pinned(nn.LSTM(32, 32, 2), device, candidate)
            results = _step(model, x.to(device))
        except torchplan.RuleError as error:
            reason = str(error).splitlines()[1].strip()
            raise (
                Skip(reason) if "refuses" in reason or "cannot take" in reason else error
            ) from None
        _compare(results, wide, x)

    for name in ("aten.native", "cudnn", *_ALGORITHMS):
        for kind, lengths in (("even", [9] * 8), ("uneven", [9, 9, 7, 6, 4, 4, 2, 1])):
            yield f"{name} on {kind} sequences", lambda it=name, own=lengths: check(it, own)  # type: ignore[misc]


@contextlib.contextmanager
def _within(limit: int, device: str, what: str) -> Iterator[None]:
    torch.cuda.reset_peak_memory_stats(device)
    yield
    peak = torch.cuda.max_memory_allocated(device)
    _expect(peak <= limit, f"{what} took {peak / _MIB:.1f} MiB, over {limit / _MIB:.1f}")


def _memory(device: str) -> Iterator[Part]:
    def check() -> None:
        _need_cards(device)
        model = nn.Sequential(*(nn.Conv2d(it, 64, 5, padding=2) for it in (16, 64, 64)))
        model, x = model.to(device).eval(), _images(96, 16).to(device)
        limit = torch.cuda.memory_allocated(device) + 224 * _MIB  # an unfolded input takes 900
        with _within(limit, device, "tuning"):
            torchplan.tune(model, x, max_memory=limit, budget=15)
        with _within(limit, device, "a call"), torch.no_grad():
            model(x)

    yield "max_memory bounds the allocator's peak", check


def _determinism(device: str) -> Iterator[Part]:
    def check() -> None:
        larger = nn.Upsample(scale_factor=2, mode="bilinear")
        model = nn.Sequential(_cnn(), larger, nn.AdaptiveAvgPool2d(7))
        wide, x = copy.deepcopy(model).double(), _images().to(device)
        torchplan.require(model.to(device), "*", deterministic=True)
        torchplan.tune(model, x, budget=15)
        _compare(first := _step(model, x), wide, x)
        same = (all(map(torch.equal, _step(model, x), first)) for _ in range(10))
        _expect(all(same), "a step gave other bits than the first")
        _expect(not torch.are_deterministic_algorithms_enabled(), "a global flag was set")

    yield "deterministic layers repeat their bits", check


def _on_each_model(
    check: Callable[[nn.Module, nn.Module, Tensor], None], device: str
) -> list[Part]:
    def run(model: nn.Module, candidate: str, x: Tensor) -> None:
        _need_cards(device)
        check(*_pinned(model, device, candidate), x.to(device))

    return [
        ("convolutions", lambda: run(_cnn(), "cudnn", _images())),
        ("an LSTM", lambda: run(nn.LSTM(16, 32, 2), _ALGORITHMS[0], torch.randn(10, 4, 16))),
    ]


def _streams(device: str) -> Iterator[Part]:
    def check(model: nn.Module, wide: nn.Module, x: Tensor) -> None:
        _step(model, x)  # the first use is checked, which waits for the device
        late, square = torch.zeros_like(x), torch.zeros(4096, 4096, device=device)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(30):  # so that a launch on another stream would overtake the copy
                square = square @ square
            results = _step(model, late.copy_(x))
        torch.cuda.synchronize()
        _compare(results, wide, x)

    yield from _on_each_model(check, device)


def _graphs(device: str) -> Iterator[Part]:
    def check(model: nn.Module, wide: nn.Module, x: Tensor) -> None:
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                _step(model, x)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            results = _step(model, x)
        for _ in range(2):  # the second time, the plan is gone
            x.normal_()
            graph.replay()
            _compare(results, wide, x)
            torchplan.reset(model)

    yield from _on_each_model(check, device)


def _two_cards(device: str) -> Iterator[Part]:
    def check(devices: list[str]) -> None:
        _need_cards(device, 2)
        (model, wide), x = _pinned(_cnn(), "cuda:0"), _images()
        torchplan.place(model, devices, after=["1"] if devices[1:] else None)
        _compare(_step(model, x), wide, x)
        _expect(torch.cuda.current_device() == 0, "the current device has changed")
        places = {str(it.device) for it in model.parameters()}
        _expect(places == set(devices), f"the weights are on {places}")

    yield "a model on a card that is not the current one", lambda: check(["cuda:1"])
    yield "a model split over two", lambda: check(["cuda:0", "cuda:1"])


CHECKS: dict[str, Callable[[str], Iterator[Part]]] = {
    "replay": _replay,
    "recurrent": _recurrent,
    "memory": _memory,
    "determinism": _determinism,
    "streams": _streams,
    "graphs": _graphs,
    "placement": _two_cards,
}
