"""Operations that torch has no one call for, as models write them."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)


def rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cosines + torch.cat((-high, low), -1) * sines


def widened(x: Tensor) -> Tensor:
    """An expanded tensor stays so, or it would decide the strides of later results."""
    if 0 not in x.stride():
        return x.float()
    return x[(*(slice(None if it else 1) for it in x.stride()),)].float().expand(x.shape)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).float()
