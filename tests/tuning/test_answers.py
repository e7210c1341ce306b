"""The whole-model check: every kind of output, gradients, and what is nobody's error."""

import collections
import copy
import dataclasses
import itertools
import types

import numpy
import pytest
import torch
import torch.nn.functional as F
from support import Call, assert_close, conv, gradients, image, tune_regardless
from torch import nn

import torchplan
from torchplan.candidates.attention.backends import call as attend
from torchplan.candidates.conv.stock import Stock
from torchplan.planning.bench import Bench
from torchplan.tuning.answers import Answers, gap_between, values_in


@dataclasses.dataclass(slots=True)
class Record:
    scores: object


class Result:
    """Like a detector's: boxes, and much that does not come from the model."""

    ticks = itertools.count()

    def __init__(self, boxes):
        self.boxes, self.itself, self.names = types.SimpleNamespace(data=boxes), self, {0: "cat"}
        self.picture, self.size = numpy.zeros((4, 4), "uint8"), (4, 4)
        self.speed, self.path = {"inference": next(self.ticks) / 7}, f"{next(self.ticks)}.jpg"


def gap(one, other):
    return gap_between(*([Answers([*values_in(it)], [])] for it in (one, other))).worst


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: y.numpy(),
        lambda y: y.numpy()[::-1],
        lambda y: y.tolist(),
        lambda y: y.max().item(),
        lambda y: y.numpy().max(),
        lambda y: [{"label": "cat", "score": y.max().item()}],
        lambda y: [y[0].tolist(), y[1, :1].tolist()],
        lambda y: numpy.array([y.numpy(), None], dtype=object),
        lambda y: collections.deque([y]),
        lambda y: Record(y.numpy()),
        lambda y: types.SimpleNamespace(inner=Record([y])),
    ],
)
def test_every_kind_of_output_is_compared(wrap):
    y = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    assert gap(wrap(y * 1.25), wrap(y)) == 0.25 and gap(wrap(y), wrap(y)) == 0


def test_a_few_pixels_may_round_the_other_way_and_a_label_may_not():
    pixels = numpy.zeros(1000, "uint8")
    assert gap(numpy.append(pixels[1:], numpy.uint8(1)), pixels) is None
    assert gap([1, 2], [1, 3]) == gap("cat", "dog") == float("inf")


@pytest.fixture
def skewed(registered, monkeypatch):
    """Registers a convolution that wins. It is off by `factor`, or with None rounds otherwise."""
    monkeypatch.setattr(Bench, "time", lambda _, it: 1e-4 if it.name == "skewed" else 1e-3)

    def register(direction, factor):
        class Skewed(torchplan.Candidate):
            name, ops, directions = "skewed", ("conv2d",), (direction,)

            def run(self, problem, *operands):
                if factor is None:
                    return Stock().run(problem, operands[0] * 3, *operands[1:]) / 3
                return Stock().run(problem, *operands) * factor

        registered(Skewed)

    return register


def test_the_difference_is_that_of_the_boxes_and_not_of_the_clock(skewed):
    skewed("forward", 1.00002)
    x = image()
    outcome = tune_regardless(conv().eval(), lambda m: [Result(m(x))]).outcome
    assert not outcome.kept_stock and outcome.difference == pytest.approx(2e-5, rel=0.05)


@pytest.mark.parametrize("wrap", [lambda y: None, lambda y: "done", lambda y: Result(y[:0])])
def test_nothing_to_compare_is_not_a_difference_of_zero(wrap):
    x = image()
    outcome = tune_regardless(conv().eval(), lambda m: wrap(m(x))).outcome
    assert outcome.difference is None and "not compared" in str(outcome)


@pytest.mark.parametrize(
    "use",
    [lambda y: y, lambda y: types.SimpleNamespace(y=y), lambda y: y.square().sum().backward()],
)
def test_gradients_count_in_the_difference(skewed, use):
    skewed("grad_weight", 1.00002)
    x = image()
    outcome = tune_regardless(conv(), lambda m: use(m(x))).outcome
    assert outcome.difference == pytest.approx(2e-5, rel=0.05)


def test_errors_that_add_up_in_the_gradients_are_replaced(skewed):
    skewed("grad_input", 1.00004)
    model, x = nn.Sequential(*(conv(bias=False) for _ in range(8))), image()
    stock = copy.deepcopy(model)
    assert tune_regardless(model, x).outcome.difference < 5e-5
    assert_close(gradients(model, x), gradients(stock, x), 5e-5)


def test_the_rounding_of_16_bit_gradients_is_no_error(skewed):
    skewed("grad_input", None)
    layers = (it for _ in range(12) for it in (conv(bias=False), nn.BatchNorm2d(8), nn.Tanh()))
    model = nn.Sequential(*layers).bfloat16()
    torchplan.pin(model, "*", "torch", op="batch_norm")
    torchplan.pin(model, "*", forward="torch", grad_weight="torch", op="conv")
    torchplan.require(model, "*", tolerance=1e-2)
    outcome = tune_regardless(model, image().bfloat16()).outcome
    assert not outcome.kept_stock and outcome.difference > 5e-3


def test_a_relu_that_rounding_tips_is_no_error(skewed):
    skewed("forward", 1.00001)
    layer, x = conv(), image()
    brink = layer(x).detach() * 1.000005
    model = Call(lambda self, x: (y := self.conv(x)) + F.relu(y - brink), conv=layer)
    outcome = tune_regardless(model, x).outcome
    assert not outcome.kept_stock and outcome.difference < 2e-5


@pytest.mark.parametrize(("factor", "kept"), [(1, True), (1.00008, False)])
def test_other_dropout_masks_are_no_error_and_hide_none(registered, monkeypatch, factor, kept):
    class OwnMasks(torchplan.Candidate):
        name, ops, directions = "masks", ("scaled_dot_product_attention",), ("backward",)

        def run(self, problem, *operands):
            if operands[4]:
                torch.rand(1)
            return attend(operands, False, False) * factor

    def forward(self, x):
        return F.dropout(F.scaled_dot_product_attention(*[self.project(x)] * 3, dropout_p=0.5))

    registered(OwnMasks)
    monkeypatch.setattr(Bench, "time", lambda _, it: 1e-4 if it.name == "masks" else 1e-3)
    plan = tune_regardless(Call(forward, project=nn.Linear(12, 12)), image())
    assert ("masks" in str(plan).partition("stock kept")[0]) == kept
    assert plan.outcome.difference < 5e-5
