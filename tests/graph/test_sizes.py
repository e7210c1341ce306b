"""One program at many sizes."""

import copy
import gc
import random

import pytest
import torch
import torch.nn.functional as F
from fusing import assert_like_stock, captured, norm
from support import Call, assert_close, conv, tune_regardless
from torch import nn

import torchplan
from torchplan.attaching.attach import dispatcher_of
from torchplan.graph.sizes import Sizes, decoded
from torchplan.graph.strided import Strided


def _a_view(chance, rank):
    """It takes a tensor or a Strided."""
    axis, other = chance.randrange(-rank, rank), chance.randrange(rank)
    start, stop = (chance.choice([None, -9, -2, -1, 0, 1, 2, 9]) for _ in range(2))
    part = slice(start, stop, chance.choice([None, 2, 3]))

    def reshaped(it):
        shape = (*it.shape[:other], *it.shape[other + 2 :])
        shape = (*shape[:other], it.shape[other] * (*it.shape, 1)[other + 1], *shape[other:])
        return it.viewed(shape) if isinstance(it, Strided) else it.view(shape)

    return chance.choice(
        [
            lambda it: it[(slice(None),) * other + (part,)],
            lambda it: it[..., None, part],
            lambda it: it[None].expand(3, *it.shape[:-1], -1),
            lambda it: it.transpose(axis, other),
            lambda it: it.movedim(axis, other),
            lambda it: it.chunk(2, axis)[-1],
            lambda it: it.split(2, axis)[0],
            lambda it: it[None].select(axis, -1),
            lambda it: it.narrow(axis, -1, 1),
            reshaped,
        ]
    )


def test_views_in_symbols_are_torchs_wherever_their_conditions_hold():
    compared = 0
    for seed in range(400):
        chance, sizes = random.Random(seed), Sizes()
        first = [chance.randint(2, 7) for _ in range(2)]
        batch, length = (sizes.symbol(f"s{at}", f"given[{at}]", it) for at, it in enumerate(first))
        view, tensor = Strided.dense((batch, length, 6)), torch.empty(*first, 6)
        steps = []
        while view and len(steps) < 3:
            steps.append(_a_view(chance, tensor.dim()))
            try:
                tensor = steps[-1](tensor)
            except RuntimeError:
                assert steps[-1](view) is None
                view = None
            else:
                view = steps[-1](view) if tensor.numel() else None
        if view is None or not all(it > 0 for it in view.shape):
            continue
        codes, evaluate = sizes.encoded([view.shape, view.strides, [view.offset]]), sizes.compiled()
        for given in [first, *([chance.randint(2, 12) for _ in range(2)] for _ in range(6))]:
            if (values := evaluate(given)) is not None:
                expected = whole = torch.arange(given[0] * given[1] * 6).view(*given, 6)
                for step in steps:
                    expected = step(expected)
                shape, strides, (offset,) = (decoded(it, values) for it in codes)
                assert whole.as_strided(shape, strides, offset).equal(expected), seed
                compared += given != first
    assert compared > 800


def _detector(self, x):
    x = self.stem(x)
    small = self.down(F.max_pool2d(x, 3, 1, 1))
    both = torch.cat([x, F.interpolate(small, scale_factor=2.0)], 1)
    return self.head(both) * self.gate(both).sigmoid(), both.mean((2, 3))


def test_images_of_any_size_share_a_program(made):
    parts = {
        "stem": nn.Sequential(conv(), norm(), nn.SiLU(), conv(groups=8)),
        "down": nn.Conv2d(8, 8, 3, 2, 1),
        "head": nn.Conv2d(16, 8, 3, padding=1),
        "gate": nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 8, 1)),
    }
    model, stock = captured(Call(_detector, **parts))
    torchplan.pin(model, "head", "winograd.f4")
    for sides in [(8, 8), (120, 196), (110, 106), (128, 128), (34, 400), (250, 64)]:
        assert_like_stock(model, stock, torch.randn(1, 8, *sides))
    assert made() == (2, 2)


@torch.no_grad()
def test_a_plan_for_two_images_is_captured_once_for_small_and_large(made):
    stock = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 8, 1)).eval()
    tuned, model = copy.deepcopy(stock), copy.deepcopy(stock)
    torchplan.pin(tuned, "*", "direct.pixels")
    torchplan.apply(
        model, tune_regardless(tuned, torch.randn(1, 3, 20, 20), torch.randn(1, 3, 30, 24))
    )
    before = made()[0]
    for sides in [(21, 21), (12, 40), (90, 90), (200, 150)]:  # across stock's own thresholds
        assert_like_stock(model, stock, torch.randn(1, 3, *sides))
    assert made()[0] - before == 1


def test_a_size_that_is_a_factor_is_not_taken_for_a_constant():
    model, stock = captured(Call(lambda self, x: self.fc(x) / x.shape[1], fc=nn.Linear(8, 8)))
    for length in (3, 5, 7):
        assert_like_stock(model, stock, torch.randn(2, length, 8))


def test_inputs_with_other_strides_get_their_own_reading():
    model, stock = captured(nn.Sequential(nn.Linear(8, 8), nn.ReLU()))
    for length, room in [(3, 3), (5, 9), (4, 20), (6, 6), (7, 8)]:
        assert_like_stock(
            lambda x, n=length: model(x[:, :n]),
            lambda x, n=length: stock(x[:, :n]),
            torch.randn(2, room, 8),
        )


@torch.no_grad()
def test_each_range_of_sizes_keeps_its_own_choice(native_calls):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU()).eval()
    torchplan.pin(model, "*", "gemm")
    tune_regardless(model, torch.randn(2, 4, 32), torch.randn(2, 400, 32))
    choices = dispatcher_of(model[0]).layer.plan.choices
    for problem, name in zip(
        sorted(choices, key=lambda it: it.rows), ["gemm.rows", "gemm.adaptive"], strict=True
    ):
        choices[problem] = choices[problem].with_candidate(name)
    torchplan.apply(model, torchplan.plan_of(model))
    for length, kernel in [(5, "direct"), (300, "product"), (9, "direct"), (90, "product")]:
        model(torch.randn(2, length, 32))
        assert native_calls[-1].startswith(kernel)


@torch.no_grad()
def test_a_strict_plan_still_refuses_another_length():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU()).eval()
    tune_regardless(model, torch.randn(2, 4, 32), on_miss="error")
    model(torch.randn(2, 4, 32))
    with pytest.raises(torchplan.PlanError, match="2x5x32"):
        model(torch.randn(2, 5, 32))


@torch.no_grad()
def test_a_thousand_shapes_leave_nothing_behind(made):
    model, _ = captured(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)))

    def objects_after(lengths):
        for length in lengths:
            model(torch.zeros(2 + length % 3, length, 8))
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(2, 200))
    assert objects_after(range(200, 1200)) < before + 200
    assert made() == (1, 1)


def test_a_size_that_is_one_at_first():
    model, stock = captured(nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2)))
    for side in (16, 4, 12):
        assert_like_stock(model, stock, torch.randn(2, 3, side, side))


@torch.no_grad()
def test_a_batch_at_which_stock_changes_its_layout(monkeypatch):
    def forward(m, x):
        y = m.conv(x)
        return y * (2 if y.is_contiguous() else 3)

    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model, stock = captured(Call(forward, conv=nn.Conv2d(4, 4, 3)))
    for batch in (2, 3, 17):
        x = torch.randn(batch, 4, 8, 8).contiguous(memory_format=torch.channels_last)
        assert_close(model(x), stock(x))
