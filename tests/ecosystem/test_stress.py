"""Threads, forks, and sizes at both ends."""

import gc
import multiprocessing
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_close, holding, image, pinned, small_cnn, tune_regardless
from torch import nn

import torchplan
from torchplan.native import memory
from torchplan.nouns import machine


def test_eight_threads_on_one_model():
    model, stock = holding(small_cnn(), image())
    inputs = [image(side=8 + 2 * (number % 4)) for number in range(160)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(torch.no_grad()(model), inputs))
    finally:
        sys.setswitchinterval(interval)
    assert_close(answers, [stock(x) for x in inputs])


@torch.no_grad()
def test_a_fork_after_tuning():
    (model, stock), x = holding(small_cnn(), image()), image(side=20)

    def child():
        torch.set_num_threads(1)  # as stock PyTorch needs too, once OpenMP has run
        assert_close(model(x), stock(x))
        torchplan.tune(model, x)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start(), process.join(120)
    assert process.exitcode == 0


@torch.no_grad()
def test_other_thread_counts_and_empty_batches_after_tuning():
    (model, stock), threads = (
        holding(small_cnn(), image(), candidate="winograd"),
        torch.get_num_threads(),
    )
    try:
        for count, batch in [(1, 2), (7, 2), (64, 2), (2, 0), (3, 2)]:
            torch.set_num_threads(count)
            x = image(batch=batch)
            assert_close(model(x), stock(x))
    finally:
        torch.set_num_threads(threads)


@torch.no_grad()
def test_ten_thousand_calls_take_no_more_memory():
    (model, _), x = holding(small_cnn(), image(batch=1)), image(batch=1)

    def after(calls):
        for _ in range(calls):
            model(x)
        gc.collect()
        return len(gc.get_objects()), memory.scratch_bytes()

    before, later = after(10), after(9000)
    tracemalloc.start()
    try:
        after(1000)
        grown = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert later[0] < before[0] + 50 and later[1] == before[1] and grown < 50_000


@pytest.mark.sweep
def test_planning_is_linear_in_the_number_of_layers():
    """By the count of Python calls, which no other load changes."""

    def calls_for(layers):
        pairs = ((nn.Conv2d(4, 4, 1), nn.ReLU()) for _ in range(layers // 2))
        model, count = nn.Sequential(*(it for pair in pairs for it in pair)).eval(), [0]
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            tune_regardless(model, image(4, 4))
        finally:
            sys.setprofile(None)
        return count[0]

    calls_for(4)
    assert calls_for(5000) < 11 * calls_for(500)


@pytest.mark.sweep
@pytest.mark.parametrize("candidate", ["winograd", "direct"])
@torch.no_grad()
def test_a_tensor_of_more_than_2_to_the_31_elements(candidate):
    if machine.free_bytes("cpu") < 14 << 30:
        pytest.skip("needs 14 GiB")
    model, stock = pinned(nn.Conv2d(32, 2, 3).eval(), candidate)
    x = torch.empty(1, 8200, 8200, 32).copy_(torch.randn(8200, 32)).permute(0, 3, 1, 2)
    x[..., -9:, :].normal_()
    assert x.numel() > 2**31
    assert_close(model(x)[..., -7:, :], stock(x[..., -9:, :]))
