"""Operations that torch has no one call for, as models write them."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)


def rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cosines + torch.cat((-high, low), -1) * sines


def widened(x: Tensor) -> Tensor:
    return x.float()


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).float()
