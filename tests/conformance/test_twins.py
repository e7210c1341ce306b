"""The family `avx2`, beyond what every candidate promises."""

import copy

import pytest
import torch
from support import assert_close, candidates, conv, holding, image, pinned, ran, rows
from torch import nn

import torchplan
from torchplan.candidates import candidates_for
from torchplan.compiling.call import Call
from torchplan.compiling.call_export import named_for_cpp
from torchplan.native import extension
from torchplan.plan import data_of

pytestmark = pytest.mark.skipif(
    getattr(extension.kernels, "isa", "") != "avx512", reason="needs AVX-512"
)


def use_avx2(monkeypatch):
    monkeypatch.setattr(extension, "kernels", extension.kernel_sets["avx2"])


def twins_in(row):
    return {name: it for name, it in candidates(row).items() if name.startswith("avx2.")}


@torch.no_grad()
@pytest.mark.parametrize("name", ["direct.pixels", "winograd.f4.small"])
def test_a_twin_gives_the_bits_of_the_avx2_kernels(name, monkeypatch):
    (model, other), x = pinned(conv(24), f"avx2.{name}"), image(24)
    result = model(x)
    use_avx2(monkeypatch)
    assert torch.equal(result, pinned(other, name)[0](x))


@torch.no_grad()
@pytest.mark.parametrize("first", ["avx2.direct.pixels", "direct.pixels"])
@pytest.mark.parametrize("second", ["avx2.depthwise", "depthwise"])
def test_neighbours_may_differ_in_their_vectors(first, second):
    model = nn.Sequential(nn.Conv2d(8, 72, 1), nn.ReLU(), conv(72, groups=72), nn.ReLU(), conv(72))
    x = image(side=64)
    model, stock = holding(model, x)
    torchplan.pin(model, "*", "auto")
    torchplan.pin(model, "0", first), torchplan.pin(model, "2", second)
    for _ in range(4):
        assert_close(model(x), stock(x))
    assert ran(model, x).items() >= {("0", "forward"): first, ("2", "forward"): second}.items()


@torch.no_grad()
def test_twins_refuse_other_kernels_and_follow_exclusions(monkeypatch):
    model = conv()
    torchplan.require(model, "*", exclude="winograd")
    found = twins_in(rows(model, image())[0])
    assert found["avx2.winograd.f4.small"]["reasons"] == ["would use winograd, which is excluded"]
    assert found["avx2.direct.pixels"]["status"] == "ok"
    use_avx2(monkeypatch)
    with pytest.raises(
        torchplan.RuleError, match="needs the kernels in use to be avx512, got avx2"
    ):
        pinned(conv(), "avx2")[0](image())


@torch.no_grad()
@pytest.mark.parametrize(("channels", "timed"), [(24, True), (32, False)])
def test_twins_race_only_where_wide_vectors_have_empty_lanes(channels, timed):
    model, x = conv(channels).eval(), image(channels)
    torchplan.tune(model, x)
    assert (twins_in(rows(model, x)[0])["avx2.direct.pixels"]["seconds"] is not None) == timed


@torch.no_grad()
def test_the_original_stands_in_on_other_processors_and_in_packages(monkeypatch):
    x = image()
    model, stock = holding(conv(), x, candidate="avx2.direct.channels")
    plan = torchplan.pin(model, "*", "auto")
    (problem,) = data_of(plan).layers[""].choices
    (twin,) = candidates_for(problem, "avx2.direct.channels")
    assert named_for_cpp(Call("conv2d"), twin, problem).candidate == "direct.channels"
    for expected in ("avx2.direct.channels", "direct.channels"):
        fresh = copy.deepcopy(stock)
        torchplan.apply(fresh, plan, on_miss="error")
        assert ran(fresh, x)["", "forward"] == expected
        use_avx2(monkeypatch)
