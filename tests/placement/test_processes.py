import copy
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from placed import Language, UNet
from ranks import on_ranks
from support import Block, Functional, assert_close, conv, image, ran
from torch import nn

import torchplan
from torchplan.native import private, private_devices
from torchplan.placement import rank_group

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


def work(subject, tasks, rank):
    with rank_group.joining(subject) as ranks:
        own = ranks.divide(tasks)
        results = ranks.pool(dict.fromkeys(own, rank))
        disputed = ranks.disputed({"same": "a", "odd": str(rank == 1), f"only {rank}": "b"})
    return {"own": sorted(own), "results": results, "disputed": sorted(disputed)}


def groups(rank):
    tasks = list("abcdefgh")
    seen = {"alike": work("model", tasks, rank), "again": work("model", tasks, rank)}
    seen["shapes"] = work("model", ["common", f"shape {rank}", f"shape {rank // 2} of 2"], rank)
    seen["hardware"] = work(f"machine {rank % 2}", tasks, rank)
    dist.barrier()
    if rank == 0:
        patience, rank_group.JOIN_TIMEOUT = rank_group.JOIN_TIMEOUT, 0.1
        seen["alone"] = work("model", tasks, rank)
        rank_group.JOIN_TIMEOUT = patience
    dist.barrier()
    if rank == 2:
        with pytest.raises(ZeroDivisionError), rank_group.joining("model") as ranks:
            ranks.divide(tasks)
            raise ZeroDivisionError
    else:
        seen["failure"] = work("model", tasks, rank)
    dist.barrier()
    seen["after"] = work("model", tasks, rank)
    return seen


@pytest.fixture(scope="module")
def seen():
    ranks = on_ranks(groups, 4)
    return {case: [each[case] for each in ranks if case in each] for case in ranks[0]}


@pytest.mark.parametrize("case", ["alike", "again", "after"])
def test_four_ranks_take_a_quarter_each_and_end_with_the_same_results(seen, case):
    assert [len(each["own"]) for each in seen[case]] == [2] * 4
    assert all(each["results"] == seen[case][0]["results"] for each in seen[case])
    assert sorted(seen[case][0]["results"]) == list("abcdefgh")
    assert [each["disputed"] for each in seen[case]] == [["odd"]] * 4


def test_ranks_with_different_shapes_each_do_their_own(seen):
    done = [task for each in seen["shapes"] for task in each["own"]]
    assert len(done) == len(set(done)) == 7
    assert all(f"shape {rank}" in each["own"] for rank, each in enumerate(seen["shapes"]))


def test_only_like_ranks_share(seen):
    sources = [set(each["results"].values()) for each in seen["hardware"]]
    assert sources == [{0, 2}, {1, 3}] * 2


def test_a_rank_that_comes_alone_does_it_all(seen):
    assert seen["alone"][0]["own"] == list("abcdefgh")


def test_a_rank_that_raises_holds_nobody_up(seen):
    assert [len(each["results"]) for each in seen["failure"]] == [6] * 3


def test_with_no_process_group_there_is_a_team_of_one():
    assert work("model", "ab", 0) == {
        "own": ["a", "b"],
        "results": {"a": 0, "b": 0},
        "disputed": [],
    }


def test_the_private_entry_points_are_there():
    assert private_devices.fake_tensors() and private_devices.default_store
    assert private.absent == []


def data_parallel(rank):
    stock, batches = nn.Sequential(conv(), nn.ReLU(), Functional()), [image(), image()]
    model = copy.deepcopy(stock)
    nn.init.normal_(model[0].weight) if rank else None  # wrapping replaces it by rank 0's
    torchplan.place(model)
    torchplan.pin(model, "*", "winograd")
    wrapped = nn.parallel.DistributedDataParallel(model)
    with pytest.raises(torchplan.UsageError, match="Place the model first"):
        torchplan.place(wrapped)
    for _ in range(2):
        for each, x in ((wrapped, batches[rank]), (stock, torch.cat(batches))):
            each.zero_grad()
            each(x).square().mean().backward()
            torch.optim.SGD(each.parameters(), 0.1).step()
        assert_close([it.grad for it in model.parameters()], [it.grad for it in stock.parameters()])
    return [ran(model, batches[0])[layer, "forward"] for layer in "02"]


def test_distributed_data_parallel_honours_the_plan():
    for names in on_ranks(data_parallel, 2):
        assert [name.partition(".")[0] for name in names] == ["winograd"] * 2


def train_in_stages(rank, model, **options):
    from torch.distributed.pipelining import ScheduleGPipe

    stock, x, target = copy.deepcopy(model), image(batch=4), image(batch=4)
    stage = torchplan.pipeline_stage(model, x[:2], **options)
    schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=nn.functional.mse_loss)
    output = schedule.step(target=target) if rank else schedule.step(x)
    nn.functional.mse_loss(stock(x), target).backward()
    if rank:
        assert_close(output, stock(x))
    own = dict(stage.submod.named_parameters())
    assert_close([it.grad for it in own.values()], [stock.get_parameter(it).grad for it in own])
    return stage, sorted({name.rpartition(".")[0] for name in own})


def pipelines(rank):
    def nested():
        return nn.Sequential(conv(), nn.Sequential(Block(), conv()), conv()).eval()

    model = nested()
    torchplan.pin(model, "*", "winograd", op="conv2d")
    torchplan.place(model, ["cpu", "cpu"], after="1.0")
    stage, sliced = train_in_stages(rank, model, after="1.0")
    assert ran(stage.submod, image())["2" if rank else "0", "forward"].startswith("winograd")
    equal = nn.Sequential(*(conv() for _ in range(4))).eval()
    unet = UNet().eval()
    unet.relu.inplace = False
    torchplan.place(unet)
    found = [sliced, train_in_stages(rank, equal)[1], train_in_stages(rank, unet, after="down")[1]]
    assert unet(image()).shape == image().shape

    split = nested()
    torchplan.place(split, ["cpu", "meta"], after="0")
    stage = torchplan.pipeline_stage(split, device="meta")
    found.append([name for name, _ in stage.submod.named_children()])
    with pytest.raises(torchplan.UsageError, match="share a weight"):
        torchplan.pipeline_stage(Language(), after="embed")
    with pytest.raises(torchplan.UsageError, match="3 parts, and there are 2 ranks"):
        torchplan.pipeline_stage(nested(), after=["0", "1"])
    with pytest.raises(torchplan.UsageError, match="must be traced"):
        torchplan.pipeline_stage(UNet(), after="down")
    manual = (Path(__file__).parents[2] / "docs" / "devices.md").read_text()
    first, *_, last = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(first + last, names := {})
    assert all(each.grad is not None for each in names["stage"].submod.parameters())
    return found


def test_a_split_becomes_pipeline_stages():
    sliced, chosen, traced, placed = zip(*on_ranks(pipelines, 2), strict=True)
    assert sliced == (["0", "1.0.conv1", "1.0.conv2", "1.0.norm"], ["1.1", "2"])
    assert chosen == (["0", "1"], ["2", "3"])
    assert traced == (["down.0", "down.1"], ["middle.0", "middle.1", "up.0", "up.1"])
    assert placed == (["0"], ["1", "2"])


def test_a_pipeline_needs_a_process_group():
    with pytest.raises(torchplan.UsageError, match="init_process_group"):
        torchplan.pipeline_stage(conv())
