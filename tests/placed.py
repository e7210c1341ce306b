"""Models and checks for the tests of placement."""

import copy

import torch
import torch.nn.functional as F
from support import assert_close, conv, gradients
from torch import nn

import torchplan
from torchplan.common.trees import tensors_in


def placed(model, *devices, **options):
    """The model, placed, and a copy of it that stays on the CPU."""
    stock = copy.deepcopy(model)
    torchplan.place(model, *devices, **options)
    return model, stock


def on_cpu(value):
    return [tensor.detach().cpu() for tensor in tensors_in(value)]


def where(value):
    if isinstance(value, nn.Module):
        value = list(value.parameters())
    return {str(tensor.device) for tensor in tensors_in(value)}


def assert_same_step(model, stock, *inputs):
    """Outputs, gradients and buffers are those of the CPU."""
    assert_close(on_cpu(model(*inputs)), stock(*inputs))
    assert_close(on_cpu(gradients(model, *inputs)), gradients(stock, *inputs))
    if stock.state_dict():
        assert_close(on_cpu(model.state_dict()), stock.state_dict())


class UNet(nn.Module):
    """One pooling layer and one activation serve every level."""

    def __init__(self):
        super().__init__()
        self.pool, self.relu = nn.MaxPool2d(2), nn.ReLU(inplace=True)
        self.down = nn.ModuleList([conv(), conv()])
        self.middle = nn.Sequential(conv(bias=False), nn.BatchNorm2d(8))
        self.up = nn.ModuleList([nn.Conv2d(16, 8, 1), nn.Conv2d(16, 8, 1)])

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(self.relu(layer(x)))
            x = self.pool(skips[-1])
        x = self.middle(x)
        for layer in self.up:
            x = self.relu(layer(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1)))
        return x


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Embedding(20, 8), nn.Linear(8, 8)
        self.head = nn.Linear(8, 20)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)).tanh())


def chain(length=4):
    return nn.Sequential(*(it for _ in range(length) for it in (conv(), nn.ReLU(inplace=True))))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, batch_first=True)

    def init_hidden(self, batch):
        return torch.zeros(1, batch, 6), torch.zeros(1, batch, 6)

    def forward(self, x):
        return self.lstm(x, self.init_hidden(len(x)))[0]

    @torch.no_grad()
    def generate(self, x, steps):
        return torch.stack([self(x + torch.full((4,), step)) for step in range(steps)])


class Stretch(nn.Module):
    def __init__(self):
        super().__init__()
        self.phase, self.masks, self.tables = torch.linspace(0, 3, 5), {}, [torch.ones(5)]

    def forward(self, x):
        if len(x) not in self.masks:
            self.masks[len(x)] = torch.ones(len(x), 5).tril()
        return x * self.phase * self.masks[len(x)] + self.tables[0]
