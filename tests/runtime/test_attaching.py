"""A planned model is still the user's model."""

import copy
import functools
import gc
import inspect
import io
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import Call, Functional, assert_close, conv, holding, image, pinned, python, small_cnn
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import torchplan
from torchplan.native import private
from torchplan.runtime import channels_last

MAKERS = pytest.mark.parametrize("make", [conv, Functional, small_cnn])


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def launches(native_calls, function, *arguments):
    """In a warm call."""
    function(*arguments)
    native_calls.clear()
    function(*arguments)
    return len(native_calls)


def test_ctrl_c_leaves_no_mode_and_no_region():
    def forward(self, x):
        y = F.conv2d(self.conv(x), self.weight)
        if self.interrupt:
            raise KeyboardInterrupt
        return y

    model = Call(forward, conv=conv(), weight=torch.randn(8, 8, 3, 3), interrupt=False)
    holding(model, image())
    model.interrupt = True
    with pytest.raises(KeyboardInterrupt):
        model(image())
    assert private.function_modes() == 0 and channels_last.state.region is None


class Generator(Functional):
    def __init__(self):
        super().__init__()
        self.conv = conv()

    def generate(self, x):
        return self.conv(F.conv2d(x, self.weight, padding=1))


def test_every_way_of_calling_runs_the_pin(native_calls):
    model, stock = pinned(Generator())
    x = image()
    assert launches(native_calls, model, x) == 1
    assert launches(native_calls, model.forward, x) == 1
    assert launches(native_calls, model.conv, x) == 1
    assert launches(native_calls, lambda x: model.conv(input=x), x) == 1
    assert launches(native_calls, model.generate, x) == 2
    assert_close(model.generate(x), stock.generate(x))


@MAKERS
def test_the_module_looks_the_same(make):
    model, stock = pinned(make())
    assert type(model) is type(stock) and repr(model) == repr(stock)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert model.forward.__name__ == "forward"


@MAKERS
def test_reset_leaves_nothing(make, native_calls):
    model, stock = holding(make(), image())
    assert torchplan.reset(model) is None
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
    assert b"torchplan" not in pickle.dumps(model)
    assert launches(native_calls, model, image()) == 0


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@MAKERS
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_keeps_the_plan_and_uses_its_own_weights(make, duplicate, native_calls):
    x = image()
    model, stock = holding(make(), x)
    twin = duplicate(model)
    assert torchplan.plan_of(twin) == torchplan.plan_of(model)
    for parameter in model.parameters():
        parameter.zero_()
    assert_close(twin(x), stock(x))
    assert launches(native_calls, twin, x) == launches(native_calls, model, x) > 0
    torchplan.reset(twin)
    assert launches(native_calls, model, x) > 0


@pytest.mark.parametrize("make", [conv, Functional])
@pytest.mark.parametrize("duplicate", [copy.copy, lambda it: it._replicate_for_data_parallel()])
def test_a_shallow_copy_or_replica_uses_its_own_weights(make, duplicate, native_calls):
    model, stock = pinned(make())
    twin, x = duplicate(model), image()
    twin._parameters = {name: each * 2 for name, each in model._parameters.items()}
    assert_close(twin(x), 2 * stock(x))
    assert_close(model(x), stock(x))
    assert launches(native_calls, twin, x) == 1


def test_a_pickle_works_in_a_fresh_process(tmp_path):
    x = image()
    model, _ = holding(small_cnn(), x)
    torch.save((model, x, model(x)), tmp_path / "model.pt")
    code = """
import sys, torch
model, x, expected = torch.load(sys.argv[1], weights_only=False)
with torch.no_grad():
    assert torch.equal(model(x), expected)
import support
print(support.ran(model, x)["4", "forward"])
"""
    assert python(code, tmp_path / "model.pt").startswith("direct")


@MAKERS
def test_deleting_the_model_frees_its_weights_at_once(make):
    model, _ = holding(make(), image())
    model(image())
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(next(model.parameters()))
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_method_that_outlives_its_module_says_so():
    forward = pinned(conv())[0].forward
    with pytest.raises(torchplan.Error, match="outlived its module"):
        forward(image())


def set_padding(module):
    module.padding = (0, 2)


def set_padding_mode(module):
    module.padding_mode = "reflect"


def add_and_remove_weight_norm(module):
    parametrizations.weight_norm(module)
    module.parametrizations.weight.original0.mul_(2)
    module(image())
    parametrize.remove_parametrizations(module, "weight")


def drop_bias(module):
    module.bias = None


@pytest.mark.parametrize(
    "edit",
    [
        set_padding,
        set_padding_mode,
        parametrizations.weight_norm,
        add_and_remove_weight_norm,
        drop_bias,
    ],
)
def test_editing_a_layer_afterwards(edit, native_calls):
    model, stock = pinned(conv())
    x = image()
    model(x)
    edit(model)
    edit(stock)
    assert_close(model(x), stock(x))
    assert launches(native_calls, model, x) == 1
    assert_close(copy.deepcopy(model)(x), stock(x))


def test_fuse_modules():
    x = image()
    model, stock = holding(nn.Sequential(conv(), nn.BatchNorm2d(8), nn.ReLU(), conv()), x)
    model[1].running_mean.copy_(stock[1].running_mean.normal_())
    assert_close(torch.ao.quantization.fuse_modules(model, [["0", "1", "2"]])(x), stock(x))


@pytest.mark.parametrize("tuned", [False, True])
def test_lazy_modules(tuned, native_calls):
    model = nn.Sequential(nn.LazyConv2d(8, 3), nn.LazyBatchNorm2d()).eval()
    torchplan.pin(model, "*", "winograd")
    if tuned:
        torchplan.tune(model, image())
    x = image()
    result = model(x)
    assert type(model[0]) is nn.Conv2d and not model[1].running_mean.any()
    assert_close(result, model[1](F.conv2d(x, model[0].weight, model[0].bias)))
    assert launches(native_calls, model, x) == 1


def doubled(module, x):
    return 2 * module._old_forward(x)


@pytest.mark.parametrize("wrap_first", [True, False])
def test_a_forward_that_other_code_sets_on_the_instance(wrap_first, native_calls):
    model, x = conv(), image()
    expected = 2 * model(x)
    if not wrap_first:
        torchplan.pin(model, "*", "direct")
    model._old_forward = model.forward
    theirs = model.forward = functools.partial(doubled, model)
    torchplan.pin(model, "*", "winograd")
    assert launches(native_calls, model, x) == 1
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.bias.add_(1)
        assert_close(twin(x), expected + 2)
    assert_close(model(x), expected)
    torchplan.reset(model)
    assert model.forward is theirs and launches(native_calls, model, x) == 0
    assert_close(model(x), expected)


@pytest.mark.parametrize("child", [conv, Functional])
@pytest.mark.parametrize(
    "release",
    [
        lambda model: torchplan.pin(model, "child", "torch"),
        lambda model: torchplan.pin(model, "child", "auto"),
        lambda model: torchplan.pin(model.child, "*", "torch"),
        lambda model: torchplan.reset(model.child),
    ],
)
def test_a_child_left_to_stock_is_not_caught_by_its_parents_scope(child, release, native_calls):
    weight = torch.randn(8, 8, 3, 3)
    model = Call(lambda self, x: self.child(F.conv2d(x, self.weight)), child=child(), weight=weight)
    torchplan.pin(model, "*", "winograd")
    assert launches(native_calls, model, image()) == 2
    release(model)
    assert launches(native_calls, model, image()) == 1


def test_other_models_and_threads_see_nothing(native_calls):
    inside, carry_on = threading.Event(), threading.Event()

    def forward(self, x):
        inside.set()
        carry_on.wait(10)
        return F.conv2d(x, self.weight)

    model, other, x = Call(forward, weight=torch.randn(8, 8, 3, 3)), small_cnn(), image()
    expected, flags = other(x), private.switches()
    torchplan.pin(model, "*", "aten")
    thread = threading.Thread(target=model, args=(x,))
    thread.start()
    assert inside.wait(10)
    try:
        assert private.switches() == flags and torch.equal(other(x), expected)
    finally:
        carry_on.set()
        thread.join()
    assert private.switches() == flags and not native_calls


def test_many_threads_share_one_model():
    model, stock = holding(small_cnn(), image(), candidate="winograd")
    inputs, results = [image(side=8 + 2 * (at % 3)) for at in range(8)], {}

    def work(at):
        with torch.no_grad():
            results[at] = [model(inputs[at]) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(at,)) for at in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for at, x in enumerate(inputs):
        assert_close(results[at], [stock(x)] * 20)


def test_converting_with_swapped_tensors():
    model, stock = pinned(conv())
    x = image()
    model(x)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double().float()
        model.load_state_dict({key: 2 * value for key, value in stock.state_dict().items()})
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_close(model(x), 2 * stock(x))


@MAKERS
@pytest.mark.parametrize(
    "bad",
    [
        lambda: image(channels=7),
        lambda: image().double(),
        lambda: image().long(),
        lambda: image()[0, 0],
        lambda: image()[None],
        lambda: image(side=0),
        lambda: image().to_sparse(),
        lambda: "text",
    ],
)
@pytest.mark.filterwarnings("ignore::torchplan.FallbackWarning")
def test_what_stock_rejects_raises_the_same_and_reaches_no_kernel(make, bad, native_calls):
    model, stock = holding(make(), image())
    native_calls.clear()
    with pytest.raises(Exception) as expected:
        stock(bad())
    with pytest.raises(type(expected.value)):
        model(bad())
    assert not native_calls


@MAKERS
def test_empty_batches_and_default_devices(make):
    model, stock = holding(make(), image())
    assert model(image(batch=0)).shape == stock(image(batch=0)).shape
    x = image(side=10)
    with torch.device("meta"):
        result = model(x)
    assert_close(result, stock(x))


def test_a_changed_thread_count():
    model, stock = holding(small_cnn(), image(), candidate="winograd")
    x, threads = image(), torch.get_num_threads()
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            assert_close(model(x), stock(x))
    finally:
        torch.set_num_threads(threads)
