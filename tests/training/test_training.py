"""Training on our kernels, with results and gradients that stay channels_last between layers."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from support import Block, Call, assert_close, conv, gradients, image, pinned, rows, tune_regardless
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchplan
from torchplan.planning.bench import Bench
from torchplan.runtime.channels_last import ChannelsLast


def trained_held(model, x, candidate="winograd.f2"):
    model, stock = pinned(model.train(), candidate, op="conv2d")
    tune_regardless(model, x)
    return model, stock


def assert_same_step(model, stock, x):
    ours, theirs = gradients(model, x), gradients(stock, x)
    assert [each.stride() for each in ours] == [each.stride() for each in theirs]
    assert_close(*(torch.cat([it.flatten() for it in each]) for each in (ours, theirs)))
    assert_close(model.state_dict(), stock.state_dict())


def test_layout_is_planned_through_the_backward_pass():
    x = image()
    model = nn.Sequential(conv(), nn.MaxPool2d(2), Block(), conv())
    torchplan.require(model, "*", exclude="fused")
    model, stock = trained_held(model, x)
    held = {(it["layer"], it["direction"]) for it in rows(model, x.requires_grad_()) if it["held"]}
    assert {
        ("0", "forward"),
        ("2.norm", "forward"),
        ("3", "grad_input"),
        ("1", "grad_input"),
    } <= held
    assert not {("3", "forward"), ("0", "grad_input")} & held
    assert_same_step(model, stock, x)


class Contiguous(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x.view(-1) * 2).view(x.shape)

    @staticmethod
    def backward(ctx, grad):
        return (grad.view(-1) * 2).view(grad.shape)


def hooked(self, x, y):
    y.register_hook(lambda grad: grad * 3)
    return self.second(y)


def penalized(self, x, y):
    z = self.second(y)
    return torch.autograd.grad(z.square().sum(), self.first.weight, create_graph=True)[0], z


def without_gradients(self, x, y):
    with torch.no_grad():
        z = self.block(y)
    return self.second(y) + z


USES = {
    "a view": lambda self, x, y: (self.second(y), y.view(2, -1).square()),
    "a view written to": lambda self, x, y: self.second(y.view(-1).mul_(2).view(y.shape)),
    "an output": lambda self, x, y: (self.second(y.relu_()), y),
    "dropout": lambda self, x, y: self.second(F.dropout(y, 0.5)),
    "a custom function after": lambda self, x, y: self.second(Contiguous.apply(y)),
    "a custom function beside": lambda self, x, y: self.second(y + Contiguous.apply(x)),
    "a concatenation": lambda self, x, y: torch.cat([y, self.second(y)], 1).mean((2, 3)),
    "a checkpoint": lambda self, x, y: checkpoint(self.block, y, use_reentrant=False),
    "a reentrant checkpoint": lambda self, x, y: checkpoint(self.block, y, use_reentrant=True),
    "a tensor hook": hooked,
    "a gradient penalty": penalized,
    "a part without gradients": without_gradients,
}


def surprised_by(use):
    def forward(self, x):
        torch.manual_seed(1)
        y = self.first(self.block(x))
        self.seen = type(y)
        return self.second(y) if self.use is None else self.use(self, x, y)

    parts = {"first": conv(), "block": Block(), "second": conv(), "use": None}
    model, stock = trained_held(Call(forward, **parts), image().requires_grad_())
    model.use = stock.use = use
    return model, stock


@pytest.mark.parametrize("name", USES)
def test_any_use_of_a_held_result_gives_stocks_gradients(name):
    model, stock = surprised_by(USES[name])
    assert_same_step(model, stock, image())
    assert model.seen is ChannelsLast


def test_a_result_that_is_kept_is_plain_and_one_that_only_the_graph_has_is_not_copied():
    def keep(self, x, y):
        self.kept, z = y, self.first(y)
        self.inner = weakref.ref(z)
        return self.second(z)

    model, _ = surprised_by(keep)
    output = model(image())
    assert (
        type(model.kept) is torch.Tensor and model.kept.is_contiguous() and output.is_contiguous()
    )
    saved = output.grad_fn.saved_tensors[1]
    assert type(saved) is torch.Tensor and saved.is_contiguous(memory_format=torch.channels_last)
    gc.disable()
    try:
        del output, saved
        assert model.inner() is None
    finally:
        gc.enable()


def test_a_backward_hook_sees_stocks_gradients():
    (model, stock), seen = surprised_by(None), []
    model.second.register_full_backward_hook(lambda _, grads, __: seen.append(grads[0].view(-1)))
    assert_same_step(model, stock, image())
    assert len(seen) == 1


def test_writing_to_a_saved_result_is_an_error_as_in_stock():
    model, _ = surprised_by(lambda self, x, y: (self.second(y), y.view(-1).zero_())[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(image()).sum().backward()


@pytest.mark.parametrize(
    ("candidate", "groups"),
    [("winograd.f4.small", 1), ("winograd.f2.shared", 1), ("direct.pixels", 2), ("depthwise", 40)],
)
def test_gradients_have_the_same_bits_on_any_number_of_threads(candidate, groups):
    model = nn.Sequential(conv(40, groups=groups, bias=False), nn.BatchNorm2d(40))
    torchplan.pin(model, "0", candidate), torchplan.pin(model, "1", "simd")
    x, threads, results = image(40, 50, 3), torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append([each.clone() for each in gradients(model, x)])
    finally:
        torch.set_num_threads(threads)
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def test_a_cnn_learns_the_digits_as_stock_does():
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    order = torch.randperm(len(images))
    images, labels = images[order], torch.tensor(digits.target)[order]
    layers = [
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        Block(16),
        nn.MaxPool2d(2),
    ]
    stock = nn.Sequential(*layers, conv(16, groups=16), nn.Flatten(), nn.Linear(256, 10))
    model = copy.deepcopy(stock)
    torchplan.pin(model, ["0", "3"], "winograd.f4"), torchplan.pin(model, "5", "depthwise")
    torchplan.pin(model, "7", "gemm")
    tune_regardless(model, images[:50])

    def train(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.02, 0.9), []
        for batch in torch.arange(1500).split(50) * 3:
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            losses.append(loss.item())
        return losses, (
            model.eval()(images[1500:]).argmax(1) == labels[1500:]
        ).float().mean().item()

    (losses, accuracy), (stock_losses, stock_accuracy) = train(model), train(stock)
    assert losses[:5] == pytest.approx(stock_losses[:5], rel=1e-4)
    assert losses == pytest.approx(stock_losses, abs=0.02)
    assert accuracy > 0.9 and accuracy == pytest.approx(stock_accuracy, abs=0.011)


def test_a_kept_result_of_batch_norm_gets_its_whole_gradient():
    def forward(self, x):
        self.kept = self.norm(self.first(x))
        return self.second(F.relu(self.kept))

    model, x = Call(forward, first=conv(), norm=nn.BatchNorm2d(8), second=conv()), image()
    stock = copy.deepcopy(model)
    torchplan.pin(model, "norm", "simd")
    trained_held(model, x)
    assert_close(*(torch.autograd.grad(it(x).square().sum(), it.kept) for it in (model, stock)))


def test_pooling_that_is_as_fast_as_stocks_wins_by_not_saving_its_input(monkeypatch):
    monkeypatch.setattr(Bench, "time", lambda *_: 1e-4)
    model, x = nn.MaxPool2d(2), torch.randn(4, 16, 64, 64, requires_grad=True)
    tune_regardless(model, x)
    assert [it.shape for it in model(x).grad_fn.saved_tensors] == [(4, 16, 32, 32)]
