"""With gradients on, a model runs as a graph of fused layers, and autograd cannot tell."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import Call, assert_close, conv, image, rows, tune_regardless
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d, SqueezeExcitation, StochasticDepth
from training_support import as_graphs, assert_same_step

import torchplan
from torchplan.native import fused
from torchplan.native.conv import NativeConv
from torchplan.runtime.channels_last import ChannelsLast


def unit(activation=None, norm=nn.BatchNorm2d, **options):
    return nn.Sequential(conv(bias=False, **options), norm(8), activation or nn.SiLU(inplace=True))


def mobile():
    def forward(self, x):
        y = self.excite(self.inner(self.first(x)))
        return self.drop(self.norm(self.last(y))) + x

    parts = {"first": unit(), "inner": unit(nn.Hardswish(), groups=8), "norm": nn.BatchNorm2d(8)}
    more = {"excite": SqueezeExcitation(8, 4), "drop": StochasticDepth(0.4, "row")}
    return Call(forward, last=nn.Conv2d(8, 8, 1), **parts, **more), image(batch=5)


def encoder():
    def forward(self, x):
        heads = (it.unflatten(2, (2, 8)).transpose(1, 2) for it in self.mix(x).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=0.2).transpose(1, 2).flatten(2)
        x = self.norm(F.dropout(mixed, 0.1) + x)
        return self.last(x + F.dropout(self.down(F.gelu(self.up(x))), 0.3))

    linear = {"mix": nn.Linear(16, 48), "up": nn.Linear(16, 40), "down": nn.Linear(40, 16)}
    return Call(forward, norm=nn.LayerNorm(16), last=nn.RMSNorm(16), **linear), torch.randn(
        3, 7, 16
    )


def vocoder():
    up = nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(8, 6, 4, 2, 1))
    layers = [nn.Conv1d(8, 8, 3, dilation=3), nn.LeakyReLU(0.1), up, nn.BatchNorm1d(6), nn.GELU()]
    return nn.Sequential(*layers, nn.Conv1d(6, 2, 5)), torch.randn(2, 8, 30)


def convnext():
    block = torchvision.models.convnext.CNBlock(8, 0.5, 0.3)
    return nn.Sequential(conv(), block, conv()), image(batch=4)


def frozen_norms():
    block = torchvision.models.resnet.BasicBlock(8, 8, norm_layer=FrozenBatchNorm2d)
    for each in block.buffers():
        each.uniform_(0.5, 1.5)
    return nn.Sequential(conv(), block, unit().eval()), image()


# With the numbers of fused layers, and of those that convolve.
MODELS = {mobile: (7, 5), encoder: (5, 3), vocoder: (3, 3), convnext: (7, 5), frozen_norms: (5, 4)}


@pytest.mark.parametrize("make", MODELS)
def test_blocks_are_few_fused_layers_with_stocks_gradients(make, fused_calls):
    model, x = make()
    model, stock = as_graphs(model)
    assert_same_step(model, stock, x)
    kernels = [it.kernel for it in fused_calls]
    assert (
        len(kernels),
        sum(it in (fused.CONV, fused.TRANSPOSED_CONV) for it in kernels),
    ) == MODELS[make]
    assert_same_step(model, stock, x[1:, ...].repeat(3, *[1] * (x.dim() - 1)))
    assert saved_bytes(model, x) <= saved_bytes(stock, x)


def saved_bytes(model, x):
    """Of all that the backward pass keeps alive."""
    output = model(x)  # which keeps its node alive
    nodes, seen, sizes = [output.grad_fn], set(), {}
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += (it for it, _ in node.next_functions)
            own = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
            for it in (*own, *getattr(node, "saved_tensors", ())):
                if isinstance(it, torch.Tensor):
                    sizes[it.untyped_storage().data_ptr()] = it.untyped_storage().nbytes()
    return sum(sizes.values())


def written_through_a_view(self, x, y):
    z = self.second(y)
    z[:, :2].mul_(2)
    return self.third(z)


def written_after_use(self, x, y):
    z = self.third(F.relu(y))
    y += z
    return self.second(y)


def partly_without_gradients(self, x, y):
    with torch.no_grad():
        z = self.second[1](self.third(y))
    return self.third(z.add_(y))


def twice_in_another_order(self, x, y):
    one, two = self.third(y), self.third(x)
    return self.second[1](two) * self.second[1](one)


def reading_running_moments(self, x, y):
    z = self.third(x) * self.second[1].running_var[:, None, None]
    return self.second[1](y) + z


def on_slices(self, x, y):
    low, high = torch.cat([y, self.third(y)], 1).chunk(2, 1)
    return F.relu(self.second[1](low) + high) + self.third(high)


USES = {
    "slices as inputs and as a residual": on_slices,
    "a gate on a sum": lambda self, x, y: (y + self.third(x)) * y.mean((2, 3), True).sigmoid(),
    "a keyword in place": lambda self, x, y: self.third(y.mul_(other=x)),
    "running moments as a factor": reading_running_moments,
    "a view": lambda self, x, y: self.second(y).view(2, -1).cumsum(1),
    "a view as the output": lambda self, x, y: self.second(y)[:, 1:].permute(0, 2, 1, 3),
    "slices and a concatenation": lambda self, x, y: self.second(torch.cat(y.chunk(2, 1)[::-1], 1)),
    "a concatenation with the input": lambda self, x, y: torch.cat([self.second(y), x], 1).mean(
        (2, 3)
    ),
    "pooling and resizing": lambda self, x, y: self.second(
        F.interpolate(F.max_pool2d(y, 2), None, 2)
    ),
    "dropout on an image": lambda self, x, y: self.second(F.dropout(y, 0.5, inplace=False)),
    "dropout of channels": lambda self, x, y: self.second(F.dropout2d(y, 0.5)),
    "noise in the order of memory": lambda self, x, y: self.second(y + torch.randn_like(y)),
    "a clamp at its limit": lambda self, x, y: self.third(
        y.floor().add(y - y.detach()).clamp(min=0)
    ),
    "a sum with itself": lambda self, x, y: self.second((y + y).relu_()),
    "a size as a factor": lambda self, x, y: self.third(y * y.shape[0]),
    "a write through a view": written_through_a_view,
    "a write after a use": written_after_use,
    "a part without gradients": partly_without_gradients,
    "a batch norm used twice": twice_in_another_order,
}


def using(use):
    def forward(self, x):
        return use(self, x, self.first[1](self.first[0](x)))

    return as_graphs(Call(forward, first=unit(), second=unit(), third=conv()))


@pytest.mark.parametrize("name", USES)
def test_any_use_gives_stocks_results(name, fused_calls):
    model, stock = using(USES[name])
    assert_same_step(model, stock, image())
    assert model._torchplan.graphs.all_captures() and fused_calls
    ours, theirs = model(x := image()), stock(x)
    assert (type(ours), ours.stride()) == (torch.Tensor, theirs.stride())


@pytest.mark.parametrize("first", [nn.ReLU(), nn.Dropout(0.3)])
def test_the_caller_may_write_to_what_stock_does_not_save(first):
    x, found = torch.randn(5, 8), []
    for model in as_graphs(nn.Sequential(first, nn.Linear(8, 8))):
        torch.manual_seed(1)
        y = x.requires_grad_() * 2
        y += model(y)
        found.append(torch.autograd.grad(y.square().sum(), [x, model[1].weight]))
    assert_close(*found)


def test_a_weight_whose_data_is_set_in_forward():
    def forward(self, x):
        y = self.first(x) + self.shift
        self.shift.data = self.shift.data * 0.5
        return self.last(y.relu())

    parts = {"first": nn.Linear(8, 8), "shift": torch.randn(8), "last": nn.Linear(8, 8)}
    assert_same_step(*as_graphs(Call(forward, **parts)), torch.randn(5, 8))


def written_attention():
    def forward(self, x):
        query, key, value = self.mix(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return (query @ key.transpose(-1, -2) * 0.5).softmax(-1) @ value

    return Call(forward, mix=nn.Linear(8, 24)), torch.randn(2, 5, 8)


def test_what_is_returned_gets_its_whole_gradient():
    def forward(self, x):
        y = self.first(x)
        z = F.silu(self.norm(y))
        self.kept = self.last(z)
        return y, z, self.kept.mean((2, 3)).square().sum() + z.mean((2, 3)).square().sum()

    x, found = image(), []
    for model in as_graphs(Call(forward, first=conv(), norm=nn.BatchNorm2d(8), last=conv())):
        *middle, loss = model(x)
        middle[1].register_hook(lambda grad: grad.view(-1).cos().view(grad.shape))
        found.append(torch.autograd.grad(loss, [*middle, model.kept, model.first.weight]))
    assert_close(*found)


@pytest.mark.filterwarnings("ignore:Pins do not hold under batched")
@pytest.mark.parametrize("make", [mobile, encoder, frozen_norms, written_attention])
def test_gradients_of_gradients_and_batches_of_them(make):
    (model, x), found = make(), []
    for each in as_graphs(model):
        torch.manual_seed(1)
        output = each(x.requires_grad_())
        seeds = torch.randn(2, *output.shape)
        batch = torch.autograd.grad(output, x, seeds, retain_graph=True, is_grads_batched=True)
        (slope,) = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
        second = torch.autograd.grad(
            slope.square().sum(), [x, *each.parameters()], materialize_grads=True
        )
        found.append((batch, slope, torch.cat([it.flatten() for it in second])))
    assert_close(*found, tolerance=2e-4)


def test_hooks_accumulation_and_a_second_backward_pass():
    x, found = image(), []
    for model in as_graphs(nn.Sequential(unit(), unit())):
        order = []
        model[0][0].weight.register_hook(lambda grad: grad * 2)
        for name, each in model.named_parameters():
            each.register_post_accumulate_grad_hook(lambda _, at=name[0], to=order: to.append(at))
        loss = model(x).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        assert order[0] == "1" and order[-1] == "0" and len(order) == 12
        found.append([it.grad for it in model.parameters()])
    assert_close(*found)


def test_a_weight_that_is_written_to_before_the_backward_pass_is_an_error():
    model, _ = as_graphs(nn.Sequential(unit(), unit()))
    loss = model(image()).sum()
    with torch.no_grad():
        model[1][0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    def forward(self, x):
        return self.last(checkpoint(self.inner, self.first(x), use_reentrant=reentrant))

    assert_same_step(
        *as_graphs(Call(forward, first=unit(), inner=mobile()[0], last=unit())), image()
    )


def test_frozen_weights_are_packed_once_and_can_be_thawed(monkeypatch, fused_calls, native_calls):
    model = nn.Sequential(unit().eval(), unit().eval(), conv(), unit().eval(), conv())
    model, stock = as_graphs(model.requires_grad_(False))
    packs, pack, x = [], NativeConv.pack, image()
    monkeypatch.setattr(NativeConv, "pack", lambda *it: packs.append(1) or pack(*it))

    def gradients(it):
        it.zero_grad()
        it(x).square().sum().backward()
        return [each.grad for each in it.parameters() if each.grad is not None]

    for thawed, programs in ((2, 2), (0, 0)):
        for each in (model, stock):
            each[thawed].requires_grad_()
        assert_close(gradients(model), gradients(stock))
        del packs[:], native_calls[:], fused_calls[:]
        assert_close(gradients(model), gradients(stock))
        assert (
            sum(it != "fused layer" for it in native_calls) == programs
            and len(fused_calls) == 5 - programs
        )
        assert len(packs) == 0
    for each in (model, stock):
        each[4].weight.data.mul_(2)
    assert_close(gradients(model), gradients(stock))


def test_an_error_without_gradients_leaves_them_on():
    def forward(self, x, index):
        with torch.no_grad():
            picked = x[index]
        return self.first(picked)

    model, _ = as_graphs(Call(forward, first=unit()))
    model(image(), torch.tensor([0, 1]))
    with pytest.raises(IndexError):
        model(image(), torch.tensor([0, 7]))
    assert torch.is_grad_enabled()


def test_nothing_of_a_step_outlives_it():
    model, x = as_graphs(mobile()[0])[0], image()
    model(x).sum().backward()
    gc.collect()
    gc.disable()
    try:
        output = model(x := image())
        memory = [weakref.ref(it.untyped_storage()) for it in (x, output, *model.parameters())]
        del model, x, output
        assert not any(it() is not None for it in memory)
    finally:
        gc.enable()


def test_tuning_makes_graphs_that_keep_their_layout_between_them(fused_calls):
    def branching(self, x):
        y = self.first(x)
        self.seen = type(y) if bool(x.isfinite().all()) else None
        return self.last(y)

    model = Call(branching, first=unit(), last=unit())
    stock, x = copy.deepcopy(model), image().requires_grad_()
    torchplan.pin(model, "*", "direct.pixels", op="conv2d")
    tune_regardless(model, x)
    del fused_calls[:]
    assert_same_step(model, stock, x)
    assert model.seen is ChannelsLast and [it.kernel for it in fused_calls] == [fused.CONV, 0] * 2
    ran = {(it["layer"], it["direction"]): (it["ran"], it["calls"]) for it in rows(model, x)}
    assert ran["last.1", "forward"] == ("fused", 1)
    assert ran["last.0", "grad_weight"] == ("direct.pixels", 1)


@pytest.mark.parametrize("how", ["pin", "exclude", "hook"])
def test_a_batch_norm_can_be_kept_apart(how, fused_calls):
    model = nn.Sequential(unit(), conv())
    stock, x = copy.deepcopy(model), image()
    torchplan.pin(model, "*", "direct.pixels", op="conv2d")
    if how == "pin":
        torchplan.pin(model, "0.1", "aten.plain")
    elif how == "exclude":
        torchplan.require(model, "*", exclude=["fused", "simd"])
    tune_regardless(model, x)
    seen = []
    if how == "hook":
        model[0][1].register_forward_hook(lambda *it: seen.append(it[2].is_contiguous()))
    del fused_calls[:]
    assert_same_step(model, stock, x)
    assert not any(it.kernel and it.statistics for it in fused_calls)
    assert seen == [True] * (how == "hook")
