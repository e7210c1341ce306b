"""Attention's problems, its judge, and our kernel as a candidate."""

import json

import pytest
import torch
import torch.nn.functional as F
from support import Call, assert_close, candidates, pinned, rows, tune_regardless
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchplan
from torchplan.candidates import OPERATIONS, candidates_for
from torchplan.explaining.recorder import MISS
from torchplan.native import memory

ATTENTION = OPERATIONS["scaled_dot_product_attention"]
OURS = "simd.attention"

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def attending(**options):
    return Call(lambda _, *given: F.scaled_dot_product_attention(*given, **options)).eval()


def step(keys):
    """Of decoding, with the newest key hidden."""
    tensors = [torch.randn(2, 4, length, 16) for length in (1, keys, keys)]
    return *tensors, (torch.arange(keys) < max(keys - 1, 1)).expand(2, 1, 1, keys)


def choices_in(path):
    return json.loads(path.read_text())["layers"][""]["choices"]


def test_a_plan_for_decoding_does_not_grow_with_the_cache(tmp_path):
    model = attending()
    tune_regardless(model, step(5), step(6), step(300), on_miss="tune")
    for keys in range(1, 40):
        given = step(keys)
        assert_close(model(*given), attending()(*given))
    torchplan.plan_of(model).save(tmp_path / "plan.json")
    assert [it["problem"]["key"] for it in choices_in(tmp_path / "plan.json")] == [[2, 4, 0, 16]]
    torchplan.apply(fresh := attending(), tmp_path / "plan.json", on_miss="error")
    assert "over a cache" in rows(fresh, step(77))[0]["problem"]


@pytest.mark.parametrize("on_miss", ["nearest", "error", "stock", "tune"])
def test_a_plan_that_names_lengths_of_the_cache_opens_whole_and_applies(tmp_path, on_miss):
    path = tmp_path / "plan.json"
    tune_regardless(attending(), step(5)).save(path)
    file, (choice,) = json.loads(path.read_text()), choices_in(path)
    file["layers"][""]["choices"] = [
        {"candidate": name, "problem": choice["problem"] | sizes}
        for name, sizes in [
            ("aten.flash", {"key": [2, 4, 5, 16]}),
            ("aten.math", {"key": [2, 4, 6, 16]}),
            ("aten.flash", {"key": [3, 4, 4000, 16], "input": [3, 4, 1, 16]}),
        ]
    ]
    path.write_text(json.dumps(file))
    torchplan.apply(model := attending(), path, on_miss=on_miss)
    for keys in (5, 6, 50):
        given = step(keys)
        assert_close(model(*given), attending()(*given))
        (row,) = rows(model, given)
        assert row["ran"] == "aten.math" and MISS not in row["note"]
    torchplan.plan_of(model).save(path)
    assert len(choices_in(path)) == 3


@pytest.mark.parametrize("name", ["aten.flash", "aten.math", OURS])
def test_candidates_take_the_length_of_the_cache_from_the_operands(name):
    model, stock = pinned(attending(), name, op="attention")
    for keys in (9, 1, 200):
        given = step(keys)
        assert_close(model(*given), stock(*given))
        assert_close(model(*given[:3], given[3][..., :1]), stock(*given[:3]))


def test_an_empty_cache_is_left_to_stock():
    assert ATTENTION.problem((*step(0), 0.0, None), (False, False, False)) is None


@pytest.mark.native
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value_size", [16, 8])
def test_our_kernel_gives_stocks_type_and_strides_for_split_heads(dtype, value_size):
    sizes = [(6, 16), (2, 16), (2, value_size)]
    tensors = [torch.randn(2, 21, *size).to(dtype).transpose(1, 2) for size in sizes]
    mask = torch.randn(2, 1, 1, 21).to(dtype).expand(2, 6, 21, 21)
    model, stock = pinned(attending(enable_gqa=True), OURS, op="attention")
    result, expected = model(*tensors, mask), stock(*tensors, mask)
    assert (result.dtype, result.stride()) == (dtype, expected.stride())
    exact = stock(*(each.double() for each in (*tensors, mask)))
    assert_close(result, exact, max(torch.finfo(dtype).eps, 1e-6))


@pytest.mark.native
def test_our_kernel_reads_a_negated_view():
    query, key, value = (torch.randn(1, 2, 9, 8) for _ in range(3))
    model, stock = pinned(attending(), OURS, op="attention")
    assert_close(model(query, key, value._neg_view()), stock(query, key, -value))


@pytest.mark.native
@pytest.mark.parametrize(("queries", "keys"), [(1, 5000), (3, 70), (200, 90)])
def test_our_kernel_takes_the_scratch_that_it_declares(queries, keys):
    operands = (*(torch.randn(2, 3, n, 24) for n in (queries, keys, keys)), None, 0.0, None)
    problem = ATTENTION.problem(operands, (False, False, False))
    (ours,) = candidates_for(problem, OURS)
    memory.release_scratch()
    ours.run(problem, *operands)
    assert memory.scratch_bytes() == ours.scratch(problem) == ours.workspace(problem)


@pytest.mark.native
def test_our_kernel_is_off_where_the_user_asks_for_plain_arithmetic():
    with sdpa_kernel(SDPBackend.MATH):
        (row,) = rows(attending(), step(5))
    assert "sdpa_kernel" in candidates(row)[OURS]["reasons"][0]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("corner", [(0, 0, 0), (0, 0, -1), (-1, -1, 0), (-1, -1, -1)])
def test_the_judge_passes_stock_and_sees_a_fault_at_any_corner(causal, corner):
    tensors = [torch.randn(2, heads, 400, 8) for heads in (6, 2, 2)]
    mask = None if causal else torch.rand(2, 1, 400, 400) < 0.005  # some queries see nothing
    operands, options = (*tensors, mask, 0.0, 0.2), (causal, True, False)
    judge = ATTENTION.judge(ATTENTION.problem(operands, options), operands)
    result = ATTENTION.stock(operands, options)
    assert judge(result) < 1e-5
    assert judge(result.double()) == judge(result[1:]) == float("inf")
    result[corner] += 0.01
    assert judge(result) > 1e-3
