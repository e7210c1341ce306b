"""A fused model that is changed after it was captured still does what stock does."""

import copy
import gc
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from fusing import (
    MODES,
    assert_like_stock,
    captured,
    fused,
    hand_written,
    left_to_aten,
    norm,
    sequential,
)
from support import Call, assert_close, conv, gradients, image, python, tune_regardless
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.flop_counter import FlopCounterMode

import torchplan
from torchplan.capture import dynamo
from torchplan.runtime.choosing import Choosing


@pytest.fixture(scope="module")
def tuned():
    torch.manual_seed(0)
    return sequential()


@pytest.fixture
def warm(tuned):
    """conv, (conv, batch norm, leaky ReLU), conv, hardtanh, conv"""
    model, stock = copy.deepcopy(tuned)
    assert not left_to_aten(model, image())
    return model, stock


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


class Doubled(nn.LeakyReLU):
    def forward(self, x):
        return 2 * super().forward(x)


class Backwards(nn.Sequential):
    def __iter__(self):
        return reversed(self._modules.values())


class Twice(nn.Sequential):
    def __call__(self, x):
        return super().__call__(super().__call__(x))


def assign(path, value):
    owner, _, name = path.rpartition(".")
    return lambda model: setattr(model.get_submodule(owner), name, copy.deepcopy(value))


def new_state(model):
    return {
        name: 1.5 * value if value.dim() else value for name, value in model.state_dict().items()
    }


def step(model):
    gradients(model, image())
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


def train_once(model):
    model.train()(image())
    model.eval()


CHANGES = {
    "padding": assign("2.padding", (2, 0)),
    "padding in a list": assign("2.padding", [0, 1]),
    "stride": assign("2.stride", (2, 2)),
    "padding mode": assign("2.padding_mode", "reflect"),
    "no bias": assign("2.bias", None),
    "another bias": assign("2.bias", nn.Parameter(torch.ones(8))),
    "another weight": assign("2.weight", nn.Parameter(torch.eye(8)[:, :, None, None])),
    "eps": assign("1.1.eps", 0.5),
    "another mean": assign("1.1.running_mean", torch.ones(8)),
    "no affine weight": assign("1.1.weight", None),
    "training": assign("1.1.training", True),
    "slope": assign("1.2.negative_slope", -1.0),
    "limit": assign("3.max_val", 0.1),
    "another module": assign("1.2", nn.Tanh()),
    "an activation's class": assign("1.2.__class__", Doubled),
    "a sequence's order": assign("1.__class__", Backwards),
    "a sequence's call": assign("1.__class__", Twice),
    "the root's order": assign("__class__", Backwards),
    "an instance's forward": assign("1.2.forward", torch.sin),
    "a sequence's forward": assign("1.forward", torch.sin),
    "_conv_forward": assign("2._conv_forward", F.conv2d),
    "one more module": lambda model: model[1].insert(1, nn.Tanh()),
    "one module fewer": lambda model: model[1].pop(1),
    "weight in place": lambda model: model[2].weight.detach().neg_(),
    "weight through data": lambda model: model[2].weight.data[3].zero_(),
    "weight's data": lambda model: setattr(model[2].weight, "data", model[2].weight.data.mT),
    "bias through data": lambda model: model[2].bias.data.add_(1),
    "bias's data": lambda model: setattr(model[2].bias, "data", torch.ones(16)[::2]),
    "variance through numpy": lambda model: model[1][1].running_var.numpy().fill(9),
    "variance's data": lambda model: setattr(model[1][1].running_var, "data", torch.ones(8)),
    "load": lambda model: model.load_state_dict(new_state(model)),
    "load and assign": lambda model: model.load_state_dict(new_state(model), assign=True),
    "half and back": lambda model: model.bfloat16().float(),
    "channels_last": lambda model: model.to(memory_format=torch.channels_last),
    "pruning": lambda model: prune.l1_unstructured(model[2], "weight", 0.5),
    "parametrization": lambda it: parametrize.register_parametrization(it[2], "bias", Doubling()),
    "an optimizer": step,
    "train and eval": train_once,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model(name, warm):
    x = image()
    with torch.no_grad():
        before = warm[1](x)
    for each in warm:
        torch.manual_seed(1)
        CHANGES[name](each)
    assert_like_stock(*warm, x)
    with torch.no_grad():
        after = warm[1](x)
    assert after.shape != before.shape or not torch.equal(after, before) or name == "channels_last"


@pytest.mark.parametrize("seed", range(4))
def test_random_sequences_of_changes(seed, warm):
    """Each change that the stock model survives is made to both."""
    chance = random.Random(seed)
    for name in chance.sample(sorted(CHANGES.keys() - {"pruning", "parametrization"}), 7):
        try:
            trial = copy.deepcopy(warm[1])
            CHANGES[name](trial), trial(image())
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            continue
        for each in warm:
            torch.manual_seed(seed)
            CHANGES[name](each)
        assert_like_stock(*warm, image(side=chance.choice([12, 12, 12, 15])))


VALUES_ONLY = """another bias,another mean,weight in place,weight through data,bias through data,
variance through numpy,variance's data,load,load and assign,half and back,train and eval"""


@pytest.mark.parametrize("name", VALUES_ONLY.replace("\n", "").split(","))
def test_new_values_need_no_new_graph_and_no_new_program(name, warm, monkeypatch):
    for each in warm:
        torch.manual_seed(1)
        CHANGES[name](each)
    monkeypatch.setattr(dynamo, "trace", None)
    monkeypatch.setattr(Choosing, "lower", None)
    assert_like_stock(*warm, image())


def test_a_pin_on_a_part_reaches_the_graph_around_it(warm, native_calls):
    torchplan.pin(warm[0][2], "*", "winograd.f2")
    assert_like_stock(*warm, image())
    assert any(packing.startswith("winograd2") for packing in native_calls)


@torch.no_grad()
def test_refresh_reaches_a_program():
    model, stock = captured(nn.Sequential(conv(64), nn.ReLU(), conv(64)))
    model(x := image(64))
    for each in (model, stock):
        each[0].weight.data[5, 7, 1, 1] = 3
    torchplan.refresh(model)
    assert_close(model(x), stock(x))


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (nn.LeakyReLU, "forward"),
        (nn.BatchNorm2d, "forward"),
        (nn.Conv2d, "forward"),
        (nn.Conv2d, "_conv_forward"),
        (nn.Sequential, "forward"),
        (nn.Module, "__call__"),
    ],
)
def test_a_patched_class(kind, method, warm, monkeypatch):
    original = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *given: 2 * original(*given))
    assert_like_stock(*warm, image())
    assert_like_stock(copy.deepcopy(warm[0]), warm[1], image())


@pytest.mark.parametrize("name", ["1.1.running_mean", "1.1.weight", "2.bias"])
@pytest.mark.parametrize("spoil", [lambda it: it[4:], torch.Tensor.double])
@torch.no_grad()
def test_a_vector_that_no_longer_fits_is_rejected(name, spoil, warm):
    for each in warm:
        vector = each.state_dict(keep_vars=True)[name].requires_grad_(False)
        vector.data = spoil(vector.data)
        with pytest.raises(RuntimeError):
            each(image())


def test_swapped_parameters(warm, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    for each in warm:
        each.load_state_dict(new_state(each))
    assert_like_stock(*warm, image())


@pytest.mark.parametrize("tuned_so", [False, True])
@torch.no_grad()
def test_functional_calls_with_other_weights(tuned_so, warm):
    x = image()
    if tuned_so:
        plain = {name: each.clone() for name, each in warm[0].named_parameters()}
        tune_regardless(warm[0], lambda it: torch.func.functional_call(it, plain, x))
        assert "convolution" not in left_to_aten(
            lambda x: torch.func.functional_call(warm[0], plain, x), x
        )
    for scale in (2, -1, 0.5):
        weights = {name: scale * each for name, each in warm[0].named_parameters()}
        for _ in range(3):
            assert_close(*(torch.func.functional_call(each, weights, x) for each in warm))
            weights["2.weight"].data[0, 0, 0, 0] += 1
    assert_like_stock(*warm, x)


def test_training_gives_stocks_gradients_and_statistics(warm):
    x = image()
    model, stock = (each.train() for each in warm)
    assert_like_stock(model, stock, x)
    actual, expected = (torch.cat([g.flatten() for g in gradients(it, x)]) for it in warm)
    assert_close(actual, expected)
    assert_close(model.state_dict(), stock.state_dict())
    assert not left_to_aten(model.eval(), x)


@pytest.mark.parametrize("where", ["", "1", "1.0", "1.1", "1.2", "3", "everywhere"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_a_hook_sees_and_changes_stock_tensors(where, kind, warm):
    seen = []

    def hook(module, inputs, *output):
        seen.extend((type(each), each.is_contiguous()) for each in (*inputs, *output))
        return (*inputs, *output)[-1] * 2

    if where == "everywhere":
        handles = [getattr(nn.modules.module, f"register_module_{kind}_hook")(hook)]
    else:
        handles = [getattr(it.get_submodule(where), f"register_{kind}_hook")(hook) for it in warm]
    try:
        assert_like_stock(*warm, image())
    finally:
        for handle in handles:
            handle.remove()
    assert set(seen) == {(torch.Tensor, True)}
    assert not left_to_aten(warm[0], image())


class Watching(nn.Module):
    """Counts the modules that run inside it, with a global hook."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(conv(), norm(), nn.ReLU(), conv())
        self.watches = False

    def forward(self, x):
        if not self.watches:
            return self.layers(x)
        called = []
        with nn.modules.module.register_module_forward_hook(lambda *_: called.append(1)):
            return self.layers(x), torch.tensor(len(called))


def test_a_global_hook_added_inside_the_call():
    model, stock = fused(Watching(), image())
    model.watches = stock.watches = True
    assert_like_stock(model, stock, image())


@torch.no_grad()
def test_autocast_and_dispatch_modes_get_stock_operators(warm):
    model, stock = warm
    torchplan.pin(model, "*", "auto")
    x, counts = image(), []
    assert not left_to_aten(model, x)
    with torch.autocast("cpu"):
        assert model(x).dtype is torch.bfloat16 and torch.equal(model(x), stock(x))
    for each in warm:
        with FlopCounterMode(display=False) as counter:
            each(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_a_scripted_module_put_in_later(warm):
    for each in warm:
        each[3] = torch.jit.script(nn.Hardtanh())
    assert_like_stock(*warm, image())


def test_a_hook_on_a_module_put_in_later(warm):
    seen = []
    for each in warm:
        each[1][2] = nn.ReLU()
        each[1][2].register_forward_pre_hook(lambda _, inputs: seen.append(type(inputs[0])))
    assert_like_stock(*warm, image())
    assert set(seen) == {torch.Tensor}


def test_a_hook_that_was_there_during_tuning():
    model, seen = nn.Sequential(conv(), norm(), nn.ReLU(), conv()), []
    model[1].register_forward_hook(lambda _, inputs, output: seen.append(type(inputs[0])))
    assert_like_stock(*fused(model, image()), image())
    assert set(seen) == {torch.Tensor}


@MODES
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_fuses_on_its_own_weights(clone, mode, warm):
    with mode():
        twin, stock_twin = map(clone, warm)
        assert not left_to_aten(twin, image())
        for each in (twin, stock_twin):
            each.load_state_dict(new_state(each))
    assert_like_stock(twin, stock_twin, image(), mode=mode)
    assert_like_stock(*warm, image(), mode=mode)


def test_a_pickle_fuses_in_a_fresh_process(warm, tmp_path):
    torch.save(warm, tmp_path / "models.pt")
    code = """
import sys, torch
from fusing import assert_like_stock, image, left_to_aten
model, stock = torch.load(sys.argv[1], weights_only=False)
assert_like_stock(model, stock, image())
print(sorted(left_to_aten(model, image())))
"""
    assert python(code, tmp_path / "models.pt").strip() == "[]"


def test_reset_leaves_nothing(warm):
    model, stock = warm
    torchplan.reset(model)
    x = image()
    with torch.no_grad():
        assert torch.equal(model(x), stock(x))
    assert [set(vars(it)) for it in model.modules()] == [set(vars(it)) for it in stock.modules()]


@pytest.mark.parametrize("make", [hand_written, sequential])
def test_deleting_the_model_frees_its_weights_at_once(make):
    model = make()[0]
    gc.collect()
    gc.disable()
    try:
        assert not left_to_aten(model, image())
        memory = [weakref.ref(each.untyped_storage()) for each in model.state_dict().values()]
        del model
        assert not any(each() is not None for each in memory)
    finally:
        gc.enable()


def test_a_layer_that_refers_to_its_model_is_collected():
    model = sequential()[0]
    model[2].owners = model[2].weight.owners = [model]
    assert not left_to_aten(model, image())
    alive = weakref.ref(model[2].weight.untyped_storage())
    del model
    gc.collect()
    assert alive() is None


def resampling():
    layers = [
        conv(),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(8, 8, 2, 2),
        nn.ReLU(),
        nn.AvgPool2d(3, 1),
    ]
    stock = Call(lambda self, x: self.inner(self.first(x).relu()), first=conv())
    stock.inner = nn.Sequential(*layers, conv())
    pair = captured(stock)
    assert_like_stock(*pair, image())
    return pair


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("1.kernel_size", 3),
        ("1.stride", [1, 2]),
        ("1.padding", 1),
        ("2.output_padding", (1, 0)),
        ("2.weight", nn.Parameter(torch.ones(8, 8, 2, 2))),
        ("4.divisor_override", 2),
    ],
)
def test_a_changed_pooling_or_transposed_layer(path, value):
    pair = resampling()
    for each in pair:
        assign(path, value)(each.inner)
    assert_like_stock(*pair, image())
    if isinstance(value, list):
        for each in pair:
            each.inner[1].stride.reverse()
        assert_like_stock(*pair, image())


@torch.no_grad()
def test_sizes_that_take_turns_keep_their_programs(warm, monkeypatch):
    inputs = [image(side=side, batch=batch) for side, batch in ((12, 2), (9, 3), (20, 2))]
    for x in inputs:
        assert_like_stock(*warm, x)
    monkeypatch.setattr(dynamo, "trace", None)
    assert_like_stock(*warm, image(side=7, batch=5))
    monkeypatch.setattr(Choosing, "lower", None)
    for x in inputs:
        assert_like_stock(*warm, x)


@torch.no_grad()
def test_a_layer_on_onednn_honours_its_switch(monkeypatch):
    model, x = nn.Sequential(conv(), conv(), nn.SiLU(), conv()).eval(), image()
    torchplan.pin(model, "*", "fused")
    torchplan.pin(model, "1", "onednn.post_ops")
    assert_like_stock(model, model, x)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with pytest.raises(torchplan.RuleError, match="turned off"):
        model(x)
