"""Models that serve their calls from a copy of themselves, as Ultralytics' do."""

import copy
import types

import pytest
import torch
from support import Call, assert_close, conv, image, ran, tune_regardless
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

import torchplan
from torchplan.planning.bench import Bench

pytestmark = pytest.mark.filterwarnings("error::torchplan.PlanWarning")
X = image()


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(conv(bias=False), nn.BatchNorm2d(8), nn.ReLU(), conv()).eval()
        self.predictor = None

    def working_copy(self):
        net = copy.deepcopy(self.net)
        net[0], net[1] = fuse_conv_bn_eval(net[0], net[1]), nn.Identity()
        return net

    @torch.no_grad()
    def __call__(self, x):
        self.predictor = self.predictor or types.SimpleNamespace(net=self.working_copy())
        return self.predictor.net(x)


class Whole(Detector):
    def working_copy(self):
        return copy.deepcopy(self).run

    def run(self, x):
        return self.net(x)


class Rebuilding(Detector):
    def working_copy(self):
        net = Detector().net
        net.load_state_dict(self.net.state_dict())
        return net


@pytest.fixture(autouse=True)
def direct_wins(monkeypatch):
    monkeypatch.setattr(Bench, "time", lambda _, it: 1e-4 if it.name == "direct.pixels" else 1e-3)


def launches(model, native_calls):
    model(X)
    native_calls.clear()
    assert_close(model(X), Detector()(X))
    return len(native_calls)


@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize(("kind", "example"), [(Detector, lambda m: m(X)), (Whole, X)])
def test_the_copy_is_tuned_and_takes_a_plan_and_is_reset(kind, example, called, native_calls):
    model, other = kind(), kind()
    if called:
        model(X), other(X)
    net, predictor = model.net, model.predictor
    plan = tune_regardless(model, example, backward=False)
    assert model.net is net and model.predictor is predictor and plan.outcome.difference < 1e-5
    assert ran(model, example)["net.3", "forward"] == "direct.pixels"
    torchplan.apply(other, plan)
    assert launches(model, native_calls) == launches(other, native_calls) == 2
    torchplan.reset(model)
    assert launches(model, native_calls) == 0


def test_a_copy_that_is_built_anew_gives_a_warning_whose_way_out_works(native_calls):
    model = Rebuilding()
    with pytest.warns(torchplan.PlanWarning, match="copy of layer 'net'.*call the model once"):
        tune_regardless(model, X)
    model(X)
    tune_regardless(model, X)
    assert launches(model, native_calls) == 2


def test_a_copy_that_the_model_does_not_hold_gives_a_warning_and_is_left_alone():
    model = nn.Sequential(Detector().net, conv()).eval()
    other = copy.deepcopy(model)
    with pytest.warns(torchplan.PlanWarning, match="another copy of the root module"):
        tune_regardless(model, lambda _: other(X))
    with pytest.warns(torchplan.PlanWarning, match="another copy of layer '0'"):
        tune_regardless(model, lambda m: m[1](other[0](X)))
    assert "another copy" in str(torchplan.explain(model, lambda _: other(X)))
    assert not any("forward" in vars(each) for each in other.modules())


def test_an_example_with_no_planned_call_gives_a_warning():
    model = Call(lambda self, x: self.conv(x) if len(x) > 1 else x.sin(), conv=conv()).eval()
    with pytest.warns(torchplan.PlanWarning, match=r"no call that it can plan in example 2 \(1x"):
        tune_regardless(model, X, X[:1])


def test_a_pin_reaches_a_copy_that_exists(native_calls):
    model = Detector()
    model(X)
    torchplan.pin(model, "net.3", "winograd")
    assert launches(model, native_calls) == 1
