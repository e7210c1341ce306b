"""Results stay channels_last between layers, and nobody can tell."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import (
    Call,
    assert_close,
    conv,
    holding,
    image,
    pinned,
    rows,
    small_cnn,
    tune_regardless,
)
from torch import nn

import torchplan
from torchplan.attaching import installation
from torchplan.runtime.channels_last import ChannelsLast

MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def surprised_by(use, in_graph=False):
    """A model tuned with a held result going to a convolution, which then does `use` with it."""

    def forward(self, x):
        y = self.first(x)
        self.seen = type(y)
        return self.second(y) if self.use is None else self.use(self, x, y)

    model, stock = pinned(Call(forward, first=conv(), second=conv(), use=None).eval(), "fused")
    with installation.editing(model) as layers:
        layers[""].plan.uncaptured = "" if in_graph else "this is a test of held tensors"
    model.use = stock.use = use
    return model, stock


def test_pooling_and_batch_norm_between_convolutions_get_channels_last():
    x = image()
    model, _ = holding(small_cnn(), x)
    torchplan.pin(model, [nn.MaxPool2d, nn.BatchNorm2d], "torch")  # ours would not show the layout
    found = {row["layer"]: row for row in rows(model, x)}
    assert found["0"]["held"] and not found["4"]["held"]
    assert "channels_last" in found["2"]["backend"]
    assert found["3.norm"]["held"] and found["3.norm"]["ran"] == "torch"


def write_through_reshape(self, x, y):
    y.reshape(-1)[::2] = 0
    return y


def write_through_alias(self, x, y):
    alias = y.detach()
    y += 1
    alias.mul_(2)
    return y, alias


def write_to_the_input(self, x, y):
    x.relu_()
    return y + x


def write_to_a_held_input(self, x, y):
    z = self.second(y)
    y.relu_()
    return z + y


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y.view(-1) * 2


def with_grad(self, x, y):
    with torch.enable_grad():
        return self.second(y * self.first.bias[:, None, None]).detach()


USES = {
    "return": lambda self, x, y: y,
    "nested return": lambda self, x, y: {"a": [y.relu(), (y,)]},
    "view": lambda self, x, y: y.view(len(y), -1),
    "view after followers": lambda self, x, y: F.max_pool2d(
        torch.cat([y, y.relu() * 2], 1), 2
    ).view(-1),
    "strides": lambda self, x, y: torch.tensor([*y.stride(), y.is_contiguous()]),
    "dropout": lambda self, x, y: F.dropout(y, 0.5, True),
    "randn_like": lambda self, x, y: y + torch.randn_like(y),
    "numpy": lambda self, x, y: torch.from_numpy(y.numpy().ravel("K")),
    "out": lambda self, x, y: torch.add(y, y, out=torch.empty(0)),
    "plain first": lambda self, x, y: x + y,
    "plain in place": lambda self, x, y: x.add_(y),
    "channels_last operand": lambda self, x, y: x.contiguous(memory_format=torch.channels_last) + y,
    "transposed operand": lambda self, x, y: x.mT + y,
    "broadcast": lambda self, x, y: y * y.mean((2, 3), keepdim=True).sigmoid(),
    "wider broadcast": lambda self, x, y: y + torch.ones(3, 1, 1, 1, 1),
    "mean": lambda self, x, y: (y.mean(0), y.mean(3), y.mean(1, keepdim=True)),
    "pad": lambda self, x, y: (F.pad(y, (1, 2)), F.pad(y, (1, 1, 1, 1), mode="reflect")),
    "interpolate": lambda self, x, y: F.interpolate(y, scale_factor=2, mode="bilinear"),
    "indices": lambda self, x, y: F.max_pool2d(y, 2, return_indices=True),
    "indexing": lambda self, x, y: y[:, 2:5],
    "as a weight": lambda self, x, y: F.conv2d(y, y),
    "linear": lambda self, x, y: F.linear(y, x[0, 0]),
    "deepcopy": lambda self, x, y: copy.deepcopy(y),
    "pickle": lambda self, x, y: pickle.loads(pickle.dumps(y)),
    "autograd function": lambda self, x, y: Function.apply(y),
    "two consumers": lambda self, x, y: self.second(y) + self.first(y.relu()) + y,
    "vmap": lambda self, x, y: torch.vmap(torch.sin)(y).contiguous(),
    **{
        use.__name__: use
        for use in (
            write_through_reshape,
            write_through_alias,
            write_to_the_input,
            write_to_a_held_input,
        )
    },
}


@pytest.mark.parametrize(
    ("mode", "in_graph"),
    [(torch.no_grad, False), (torch.inference_mode, False), (torch.inference_mode, True)],
)
@pytest.mark.parametrize("name", USES)
def test_any_use_gives_stocks_values_and_strides(name, mode, in_graph):
    model, stock = surprised_by(USES[name], in_graph)
    x, results = image(side=14), []
    for each in (model, stock):
        torch.manual_seed(1)
        with mode():
            results.append(each(x.clone()))
    assert in_graph or model.seen is ChannelsLast
    assert_close(*results)
    strides = [[t.stride() for t in torch.utils._pytree.tree_leaves(each)] for each in results]
    assert strides[0] == strides[1]


def test_gradients_turned_on_inside_the_call():
    model, stock = surprised_by(with_grad)
    x = image()
    with torch.no_grad():
        assert_close(model(x), stock(x))


@MODES
@pytest.mark.parametrize("fails", [False, True])
def test_a_result_that_is_kept_is_plain_after_the_call(mode, fails):
    def keep(self, x, y):
        self.kept = y
        if fails:
            raise ValueError
        return x

    model, stock = surprised_by(keep)
    x = image()
    for each in (model, stock):
        with mode(), pytest.raises(ValueError) if fails else mode():
            each(x)
    assert model.kept.is_contiguous()
    assert_close(model.kept, stock.kept)


@pytest.mark.parametrize("where", ["0", "2", "3", "3.conv1", "3.norm", "everywhere"])
@torch.no_grad()
def test_hooks_see_and_change_stock_tensors(where):
    x = image()
    model, stock = holding(small_cnn(), x)
    model(x)
    seen = []

    def hook(module, inputs, output):
        seen.extend((type(t), t.is_contiguous()) for t in (*inputs, output))
        return output * 2

    if where == "everywhere":
        handles = [nn.modules.module.register_module_forward_hook(hook)]
    else:
        handles = [each.get_submodule(where).register_forward_hook(hook) for each in (model, stock)]
    try:
        assert_close(model(x), stock(x))
    finally:
        for handle in handles:
            handle.remove()
    assert set(seen) == {(torch.Tensor, True)}


@torch.no_grad()
def test_a_channels_last_model_stays_channels_last():
    x = image().contiguous(memory_format=torch.channels_last)
    model, stock = holding(small_cnn().to(memory_format=torch.channels_last), x)
    assert model(x).stride() == stock(x).stride() != stock(x).contiguous().stride()
    assert_close(model(x), stock(x))


@torch.no_grad()
def test_code_that_cannot_take_a_held_tensor_gets_none():
    def forward(self, x):
        y = self.first(x)
        assert type(y) is torch.Tensor
        return self.second(y)

    x = image()
    model, stock = holding(Call(forward, first=conv(), second=conv()), x)
    assert_close(model(x), stock(x))


def test_the_gradient_of_a_returned_feature_map_has_stocks_strides():
    class Net(nn.Sequential):
        def forward(self, x):
            features = self[1](self[0](x).relu())
            return self[2](features), features

    (model, stock), x = pinned(Net(conv(), conv(), conv())), image()
    tune_regardless(model, x)
    ours, theirs = (torch.autograd.grad(y.sum(), f)[0] for y, f in (model(x), stock(x)))
    assert_close(ours, theirs)
    assert ours.stride() == theirs.stride()
