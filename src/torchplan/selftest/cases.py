"""Small layers, of which every candidate takes at least one in each of its directions."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor, nn

from torchplan.common.shapes import Shape


class Attention(nn.Module):
    def __init__(self, causal: bool, queries: int | None = None) -> None:
        super().__init__()
        self.causal, self.queries = causal, queries

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (it.contiguous() for it in x.unbind())
        query = query[:, :, : self.queries]
        return F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)


def cases() -> Iterator[tuple[nn.Module, Shape]]:
    """Each with the shape of its input. Sizes end in the middle of vectors and tiles."""
    yield nn.Conv1d(17, 20, 3, padding=1), (2, 17, 37)
    yield nn.Conv2d(24, 40, 3, padding=1), (2, 24, 13, 15)
    yield nn.Conv2d(16, 16, 3, 2, 1, bias=False), (2, 16, 15, 14)
    yield nn.Conv2d(8, 3, 5, padding=2), (1, 8, 12, 13)
    yield nn.Conv2d(12, 12, 7, padding=3), (1, 12, 14, 13)
    yield nn.Conv2d(3, 16, 7, 2, 3), (1, 3, 29, 30)
    yield nn.Conv2d(64, 96, 1), (2, 64, 7, 9)
    yield nn.Conv2d(20, 20, 3, padding=1, groups=20), (2, 20, 11, 12)
    yield nn.Conv2d(16, 24, 3, padding=2, dilation=2, groups=2), (1, 16, 9, 10)
    yield nn.Conv3d(8, 8, 3, padding=1), (1, 8, 4, 6, 7)
    yield nn.ConvTranspose1d(8, 8, 4, 2, 1), (2, 8, 19)
    yield nn.ConvTranspose2d(16, 8, 2, 2), (2, 16, 6, 7)
    yield nn.ConvTranspose3d(8, 8, 2, 2), (1, 8, 3, 4, 5)
    yield nn.Linear(224, 200), (2, 27, 224)
    yield nn.Linear(96, 72, bias=False), (1, 96)
    yield nn.MaxPool2d(3, 2, 1), (2, 20, 13, 12)
    yield nn.AvgPool2d(2), (2, 20, 12, 10)
    yield nn.AdaptiveAvgPool2d(3), (2, 20, 11, 10)
    yield nn.MaxPool1d(2), (2, 20, 14)
    yield nn.AvgPool3d(2), (1, 8, 4, 6, 6)
    yield nn.Upsample(scale_factor=2, mode="bilinear"), (2, 12, 7, 6)
    yield nn.BatchNorm2d(20), (4, 20, 7, 9)
    yield nn.LSTM(16, 32, 2, bidirectional=True), (7, 8, 16)
    yield nn.GRU(32, 32, batch_first=True), (8, 7, 32)
    yield nn.RNN(16, 32), (7, 8, 16)
    yield Attention(causal=True), (3, 2, 2, 72, 32)
    yield Attention(causal=False, queries=1), (3, 1, 2, 72, 64)
