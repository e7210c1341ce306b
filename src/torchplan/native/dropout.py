"""Dropout's masks on the CPU, with the flags that stock draws and the same effect on its generator.

Unless it takes MKL's generator, stock draws one flag at a time, which can be a seventh of a step.
"""

import functools

import torch
from torch import Tensor

from torchplan.common.shapes import Shape
from torchplan.native import extension

_FEWEST = 4096  # flags that repay reading the generator's state and writing it back
_STATE_BYTES = 5056  # of torch's private layout, which csrc/python/training.cpp describes


def _draw(flags: Tensor, chance: float, generator: torch.Generator) -> Tensor:
    state = generator.get_state()
    extension.core.draw_flags(
        extension.kernels, state.data_ptr(), chance, flags.data_ptr(), flags.numel()
    )
    generator.set_state(state)
    return flags


@functools.cache
def draws_as_stock() -> bool:
    """Whether our kernel does, with this build of torch on this processor."""
    ours, stock = (torch.Generator().manual_seed(1) for _ in range(2))
    if len(ours.get_state()) != _STATE_BYTES:
        return False
    flags = torch.empty(2, _FEWEST + 1, dtype=torch.bool, device="cpu")
    _draw(flags[0], 0.7, ours), flags[1].bernoulli_(0.7, generator=stock)
    return torch.equal(*flags) and torch.equal(ours.get_state(), stock.get_state())


def keep_mask(shape: Shape, rate: float) -> Tensor:
    flags = torch.empty(shape, dtype=torch.bool, device="cpu")
    if rate == 1:
        return flags.zero_()
    if flags.numel() >= _FEWEST and 0 <= rate < 1 and draws_as_stock():
        return _draw(flags, 1 - rate, torch.default_generator)
    return flags.bernoulli_(1 - rate)
