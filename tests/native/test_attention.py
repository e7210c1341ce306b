"""The attention kernel against float64, on operands that lie among NaNs."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from torchplan.native import attention, extension

pytestmark = pytest.mark.native

LOWEST = torch.finfo(torch.float32).min
GUARD = 256


@pytest.fixture(autouse=True, params=list(extension.kernel_sets))
def isa(request, monkeypatch):
    monkeypatch.setattr(extension, "kernels", extension.kernel_sets[request.param])


def scattered(tensor, chance):
    """The same values with the first three axes in any order, and NaNs in the gaps."""
    order = [*chance.sample(range(3), 3), 3]
    room = [tensor.shape[axis] + chance.choice([0, 0, 1, 3]) for axis in order]
    buffer = tensor.new_full((math.prod(room) + 2 * GUARD,), torch.nan)
    wide = buffer[GUARD:-GUARD].view(room).permute([order.index(axis) for axis in range(4)])
    return wide[tuple(map(slice, tensor.shape))].copy_(tensor)


def attend(query, key, value, mask=None, causal=False, scale=None, threads=2, seed=0):
    """Fails if anything is written outside the output or the workspace."""
    chance = random.Random(seed)
    query, key, value = (scattered(each, chance) for each in (query, key, value))
    if mask is not None:
        mask = scattered(mask, chance).expand(*query.shape[:3], -1)
    output = scattered(torch.zeros(*query.shape[:3], value.shape[3]), chance)
    gaps, workspaces = output._base.isnan(), []

    def scratch(floats):
        workspaces.append(torch.full((floats + 2 * GUARD,), torch.nan))
        return workspaces[0][GUARD:].data_ptr()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "scratch", scratch)
        patch.setattr(attention, "get_num_threads", lambda: threads)
        attention.attend(query, key, value, mask, causal, scale, output.fill_(7))
    assert output._base[gaps].isnan().all()
    assert workspaces[0][:GUARD].isnan().all() and workspaces[0][-GUARD:].isnan().all()
    return output


def exact(query, key, value, mask=None, causal=False, scale=None):
    key, value = (it.repeat_interleave(query.shape[1] // key.shape[1], 1) for it in (key, value))
    scores = query.double() @ key.double().mT * (scale or query.shape[3] ** -0.5)
    if mask is not None:
        scores += mask.double().log() if mask.dtype == torch.bool else mask
    if causal:
        scores.masked_fill_(~torch.ones(scores.shape[2:], dtype=torch.bool).tril(), -math.inf)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(blind, 0) @ value.double()


def assert_right(actual, expected):
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=0, atol=1e-5, equal_nan=True
    )


def any_mask(chance, batch, heads, queries, keys):
    shape = [*(chance.choice([1, size]) for size in (batch, heads, queries)), keys]
    i, j = torch.arange(shape[2])[:, None], torch.arange(keys)
    cut = torch.randint(keys + 1, (*shape[:2], 1, 1))
    late = i + keys - shape[2]
    allowed = chance.choice(
        [
            j >= 0,
            j < cut,
            j >= cut,
            (j <= late) & (j >= cut),
            (j - late).abs() <= cut // 4,
            (j < 3) | (j > keys - 20),
            torch.rand(shape) < chance.choice([0.02, 0.5]),
        ]
    ).expand(shape)
    hidden = chance.choice([None, None, -math.inf, LOWEST, "both"])
    if hidden is None:
        return allowed
    if hidden == "both":
        hidden = torch.where(torch.rand(shape) < 0.5, -math.inf, LOWEST)
    return torch.where(allowed, torch.randn(shape) * chance.choice([0, 0, 2]), hidden)


def any_call(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    batch, key_heads, repeats = (chance.choice([1, 1, 2, 3]) for _ in range(3))
    queries = chance.choice([1, 1, 1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 33, 64, 65, 130, 300])
    keys = chance.choice([1, 2, 5, 7, 8, 16, 31, 33, 64, 65, 127, 128, 129, 257, 420])
    depth, value_depth = (chance.choice([1, 3, 8, 13, 32, 48, 64, 80, 96, 137]) for _ in range(2))
    query = torch.randn(batch, key_heads * repeats, queries, depth)
    key, value = (torch.randn(batch, key_heads, keys, size) for size in (depth, value_depth))
    mask = any_mask(chance, *query.shape[:3], keys) if chance.random() < 0.7 else None
    return query, key, value, mask, chance.random() < 0.25, chance.choice([None, None, 0.1, -0.05])


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_any_call_is_right_and_has_the_same_bits_on_any_threads(first):
    for seed in range(first, first + 100):
        call = any_call(seed)
        result = attend(*call, threads=1, seed=seed)
        try:
            assert_right(result, exact(*call))
            assert torch.equal(result, attend(*call, threads=(2, 5, 64)[seed % 3], seed=seed + 1))
        except AssertionError as error:
            raise AssertionError(f"with seed {seed}") from error


def operands(queries, keys=600):
    return [torch.randn(1, 2, length, 24) for length in (queries, keys, keys)]


QUERIES = pytest.mark.parametrize("queries", [1, 2, 70])


@QUERIES
@pytest.mark.parametrize("hidden", [-math.inf, LOWEST, torch.finfo(torch.bfloat16).min, -1e30])
def test_a_query_with_every_key_hidden_gives_what_stock_gives(queries, hidden):
    mask = torch.zeros(1, 1, queries, 600)
    mask[..., 100:] = mask[..., -1, :] = hidden
    call = (*operands(queries), mask)
    assert_right(attend(*call), F.scaled_dot_product_attention(*call))


@QUERIES
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("operand", range(4))
@pytest.mark.parametrize("position", [0, -1])
def test_a_score_or_value_that_is_not_finite_spoils_what_depends_on_it(
    queries, value, operand, position
):
    call = [*operands(queries), torch.zeros(1, 2, queries, 600)]
    call[operand][0, 1, position, position] = value
    assert_right(attend(*call), exact(*call))


@QUERIES
def test_scores_far_apart_neither_overflow_nor_vanish(queries):
    ramps = torch.stack([torch.arange(600.0), -torch.arange(600.0)]).view(1, 2, 1, 600)
    query, key, value = operands(queries)
    for steepness in (0.5, 1e3, 1e35):
        call = (query * 0, key, value, ramps * steepness)
        assert_right(attend(*call), exact(*call))


@QUERIES
@pytest.mark.parametrize("hidden", [False, -math.inf, LOWEST])
@pytest.mark.parametrize("keys", [slice(0, 77), slice(128, 384), slice(501, 600)])
def test_keys_that_the_mask_empties_are_not_read(queries, hidden, keys):
    query, key, value = operands(queries)
    mask = torch.full((1, 1, queries, 600), True if hidden is False else 0.0)
    mask[..., keys] = hidden
    expected = exact(query, key, value, mask)
    key[:, :, keys] = value[:, :, keys] = math.nan
    assert_right(attend(query, key, value, mask), expected)


def test_a_long_cache_is_right():
    query, key, value = operands(1, 9001)
    assert_right(attend(query, key, value), exact(query, key, value))


def test_the_workspace_is_linear_in_the_length():
    short, long = (attention.scratch_bytes((8, n, 64), (8, n, 64), 64) for n in (4096, 65536))
    assert long <= 16 * short and long < 8 << 20
