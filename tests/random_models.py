"""Random models of branches, views, calls in place, shared layers and several outputs."""

import random

import torch
import torch.nn.functional as F
from fusing import norm
from support import Call, conv
from torch import nn


def set_a_channel(self, a, b):
    a[:, 1] = b[:, 0]
    return a


def halves(self, a, b):
    first, second = a.chunk(2, 1)
    return torch.cat([second, self.narrow(first)], 1)


def write_to_a_half(self, a, b):
    a.chunk(2, 1)[1].relu_()
    return a


def shuffle(self, a, b):
    both = torch.cat([a, b], 1)
    n, _, h, w = both.shape
    return both.view(n, 2, -1, h, w).transpose(1, 2).reshape(n, -1, h, w)[:, 3:11]


def tokens(self, a, b):
    rows = self.layer_norm(a.flatten(2).transpose(1, 2))
    return self.linear(rows).transpose(1, 2).reshape(a.shape)


# Each takes two images of eight channels, and gives a third.
STEPS = [
    *[lambda self, a, b: self.conv(a), lambda self, a, b: self.norm(a)] * 4,
    *[lambda self, a, b: self.act(a), lambda self, a, b: self.chain(a)] * 2,
    *[lambda self, a, b: a + b, lambda self, a, b: a.add_(b + 1)] * 2,
    lambda self, a, b: self.dense(torch.cat([a, b], 1)),
    lambda self, a, b: self.join(torch.cat([b, a], 1).relu_()),
    lambda self, a, b: self.join(torch.cat([*a.split([3, 5], 1), b], 1)),
    lambda self, a, b: self.depthwise(a),
    lambda self, a, b: self.mobile(a) + a,
    lambda self, a, b: self.linear(a.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) * self.gamma,
    lambda self, a, b: self.up(F.avg_pool2d(a, 2, ceil_mode=True))[..., : a.size(2), : a.size(3)],
    lambda self, a, b: self.unpadded(F.pad(a, (2, 0, 1, 1))),
    lambda self, a, b: self.unpadded(F.pad(a.relu(), (1, 1, 0, 2), "reflect")),
    lambda self, a, b: F.interpolate(a[:, :, 1:], size=a.shape[2:], mode="bilinear"),
    lambda self, a, b: F.silu(a),
    lambda self, a, b: F.hardswish(a, inplace=True),
    lambda self, a, b: F.dropout(a, training=False),
    lambda self, a, b: F.max_pool2d(a, 3, 1, 1),
    lambda self, a, b: F.channel_shuffle(a, 4),
    lambda self, a, b: a * b.sigmoid(),
    lambda self, a, b: (a - b[:, :1]) / (2 + b.clamp(-1, 1)),
    lambda self, a, b: b.mean((2, 3), keepdim=True).sigmoid() * a,
    lambda self, a, b: a * self.squeeze(b).sigmoid(),
    lambda self, a, b: a / 3 - self.gamma,
    lambda self, a, b: a.tanh(),
    lambda self, a, b: a.mul_(0.5),
    lambda self, a, b: a.detach(),
    lambda self, a, b: a.contiguous(),
    lambda self, a, b: a.contiguous(memory_format=torch.channels_last),
    lambda self, a, b: a.transpose(2, 3).clone().transpose(2, 3),
    *(set_a_channel, halves, write_to_a_half, shuffle, tokens),
]


def follow(self, x):
    values = [x, self.conv(x)]
    for step, first, second in self.steps:
        values.append(STEPS[step](self, values[first], values[second]))
    return [values[at] for at in self.results]


def random_model(seed):
    """Mostly one chain, with edges from earlier values, some of which are returned too."""
    chance, steps = random.Random(seed), []
    for count in range(2, 18):
        first = count - 1 if chance.random() < 0.7 else chance.randrange(count)
        steps.append((chance.randrange(len(STEPS)), first, max(count - chance.randint(1, 4), 0)))
    return Call(
        follow,
        steps=tuple(steps),
        results=(17, *chance.sample(range(17), 2)),
        conv=conv(),
        norm=norm(),
        act=nn.ReLU(inplace=bool(seed % 2)),
        chain=nn.Sequential(conv(), norm(), nn.Sequential(nn.ReLU6(inplace=True), conv())),
        dense=nn.Sequential(norm(16), nn.ReLU(inplace=True), nn.Conv2d(16, 8, 1), norm()),
        join=nn.Conv2d(16, 8, 3, padding=1),
        depthwise=conv(groups=8),
        mobile=nn.Sequential(
            nn.Conv2d(8, 21, 1), nn.GELU(), conv(21, groups=21), nn.Conv2d(21, 8, 1)
        ),
        squeeze=nn.Sequential(conv(groups=8), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1)),
        up=nn.ConvTranspose2d(8, 8, 2, 2),
        unpadded=nn.Conv2d(8, 8, 3),
        narrow=conv(4),
        layer_norm=nn.LayerNorm(8),
        linear=nn.Linear(8, 8),
        gamma=torch.randn(8, 1, 1),
    )


def outcome(model, x):
    """The input and the results, their strides, and which of them share memory."""
    tensors = [x := x.clone(), *model(x)]
    memories = [each.untyped_storage().data_ptr() for each in tensors]
    strides = [[s for n, s in zip(t.shape, t.stride(), strict=True) if n > 1] for t in tensors]
    return tensors, strides, [memories.index(each) for each in memories]
