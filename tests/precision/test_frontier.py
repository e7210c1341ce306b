import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchplan.planning import frontier
from torchplan.planning.frontier import Option
from torchplan.tuning.precision import realism

SIZES = st.integers(1, 50).map(float)
LAYERS = st.lists(st.lists(st.tuples(SIZES, SIZES), max_size=3), max_size=4)


@given(LAYERS)
def test_no_plan_saves_more_with_less_error(layers):
    options = {
        at: [Option(str(n), *it) for n, it in enumerate(each)] for at, each in enumerate(layers)
    }
    moves = frontier.moves_for(options)
    every = [*itertools.product(*([(0, 0), *each] for each in layers))]
    savings = []
    for count in range(len(moves) + 1):
        savings.append(sum(it.saving for it in frontier.after(moves, count).values()))
        most = frontier.variance_after(moves, count)
        within = (it for it in every if sum(variance for _, variance in it) <= most)
        assert savings[-1] == max(sum(saving for saving, _ in it) for it in within)
    assert savings == sorted(set(savings))


@given(st.lists(SIZES, max_size=30), SIZES, SIZES)
def test_a_larger_budget_goes_at_least_as_far_whatever_the_errors(errors, budget, more):
    near, far = (
        frontier.furthest(len(errors), lambda count, most=most: errors[count - 1] <= most)
        for most in (budget, budget + more)
    )
    assert near <= far and (near == 0 or errors[near - 1] <= budget)


def test_scattered_errors_leave_more_room_for_the_rare_input():
    assert frontier.rare([0.009, 0.01, 0.011]) < 0.02 < frontier.rare([0.001, 0.002, 0.01])
    assert frontier.rare([0.0, 0.1, 0.1]) == frontier.rare([0.1, 0.2]) == 0
    assert frontier.rare([2e-7] * 4 + [0.02] * 4) == pytest.approx(0.02)


def test_random_examples_are_told_from_real_ones():
    made_up = [torch.randn(1, 3, 32, 32), torch.rand(4, 50) * 255, torch.randint(30000, (1, 128))]
    assert all(realism.looks_random([it]) for it in made_up)
    words = (30000 ** torch.rand(1, 128)).long()  # by Zipf's law
    others = [torch.randn(2, 500).cumsum(1), words, torch.ones(1, 128), torch.arange(128)]
    assert not any(realism.looks_random([it]) for it in others)


def test_outputs_that_shift_together_may_come_near_zero():
    logits = [(-90.0, -60.0), (-60.0, -30.0), (-120.0, -90.0)]
    assert frontier.shrinkage(logits) == pytest.approx([5, 4, 5])
    assert frontier.shrinkage([(99.0, 101.0)] * 3) == [1, 1, 1]
    assert frontier.shrinkage([(0.0, 0.2), (1e-9, 0.9), (-3.0, 7.0)]) == [1, 1, 1]
    assert frontier.shrinkage([(0.0, float("inf"))] * 3) == [1, 1, 1]
