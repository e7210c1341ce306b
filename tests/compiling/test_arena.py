"""The arena hands out only memory that nobody has."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fusing import MODES

from torchplan.compiling import arena
from torchplan.native import private

SHAPE = (2, 3, 4, 5)


@pytest.fixture(autouse=True)
def empty_arena():
    arena.release()


def test_free_memory_is_used_again_for_any_shape_that_fits():
    address = arena.take(SHAPE).data_ptr()
    smaller = arena.take((1, 7, 2, 3))
    assert smaller.data_ptr() == address
    assert smaller.shape == (1, 7, 2, 3) and smaller.stride() == (42, 1, 21, 7)


@MODES
@pytest.mark.parametrize(
    "alias",
    [
        lambda it: it,
        lambda it: it[1, 2],
        lambda it: it.data,
        torch.Tensor.detach,
        torch.Tensor.numpy,
        torch.utils.dlpack.to_dlpack,
    ],
)
def test_any_alias_keeps_the_memory(alias, mode):
    with mode():
        tensor = arena.take(SHAPE)
        address, kept = tensor.data_ptr(), alias(tensor)
        del tensor
        assert arena.take(SHAPE).data_ptr() != address
        del kept
        both = arena.take(SHAPE), arena.take(SHAPE)
        assert address in [each.data_ptr() for each in both]


def test_tensors_that_live_at_once_never_overlap():
    """With more of them, and more shapes, than the arena keeps track of."""
    chance, alive = random.Random(0), {}
    for number in range(3000):
        shape = tuple(chance.randint(1, 5) for _ in range(4))
        alive[chance.randrange(90)] = arena.take(shape).fill_(number), number
        alive.pop(chance.randrange(900), None)
        if number % 50 == 0:
            assert all((tensor == mark).all() for tensor, mark in alive.values())


def test_without_a_count_of_users_nothing_is_used_again(monkeypatch):
    monkeypatch.setattr(private, "storage_users", lambda _: 0)
    monkeypatch.setattr(private, "counts_storage_users", False)
    first = arena.take(SHAPE)
    assert arena.take(SHAPE).data_ptr() != first.data_ptr()


def test_each_thread_has_its_own():
    address = arena.take(SHAPE).data_ptr()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(arena.take, SHAPE).result().data_ptr() != address
