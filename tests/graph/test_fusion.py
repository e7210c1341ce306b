"""Chains of calls become one pass over memory, and give stock's results."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fusing import (
    MODES,
    assert_like_stock,
    captured,
    fused,
    hand_written,
    instructions,
    left_to_aten,
    norm,
    sequential,
)
from support import Call, conv, image, rows, tune_regardless
from torch import nn

import torchplan

ACTIVATIONS = [
    ("relu", nn.ReLU(), torch.relu),
    ("relu", nn.ReLU(inplace=True), torch.Tensor.relu_),
    ("relu6", nn.ReLU6(inplace=True), F.relu6),
    ("hardtanh", nn.Hardtanh(-0.5, 2), lambda x: F.hardtanh(x, -0.3, 0.7, inplace=True)),
    ("leaky_relu", nn.LeakyReLU(0.2), lambda x: F.leaky_relu(x, 3)),
    ("hardswish", nn.Hardswish(), lambda x: F.hardswish(x, inplace=True)),
    ("silu", nn.SiLU(inplace=True), F.silu),
    ("sigmoid", nn.Sigmoid(), torch.Tensor.sigmoid_),
    ("hardsigmoid", nn.Hardsigmoid(inplace=True), F.hardsigmoid),
    ("gelu", nn.GELU(), F.gelu),
    ("gelu_tanh", nn.GELU("tanh"), lambda x: F.gelu(x, approximate="tanh")),
]


def assert_passes(model, x, count):
    """Of the pointwise passes that are no part of a convolution."""
    names = instructions(model, x)
    assert (
        len([it for it in names if "conv" not in it and "pool" not in it and it != "copy"]) == count
    )


def chains(model, x):
    return {row["layer"]: tuple(row["fused"]) for row in rows(model, x) if row["fused"]}


def assert_all_fused(model, stock, x):
    assert left_to_aten(stock, x) and not left_to_aten(model, x)
    assert_like_stock(model, stock, x)


def assert_launches(model, x, calls, count):
    calls.clear()
    with torch.no_grad():
        model(x)
    assert len(calls) == count


@pytest.mark.parametrize(("name", "module", "function"), ACTIVATIONS)
def test_each_activation_as_a_module_and_as_a_function(name, module, function):
    def forward(self, x):
        return function(self.norm(self.conv(self.layers(x))))

    layers = nn.Sequential(conv(), norm(), copy.deepcopy(module))
    x = 8 * image()
    model, stock = fused(Call(forward, layers=layers, conv=conv(), norm=norm()), x)
    assert chains(model, x) == dict.fromkeys(["layers.0", "conv"], ("batch_norm", name))
    assert_all_fused(model, stock, x)
    assert_passes(model, x, 0)


@pytest.mark.parametrize(
    ("candidate", "make"),
    [
        ("winograd.f2.small", conv),
        ("winograd.f4.shared", lambda: conv(bias=False)),
        ("direct.channels", lambda: conv(groups=2)),
        ("direct.pixels", lambda: nn.ConvTranspose2d(8, 8, 3, padding=1)),
        ("depthwise", lambda: conv(groups=8)),
    ],
)
@pytest.mark.parametrize(
    "add", [lambda y, x: y + x, lambda y, x: torch.add(x, y), torch.Tensor.__iadd__]
)
def test_a_residual_block_on_each_kernel(candidate, make, add, native_calls):
    def forward(self, x):
        x = self.stem(x).relu()
        return F.silu(add(self.norm(self.conv(x)), x))

    x = image()
    block = Call(forward, stem=make(), conv=make(), norm=norm(affine=False))
    model, stock = fused(block, x, candidate=candidate)
    assert chains(model, x)["conv"] == ("batch_norm", "add", "silu")
    assert_all_fused(model, stock, x)
    assert_launches(model, x, native_calls, 2)
    assert_passes(model, x, 0)


@pytest.mark.parametrize(
    ("candidate", "size", "groups", "own_passes"),
    [
        ("direct.pixels", 1, 1, 0),
        ("direct.pixels", 1, 2, 0),
        ("winograd.f4.large", 3, 1, 0),  # whose padding must stay zero
        ("direct.pixels", 3, 1, 1),
    ],
)
def test_cat_and_batch_norm_before_a_convolution(candidate, size, groups, own_passes):
    def forward(self, x):
        return self.dense(torch.cat([self.left(x), self.right(x)], 1))

    last = nn.Conv2d(14, 6, size, padding=size // 2, groups=groups)
    dense = nn.Sequential(norm(14), nn.ReLU(inplace=True), last, nn.SiLU())
    parts = {"left": nn.Conv2d(8, 5, 3), "right": nn.Conv2d(8, 9, 3), "dense": dense}
    x = image()
    model, stock = fused(Call(forward, **parts), x, candidate=candidate)
    assert_all_fused(model, stock, x)
    assert_passes(model, x, own_passes)


def squeezed(self, x):
    return self.excite(self.squeeze(x)).sigmoid()


@pytest.mark.parametrize(
    ("candidate", "size", "own_passes"),
    [("direct.pixels", 1, 0), ("winograd.f4.large", 3, 0), ("direct.pixels", 3, 1)],
)
@pytest.mark.parametrize(
    ("scale", "passes"),
    [
        (lambda self, x: squeezed(self, x) * x, 0),
        (lambda self, x: self.norm(x.mul(squeezed(self, x))).relu_(), 1),
        (lambda self, x: torch.mul(x, self.norm.weight.view(-1, 1, 1)), 0),
        (lambda self, x: x * self.norm.bias.view(1, -1, 1, 1), 0),
    ],
)
def test_a_scale_before_a_convolution(candidate, size, own_passes, scale, passes):
    last = nn.Conv2d(
        11, 6, size, padding=size // 2, padding_mode="reflect" if size > 1 else "zeros"
    )
    parts = {"first": nn.Conv2d(8, 11, 3), "norm": norm(11), "last": last}
    parts |= {"squeeze": nn.AdaptiveAvgPool2d(1), "excite": nn.Conv2d(11, 11, 1)}
    stock = Call(lambda self, x: self.last(scale(self, self.first(x))).relu(), **parts).eval()
    model, x = copy.deepcopy(stock), image(batch=3) + torch.randn(3, 8, 1, 1)
    torchplan.pin(model, "*", "direct.pixels", op="conv")
    torchplan.pin(model, "last", candidate)
    torchplan.pin(model, "squeeze", "simd")
    tune_regardless(model, x)
    assert "mul" in left_to_aten(stock, x)
    assert_all_fused(model, stock, x)
    assert_passes(model, x, own_passes + passes)


def scaled_then(change):
    def forward(self, x):
        x, factors = self.first(x), torch.linspace(-1, 1, 16).view(2, 8, 1, 1)
        y = x * factors
        change(x, factors)
        return self.last(y), x

    return forward


@pytest.mark.parametrize(
    "forward",
    [
        scaled_then(lambda x, factors: x.mul_(3)),
        scaled_then(lambda x, factors: factors.zero_()),
        lambda self, x: self.last(((x := self.first(x)) * x.mean((2, 3), True) + x).relu()),
        lambda self, x: self.last(
            self.first(x) * torch.arange(16.0).view(8, 2, 1, 1).transpose(0, 1)
        ),
        lambda self, x: self.last(self.first(x[:1]) * torch.arange(16.0).view(2, 8, 1, 1)),
        lambda self, x: self.last(self.first(x) * torch.arange(8).view(8, 1, 1)),
        lambda self, x: self.last(self.first(x) * torch.arange(8.0).view(8, 1)),
        lambda self, x: self.last(self.first(x) * torch._efficientzerotensor(8, 1, 1) + x),
        lambda self, x: self.first(x) * torch.arange(8.0).double().view(8, 1, 1),
    ],
)
def test_products_that_only_look_like_a_scale_and_writes_after_one(forward):
    x = image(side=8, batch=2)
    assert_like_stock(*fused(Call(forward, first=conv(), last=conv()), x), x)


@pytest.mark.parametrize(
    ("shape", "after", "chain"),
    [
        ((3, 5, 8), lambda self, y: F.gelu(y), ("gelu",)),
        ((8,), lambda self, y: F.gelu(y), ("gelu",)),
        ((5, 8), lambda self, y: self.norm(y).relu_(), ("batch_norm", "relu")),
        ((5, 8), lambda self, y: y + torch.ones(5, 16), ("add",)),
    ],
)
def test_linear_layers(shape, after, chain):
    def forward(self, x):
        return self.down(after(self, self.up(x)))

    parts = {"up": nn.Linear(8, 16), "norm": norm(16, nn.BatchNorm1d), "down": nn.Linear(16, 4)}
    x = torch.randn(shape)
    model, stock = fused(Call(forward, **parts), x)
    assert chains(model, x) == {"up": chain}
    assert_all_fused(model, stock, x)


def test_a_model_whose_only_chain_comes_before_a_convolution():
    def forward(self, x):
        return self.last(self.norm(torch.cat([self.left(x), self.right(x)], 1)).relu())

    x = image()
    parts = {"left": conv(), "right": conv(), "norm": norm(16), "last": conv(16)}
    assert_all_fused(*fused(Call(forward, **parts), x), x)


def test_a_batch_norm_across_the_rows_of_a_linear_layer_is_left_alone():
    x = torch.randn(2, 16, 3, 8)
    model, stock = fused(nn.Sequential(nn.Linear(8, 16), norm(16), nn.ReLU()), x)
    assert_like_stock(model, stock, x)


def test_a_result_with_two_consumers_is_computed_once(native_calls):
    def forward(self, x):
        y = self.norm(self.conv(x))
        return F.relu(y), F.silu(y)

    x = image()
    model, stock = fused(Call(forward, conv=conv(), norm=norm()), x)
    assert chains(model, x) == {"conv": ("batch_norm",)}
    assert_like_stock(model, stock, x)
    assert_launches(model, x, native_calls, 1)


@MODES
@pytest.mark.parametrize("make", [hand_written, sequential])
def test_shapes_that_were_not_tuned(make, mode):
    model, stock = make()
    for x in (image(side=7, batch=3), image(side=1), image(batch=0), image()[0], image().mT):
        if x.dim() == 4:
            assert_like_stock(model, stock, x, mode=mode)
        else:
            with mode(), pytest.raises(ValueError, match="expected 4D input"):
                model(x)
    assert not left_to_aten(model, image(side=7))


@pytest.mark.parametrize(
    ("layers", "unfused"),
    [
        ("*", {"batch_norm", "leaky_relu", "hardtanh"}),
        ("1.1", {"batch_norm"}),
    ],
)
def test_fusion_can_be_excluded_and_let_in_again(layers, unfused):
    (model, stock), x = sequential(), image()
    assert not left_to_aten(model, x)
    torchplan.require(model, layers, exclude="fused")
    assert left_to_aten(model, x) == unfused
    assert_like_stock(model, stock, x)
    torchplan.require(model, layers, exclude=[])
    assert not left_to_aten(model, x)


def test_a_pinned_batch_norm_is_not_fused():
    (model, stock), x = sequential(), image()
    assert not left_to_aten(model, x)
    torchplan.pin(model, nn.BatchNorm2d, "torch")
    assert "batch_norm" in left_to_aten(model, x)
    assert_like_stock(model, stock, x)


def test_a_saved_plan_fuses_the_same_chains(tmp_path):
    (model, stock), x = hand_written(), image()
    torchplan.plan_of(model).save(tmp_path / "plan.json")
    other = copy.deepcopy(stock)
    torchplan.apply(other, tmp_path / "plan.json")
    assert chains(other, x) == chains(model, x) == {"conv": ("batch_norm", "add", "relu")}
    assert_all_fused(other, stock, x)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_is_read_in_place(mode):
    padded = nn.Conv2d(8, 8, 3, padding=(1, 2), padding_mode=mode)
    x = image(side=13)
    model, stock = fused(
        nn.Sequential(conv(), nn.ReLU(), padded, nn.ReLU(), conv()), x, candidate="winograd"
    )
    assert_like_stock(model, stock, x)
    assert_passes(model, x, 0)


def test_padding_before_any_other_use():
    def forward(self, x):
        y = self.first(x)
        padded = F.pad(y, (3, 0, 1, 2), "reflect")
        return self.second(y.relu_()), padded, self.second(F.pad(y, (-1, 12, 0, 0), "replicate"))

    x = image()
    assert_like_stock(*fused(Call(forward, first=conv(), second=conv()), x), x)


def test_fusion_can_be_pinned_with_no_example():
    stock = nn.Sequential(conv(), norm(), nn.ReLU(), conv(groups=8), nn.SiLU()).eval()
    model, x = copy.deepcopy(stock), image()
    torchplan.pin(model, "*", "fused")
    assert_all_fused(model, stock, x)
    tune_regardless(model, x)
    assert chains(model, x) == {"0": ("batch_norm", "relu"), "3": ("silu",)}
    with pytest.raises(torchplan.RuleError, match="needs dtype float32"):
        model.double()(x.double())


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.SiLU(inplace=True)], ids=repr)
@pytest.mark.parametrize("groups", [1, 8])
def test_a_layer_on_onednn_between_two_segments(groups, activation, mode=torch.no_grad):
    def forward(self, x):
        x = self.first(x)
        return self.last(self.inner(x)), self.last(self.inner[2](self.inner[1](self.other(x)) + x))

    wide = nn.Conv2d(8, 8, 3, padding=1, groups=groups)
    inner = nn.Sequential(wide, norm(), copy.deepcopy(activation))
    stock = Call(forward, first=conv(), inner=inner, other=conv(), last=conv()).eval()
    model, x = copy.deepcopy(stock), image()
    torchplan.pin(model, "*", "fused")
    torchplan.pin(model, ["inner.0", "other"], "onednn.post_ops")
    tune_regardless(model, x)
    assert_like_stock(model, stock, x, mode=mode)
    assert not left_to_aten(model, x)
    for each in (model, stock):
        for tensor in each.inner.state_dict().values():
            tensor.data.mul_(2)
    assert_like_stock(model, stock, x, mode=mode)
    x[0, 0, 5, 5] = torch.nan
    with mode():
        for actual, expected in zip(model(x), stock(x), strict=True):
            assert expected.isnan().any() and actual[expected.isnan()].isnan().all()


@torch.no_grad()
def test_strassen_keeps_the_images_of_a_batch_apart():
    layer, x = nn.Conv2d(32, 32, 1), torch.randn(3, 32, 3, 3)
    x[1] = torch.nan
    torchplan.pin(layer, "*", "strassen")
    assert layer(x).isnan().flatten(1).any(1).tolist() == [False, True, False]


def shuffled(x, groups):
    batch, _, height, width = x.shape
    return x.view(batch, groups, -1, height, width).transpose(1, 2).reshape(x.shape)


def shuffle_unit(self, x):
    kept, other = self.first(x).chunk(2, 1)
    return self.last(shuffled(torch.cat([kept, self.narrow(other)], 1), 2))


def split_and_join(self, x):
    parts = list(self.first(x).split(4, 1))
    parts.append(parts[-1] + F.silu(self.narrow(parts[-1])))
    return self.join(torch.cat(parts, 1))


def nested_cats(self, x):
    a, b = self.first(x), self.narrow(x[:, :4])
    return self.wide(torch.cat([a, b, self.join(torch.cat([a, b], 1))], 1))


def excited(self, x):
    x = self.depthwise(self.first(x)).relu()
    return self.last(x * F.hardsigmoid(self.first(x.mean((2, 3), keepdim=True))))


def across_channels(self, x):
    y = self.layer_norm((x := self.first(x)).permute(0, 2, 3, 1))
    return self.last(self.linear(y).permute(0, 3, 1, 2) * self.gamma + x)


def frozen_norm(self, x):
    scale = self.gamma * (self.gamma * self.gamma + 1e-5).rsqrt()
    return self.last(self.first(x) * scale + (1 - scale * self.gamma).reshape(1, -1, 1, 1))


def upsampled(self, x):
    x = self.first(x)
    small = F.interpolate(self.narrow(x[:, 4:, ::2, ::2]), size=x.shape[2:], mode="bilinear")
    return self.join(torch.cat([small, x], 1))


@pytest.mark.parametrize(
    ("forward", "others"),
    [
        (shuffle_unit, ["channel_shuffle"]),
        (split_and_join, []),
        (nested_cats, ["copy"]),  # of the input's slice
        (excited, ["mean"]),
        (across_channels, ["layer_norm"]),
        (upsampled, ["copy", "interpolate"]),  # of every other pixel
    ],
)
def test_what_lies_between_layers_takes_no_pass_or_one(forward, others):
    model, stock = captured(with_parts(forward))
    assert_all_fused(model, stock, x := image())
    names = instructions(model, x)
    assert names[0] == "copy"  # to channels_last, and perhaps a last one back
    assert [
        it
        for it in names[1 : -1 if names[-1] == "copy" else None]
        if "conv" not in it and it != "linear"
    ] == others


def test_vectors_that_are_computed_from_weights_follow_them():
    model, stock = captured(with_parts(frozen_norm))
    for _ in range(2):
        assert_like_stock(model, stock, image())
        for each in (model, stock):
            each.gamma.data[3] += 1


def with_parts(forward):
    return Call(
        forward,
        first=nn.Conv2d(8, 8, 1),
        narrow=nn.Conv2d(4, 4, 1),
        join=nn.Conv2d(12, 8, 1),
        wide=nn.Conv2d(20, 8, 1),
        last=nn.Conv2d(8, 8, 1),
        depthwise=nn.Conv2d(8, 8, 5, padding=2, groups=8),
        layer_norm=nn.LayerNorm(8),
        linear=nn.Linear(8, 8),
        gamma=torch.randn(8, 1, 1),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": 2},
        {"scale_factor": (1.7, 0.6)},
        {"size": (5, 31), "mode": "nearest-exact"},
        {"size": 17, "mode": "bilinear", "align_corners": True},
        {"scale_factor": 2.3, "mode": "bilinear", "recompute_scale_factor": True},
        {"scale_factor": (0.5, 1.05), "mode": "bilinear"},
    ],
)
def test_resizing(options):
    resized = Call(lambda self, x: F.interpolate(self.first(x), **options), first=conv())
    assert_all_fused(*captured(resized), image(side=11))
