import copy
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from support import assert_close, conv, image, tune_regardless
from torch import nn

import torchplan
from torchplan.placement import rank_group
from torchplan.tuning import model_check

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


def small():
    return nn.Sequential(conv(), nn.BatchNorm2d(8), nn.ReLU())


def widening():
    """Eight problems, all different."""
    layers = [nn.Conv2d(width, width + 1, 1) for width in range(8, 16)]
    return nn.Sequential(*layers).eval()


def outcome(tune, model, x, **options):
    stock = copy.deepcopy(model)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TORCHPLAN_CACHE=folder),
    ):
        plan = tune(model, x, **options)
        plan.save(Path(folder, "plan.json"))
        text = Path(folder, "plan.json").read_text()
    with torch.no_grad():
        assert_close(model(x), stock(x))
    return {"timed": sum(plan.outcome.timed.values()), "plan": text}


def tunings(rank):
    model = widening()
    torchplan.require(model, "*", exclude=["torch"])  # so that no plan is simply stock
    torch.manual_seed(rank)
    seen = {"alike": outcome(tune_regardless, model, image())}

    measured = model_check.Comparison(stock=1.0, planned=2.0 if rank == 3 else 0.5)
    with mock.patch.object(model_check, "time_against_stock", return_value=measured):
        seen["dissent"] = outcome(torchplan.tune, small().eval(), image(side=32))
    seen["shapes"] = outcome(torchplan.tune, small().eval(), image(side=8 + rank // 2))
    seen["limits"] = outcome(torchplan.tune, small().eval(), image(), max_memory="1GiB", budget=60)

    wrapped = nn.parallel.DistributedDataParallel(small())
    torchplan.tune(wrapped, image(side=4 + rank))
    wrapped(image()).sum().backward()
    seen["wrapped"] = wrapped.module[0].weight.grad.sum().item()

    if rank == 1:
        with pytest.raises(torchplan.ExampleError):
            torchplan.tune(small().eval(), image(channels=3))
    else:
        seen["failure"] = outcome(torchplan.tune, small().eval(), image())
    dist.barrier()
    if rank == 0:
        rank_group.JOIN_TIMEOUT = 0.1
        seen["alone"] = outcome(tune_regardless, widening(), image())
    return seen


@pytest.fixture(scope="module")
def seen():
    ranks = on_ranks(tunings, 4)
    return {case: [each[case] for each in ranks if case in each] for case in ranks[0]}


def test_four_ranks_time_a_quarter_each(seen):
    assert seen["alone"][0]["timed"] == 8
    assert [each["timed"] for each in seen["alike"]] == [2] * 4


@pytest.mark.parametrize("case", ["alike", "dissent", "limits", "failure"])
def test_like_ranks_end_with_one_plan(seen, case):
    assert len({each["plan"] for each in seen[case]}) == 1


def test_ranks_with_different_shapes_agree_where_they_can(seen):
    plans = [each["plan"] for each in seen["shapes"]]
    assert plans[0] == plans[1] != plans[2] == plans[3]


def test_tuning_leaves_distributed_data_parallel_in_step(seen):
    assert len(set(seen["wrapped"])) == 1
