"""Whole runs of training, by hand and by the usual libraries, follow stock's."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import assert_close, tune_regardless
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from training_support import as_graphs

import torchplan


def mobile_network():
    settings = [[1, 8, 1, 1], [4, 16, 2, 2]]
    model = torchvision.models.MobileNetV2(4, 0.25, settings)
    model.features[-1], model.classifier[1] = nn.Identity(), nn.Linear(8, 4)
    return model


def losses(model, steps, threads):
    before, found = torch.get_num_threads(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9)
    torch.manual_seed(1)
    try:
        torch.set_num_threads(threads)
        for _ in range(steps):
            labels = torch.randint(4, (8,))
            loss = F.cross_entropy(
                model(torch.randn(8, 3, 16, 16) + labels.view(8, 1, 1, 1)), labels
            )
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            found.append(loss.item())
    finally:
        torch.set_num_threads(before)
    return torch.tensor(found)


def test_the_loss_follows_stocks_with_the_same_seed(fused_calls):
    """Rounding tips a ReLU sooner or later, and from then on any two runs drift apart."""
    model, stock = as_graphs(mobile_network())
    ours, theirs = (losses(it, 200, 2) for it in (model, stock))
    assert fused_calls
    assert_close(ours[:10], theirs[:10])
    assert ours[-50:].mean().item() == pytest.approx(theirs[-50:].mean().item(), rel=0.15)
    assert ours[-50:].mean() < 0.7 * ours[:10].mean()


def test_distributed_data_parallel(tmp_path, fused_calls):
    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
    try:
        models = [*map(DistributedDataParallel, as_graphs(mobile_network()))]
        assert_close(*(losses(it, 4, 2) for it in models))
    finally:
        torch.distributed.destroy_process_group()
    assert fused_calls


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_hugging_face_trainer(tmp_path, fused_calls, checkpointing):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    stock = transformers.BertForSequenceClassification(config)
    rows = [{"input_ids": torch.randint(1, 50, (9,)), "labels": at % 2} for at in range(24)]
    model, batch = copy.deepcopy(stock), transformers.default_data_collator(rows[:4])
    torchplan.pin(model, "*", "gemm.rows", op="linear")
    torchplan.pin(model, "*", "simd.attention")
    tune_regardless(model, batch)
    fused_calls.clear()
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "optim": "sgd"}
    options |= {"learning_rate": 0.5, "num_train_epochs": 2, "save_strategy": "no", "use_cpu": True}
    for each in (model, stock):
        arguments = transformers.TrainingArguments(
            tmp_path,
            gradient_checkpointing=checkpointing,
            report_to=[],
            disable_tqdm=True,
            **options,
        )
        transformers.Trainer(each, arguments, train_dataset=rows).train()
    assert fused_calls
    assert_close(*(nn.utils.parameters_to_vector(it.parameters()) for it in (model, stock)), 1e-5)
