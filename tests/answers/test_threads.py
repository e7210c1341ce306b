"""Once a writer has returned, every later call uses the new weights, whatever ran meanwhile."""

import random
import threading

import pytest
import torch
from fusing import assert_like_stock, captured, sequential
from fuzzing import fuzz, while_serving
from support import assert_close, conv, image, pinned
from torch import nn

import torchplan
from torchplan.native.conv import NativeConv
from torchplan.runtime import turns


def layers():
    return nn.Sequential(conv(64), nn.BatchNorm2d(64), nn.ReLU(), conv(64)).eval()


@pytest.mark.parametrize("set_up", [captured, pinned])
@pytest.mark.parametrize("seed", range(3))
def test_checkpoints_that_are_loaded_while_requests_run(seed, set_up):
    (model, stock), x, chance = set_up(layers()), image(64, side=6), random.Random(seed)
    checkpoints = [layers().state_dict() for _ in range(3)]

    def load():
        for checkpoint in chance.sample(checkpoints, 3):
            model.load_state_dict(checkpoint)
            chance.random() < 0.3 and torchplan.refresh(model)
        stock.load_state_dict(checkpoint)

    for _ in range(12):
        while_serving(model, x, load, chance.random() / 500)
        with torch.no_grad():
            assert_close(model(x), stock(x))


@pytest.mark.parametrize("set_up", [captured, pinned])
@pytest.mark.parametrize("moment", range(4))
@torch.no_grad()
def test_a_write_while_a_weight_is_packed_or_checked_that_is_undone_later(
    set_up, moment, monkeypatch
):
    (model, stock), x, packings = set_up(layers()), image(64, side=6), []

    def pack(self, weight, original=NativeConv.pack):
        if len(packings) == moment:
            model[0].weight.data.neg_(), model[3].weight.data.neg_()
        packings.append(self)
        return original(self, weight)

    monkeypatch.setattr(NativeConv, "pack", pack)
    model(x), torchplan.refresh(model), model(x)
    assert len(packings) > moment
    model[0].weight.data.neg_(), model[3].weight.data.neg_()
    assert_close(model(x), stock(x))


@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_that_is_changed_at_random(seed):
    fuzz(seed, changes=5)


def test_a_thread_that_never_ends_its_turn_holds_nobody_up():
    model, stock = sequential()
    stuck = threading.Thread(target=turns.take)
    stuck.start(), stuck.join()
    assert_like_stock(model, stock, image())
    with pytest.raises(RuntimeError), torch.no_grad():
        model(torch.ones(1))
    assert not turns._lock.locked()
