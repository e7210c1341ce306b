"""The models of gpu.py, each in training and in inference, with fixed and with varying shapes."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchplan.cli.models import load_model


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            convs = (nn.Conv3d(it, outputs, 3, padding=1) for it in (inputs, outputs))
            parts = ((it, nn.InstanceNorm3d(outputs), nn.LeakyReLU()) for it in convs)
            return nn.Sequential(*itertools.chain(*parts))

        steps = [*zip(widths[:0:-1], widths[-2::-1], strict=True)]
        self.down = nn.ModuleList(map(block, (1, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for wide, narrow in steps)
        self.merge = nn.ModuleList(block(2 * narrow, narrow) for _, narrow in steps)
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for depth, block in enumerate(self.down):
            skips.append(x := block(F.max_pool3d(x, 2) if depth else x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.head(x)


class Lstm(nn.LSTM):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


class BertLayer(nn.Module):
    """BERT-base's sizes and calls, so that the GPU machine needs no other package."""

    def __init__(self, width: int = 768) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norms, self.drop = (
            nn.ModuleList(nn.LayerNorm(width) for _ in range(2)),
            nn.Dropout(0.1),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = (self.query, self.key, self.value)
        heads = (it(x).unflatten(2, (-1, 64)).transpose(1, 2) for it in parts)
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=0.1 * self.training)
        x = self.norms[0](x + self.drop(self.out(mixed.transpose(1, 2).flatten(2))))
        return self.norms[1](x + self.drop(self.down(F.gelu(self.up(x)))))


class Model(NamedTuple):
    make: Callable[[], nn.Module]
    shape: Callable[[int, int], tuple[int, ...]]  # from the batch and one size
    batch: int
    sizes: tuple[int, ...]  # the first is the fixed one, and the second the smallest
    autocast: torch.dtype = torch.bfloat16


MODELS = {
    "resnet50": Model(
        lambda: load_model("torchvision:resnet50")[0],
        lambda n, side: (n, 3, side, side),
        64,
        (224, 128, 160, 192),
    ),
    "unet": Model(
        lambda: load_model("example:unet")[0],
        lambda n, side: (n, 3, side, side),
        16,
        (256, 128, 176, 216),
    ),
    "unet3d": Model(UNet3d, lambda n, side: (n, 1, side, side, side), 2, (96, 48, 64, 80)),
    "lstm": Model(
        lambda: Lstm(512, 512, 2),
        lambda n, steps: (steps, n, 512),
        32,
        (128, 16, 50, 90),
        torch.half,
    ),
    "bert": Model(
        lambda: nn.Sequential(*(BertLayer() for _ in range(12))),
        lambda n, length: (n, length, 768),
        32,
        (128, 24, 57, 96),
    ),
}


class Workload(NamedTuple):
    model: str
    training: bool
    varying: bool

    def shapes(self, small: bool) -> list[tuple[int, ...]]:
        """`small` ones are for trying the benchmark itself."""
        it = MODELS[self.model]
        sizes = [max(size // 64, 1) * 8 + 8 for size in it.sizes] if small else it.sizes
        return [
            it.shape(2 if small else it.batch, size) for size in sizes[: 4 if self.varying else 1]
        ]


WORKLOADS = {
    f"{model} {'training' if training else 'inference'}{', varying' * varying}": Workload(
        model, training, varying
    )
    for varying in (False, True)
    for training in (True, False)
    for model in MODELS
}
