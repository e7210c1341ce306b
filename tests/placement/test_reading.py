import pytest
import torch
import torch.nn.functional as F
from placed import Stretch, placed
from support import Block, assert_close, image
from torch import nn

from torchplan.native import private
from torchplan.placement import reading


def test_resnet_needs_no_default_device(far):
    models = pytest.importorskip("torchvision.models")
    model, stock = placed(models.resnet18().eval(), far)
    modes = []
    model.layer4[1].bn2.register_forward_hook(lambda *_: modes.append(private.function_modes()))
    x = image(3, 32, 1)
    with torch.no_grad():
        assert_close(model(x), stock(x))
    assert modes == [0] and not any("forward" in vars(it) for it in list(model.modules())[1:])


def helper(x):
    return x


class Doubtful(nn.Module):
    def factory(self, x):
        return x + torch.ones(3)

    def through_a_method(self, x):
        return self.factory(x)

    def through_a_helper(self, x):
        return helper(x)

    def on_an_unknown_object(self, cache):
        return cache.grow()

    def in_a_comprehension(self, x):
        return [torch.arange(n) for n in x]

    def legacy(self, x):
        return torch.LongTensor([1])

    def distribution(self, x):
        return torch.distributions.Normal(0, 1).sample()

    def harmless(self, x):
        return F.relu(torch.cat([x.view(len(x), -1)] * 2))


def test_only_code_that_is_known_to_be_harmless_goes_without_a_default_device():
    methods = reading.public_methods(Doubtful)
    assert len(methods) == 8
    assert [name for name in methods if reading.is_plain(Doubtful(), name)] == ["harmless"]
    assert reading.is_plain(Block(), "forward") and not reading.is_plain(Stretch(), "forward")
