"""Every row of FUNCTIONS is tested here, with its default arguments, against float64."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from support import Call, assert_close, pinned, rows
from torch import nn

from torchplan.graph.functions import FUNCTIONS

pytestmark = pytest.mark.native


def around(function, channels):
    """The function between a layer, which makes a graph, and the exact result of that layer."""

    def forward(self, x, y):
        return function(y + 0 * self.layer(x)), function(y[..., 1:])

    return pinned(Call(forward, layer=nn.Conv2d(1, channels, 1)).eval(), "fused", op="conv2d")[0]


@torch.no_grad()
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_agrees_with_torch(name, isa):
    options = {"dim": 1} if "dim" in inspect.signature(FUNCTIONS[name]).parameters else {}
    call = getattr(F, name, None) or getattr(torch, name)
    model, x = around(lambda it: call(it, **options), 37), torch.ones(2, 1, 9, 8)
    y = torch.randn(2, 37, 9, 8)
    assert {row["ran"] for row in rows(model, (x, y)) if row["op"] == name} == {"executor"}
    for scale in (1e-6, 0.3, 5, 200):
        expected = [call((scale * it).double(), **options) for it in (y, y[..., 1:])]
        for got, wanted in zip(model(x, scale * y), expected, strict=True):
            known = wanted.float().isfinite()
            assert_close(got[known], wanted[known], 2e-6)
    y[0, 36, 0, 0], y[0, 0, 1, 1], y[1, 5, 2, 2], y[1, :, 3, 3] = math.nan, math.inf, -math.inf, 0
    torch.testing.assert_close(model(x, y)[0], call(y, **options), equal_nan=True)


@torch.no_grad()
@pytest.mark.parametrize(
    ("function", "native"),
    [
        (lambda x: F.elu(x * 2, 0.3, inplace=True), True),
        (lambda x: x.flatten(2).softmax(-1), True),
        (lambda x: F.normalize(x, dim=-1, eps=3), True),
        (lambda x: F.normalize(x, p=1), False),
        (lambda x: F.normalize(x, dim=(2, 3)), False),
        (lambda x: F.softmax(x[:, :2], 1), False),
    ],
)
def test_other_arguments(function, native):
    model, arguments = around(function, 8), (torch.ones(2, 1, 40, 40), torch.randn(2, 8, 40, 40))
    assert_close(model(*arguments)[0], function(arguments[1]), 2e-6)
    ran = {row["ran"] for row in rows(model, arguments) if row["op"] in FUNCTIONS}
    assert ran == {"executor" if native else "torch"}
