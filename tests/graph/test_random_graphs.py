"""Random graphs give stock's values, strides and aliases, and write to what stock writes to."""

import pytest
import torch
from fusing import captured, graphs
from hypothesis import given
from hypothesis import strategies as st
from random_models import outcome, random_model
from support import assert_close

import torchplan
from torchplan.graph import memory


@pytest.mark.native
@pytest.mark.parametrize("seed", range(32))
def test_a_random_graph(seed):
    model, stock = captured(random_model(seed))
    if seed % 3 == 0:
        torchplan.pin(model, ["conv", "join", "unpadded"], "winograd")
    if seed % 5 == 0:
        torchplan.pin(model, "chain.0", "onednn")
    shapes = [
        (1 + seed % 2, 8, 6, 7),
        *[(3, 8, 9, 4), (2, 8, 5, 5), (5, 8, 4, 13)] * (seed % 8 == 1),
    ]
    with (torch.no_grad, torch.inference_mode)[seed // 2 % 2]():
        for shape in shapes * 2:
            x = torch.randn(shape)
            x = x.contiguous(memory_format=torch.channels_last) if seed % 7 == 0 else x
            (actual, *layout), (expected, *stock_layout) = outcome(model, x), outcome(stock, x)
            assert_close(actual, expected)
            assert layout == stock_layout
        assert graphs(model, x)[""]["native_calls"] > 0


@given(st.lists(st.tuples(st.integers(1, 500), st.integers(0, 9), st.integers(0, 9)), min_size=1))
def test_buffers_that_are_alive_together_never_overlap(buffers):
    uses = [[at for at, (_, *steps) in enumerate(buffers) if step in steps] for step in range(10)]
    starts, size = memory.offsets({at: it[0] for at, it in enumerate(buffers)}, uses)
    for step in range(10):
        alive = [at for at, (_, *steps) in enumerate(buffers) if min(steps) <= step <= max(steps)]
        floats = [index for at in alive for index in range(starts[at], starts[at] + buffers[at][0])]
        assert len(floats) == len(set(floats)) and max(floats, default=0) < size
