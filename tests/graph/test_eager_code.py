"""Whatever a forward method does with a layer's result, the model does what stock does."""

import copy
import functools
import itertools
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from fusing import MODES, assert_like_stock, captured, fused, hand_written, norm, sequential
from support import Call, assert_close, conv, image
from torch import nn

from torchplan.runtime import channels_last


@pytest.fixture(scope="module")
def tuned():
    torch.manual_seed(0)
    return hand_written()


@pytest.fixture
def surprised_by(tuned):
    """Gives `use` the result x of a convolution, and the result y of a convolution of that."""

    def make(use):
        model, stock = copy.deepcopy(tuned)

        def instead(self, x):
            return use(self, x, self.conv(x))

        model.instead = stock.instead = instead
        return model, stock

    return make


def then(_, result):
    return result


def write_to_the_residual(self, x, y):
    residual = self.stem(x)
    z = self.norm(y) + residual
    residual.mul_(3)
    return z.relu(), residual


def write_to_a_part(self, x, y):
    both = torch.cat([x, y], 1).relu()
    y -= x
    x.zero_()
    return both, y


def write_to_the_result(self, x, y):
    z = self.norm(y)
    y.relu_()
    z += x
    return y, z


def write_through_an_alias(self, x, y):
    alias = z = self.norm(y)
    z += x
    F.relu(z, inplace=True)
    alias.view(-1)[::3] = 7
    return z, alias


def write_to_the_statistics(self, x, y):
    z = self.norm(y)
    self.norm.running_mean.add_(1)
    self.norm.weight.data.mul_(1.5)
    return (z + x).relu(), self.norm(y)


def write_to_the_weights(self, x, y):
    self.conv.weight.neg_()
    self.conv.bias.add_(1)
    return self.norm(y), self.conv(x)


def write_through_dropout(self, x, y):
    for dropout in (F.dropout, F.dropout2d, F.dropout3d):
        dropout(x, training=False).mul_(2)
    return x, y


def read_under_autocast(self, x, y):
    with torch.autocast("cpu"):
        return (self.norm(y) + x).relu()


def read_with_gradients(self, x, y):
    with torch.enable_grad():
        return self.norm(y).detach()


def add_a_global_hook(self, x, y):
    called, layers = [], nn.Sequential(self.norm, self.act)
    with nn.modules.module.register_module_forward_hook(lambda *_: called.append(1)):
        return layers(y), torch.tensor(len(called))


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y


USES = {
    "return": lambda self, x, y: {"y": y, "z": [self.norm(y)]},
    "another order": lambda self, x, y: self.norm(self.act(y)) + x,
    "another activation": lambda self, x, y: F.silu(self.norm(y) + x),
    "two batch norms": lambda self, x, y: self.norm(self.norm(self.norm(y))),
    "two consumers": lambda self, x, y: self.last(self.norm(y)) + self.last(y),
    "two additions": lambda self, x, y: self.norm(y) + x + x,
    "itself": lambda self, x, y: (z := self.norm(y)) + z,
    "its own fork": lambda self, x, y: (z := self.norm(y)).add_(z + x),
    "alpha": lambda self, x, y: torch.add(self.norm(y), x, alpha=2),
    "a number": lambda self, x, y: self.norm(y) + 1,
    "a broadcast": lambda self, x, y: self.norm(y) + x.mean(0, keepdim=True),
    "a plain residual": lambda self, x, y: self.norm(y) + torch.ones(x.shape),
    "a double residual": lambda self, x, y: self.norm(y) + x.double(),
    "out": lambda self, x, y: F.gelu(y, out=torch.empty(0)),
    "cat along the batch": lambda self, x, y: torch.cat([y, x]),
    "cat with a plain part": lambda self, x, y: torch.cat([y, torch.ones(x.shape)], 1),
    "cat of cats": lambda self, x, y: torch.cat([torch.cat([x, y], -3).relu_(), y], 1),
    "cat plus cat": lambda self, x, y: torch.cat([x, y], 1) + torch.cat([y, x], 1),
    "batch statistics": lambda self, x, y: F.batch_norm(y, None, None, training=True),
    "strided statistics": lambda self, x, y: F.batch_norm(y, *torch.ones(8, 2).cumsum(0).T),
    "sizes": lambda self, x, y: torch.tensor([*y.shape, y.dim(), y.numel(), *y.stride()]),
    "deepcopy": lambda self, x, y: copy.deepcopy(y),
    "pickle": lambda self, x, y: pickle.loads(pickle.dumps(y)),
    "as_tensor": lambda self, x, y: torch.as_tensor(y),
    "parameter": lambda self, x, y: nn.Parameter(y),
    "autograd function": lambda self, x, y: Identity.apply(y),
    "new sizes": lambda self, x, y: (x.unsqueeze_(0), y.resize_(50)),
    "write to the input": lambda self, x, y: then(x.relu_(), self.norm(y) + x),
    "write by a module": lambda self, x, y: then(nn.SiLU(inplace=True)(x), y),
    "write by keyword": lambda self, x, y: then(torch.clamp_(max=x * 0, input=x), y),
    "write by index": lambda self, x, y: then(x.__setitem__(0, 1), y),
    "write to data": lambda self, x, y: then(x.data.zero_(), y),
    "write to numpy": lambda self, x, y: then(x.numpy().fill(0), y),
    "write as out": lambda self, x, y: then(torch.neg(x, out=x), y),
    "add to the input": lambda self, x, y: (x.add_(self.norm(y)), y),
    **{
        use.__name__: use
        for use in (
            write_to_the_residual,
            write_to_a_part,
            write_to_the_result,
            write_through_an_alias,
            write_to_the_statistics,
            write_to_the_weights,
            write_through_dropout,
            read_under_autocast,
            add_a_global_hook,
        )
    },
}


@pytest.mark.parametrize(("name", "mode"), [*zip(USES, itertools.cycle(MODES.args[1]))])
def test_a_branch_that_tuning_never_took(name, mode, surprised_by):
    assert_like_stock(*surprised_by(USES[name]), image(), mode=mode)


def test_gradients_turned_on_before_the_use(surprised_by):
    assert_like_stock(*surprised_by(read_with_gradients), image())


@MODES
@pytest.mark.parametrize(
    ("make", "shape"), [(conv, (2, 8, 5, 5)), (lambda: nn.Linear(8, 16), (5, 8))]
)
def test_a_write_to_a_plain_input(make, shape, mode):
    def forward(self, x):
        y = self.layer(x)
        x.numpy().fill(0)
        return F.gelu(y)

    x = torch.randn(shape)
    assert_like_stock(*fused(Call(forward, layer=make()), x), x, mode=mode)


@MODES
@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_a_result_that_is_kept_has_the_values_of_its_call(error, mode, surprised_by):
    def keep(self, x, y):
        self.kept = [x, y, torch.cat([x, self.norm(y)], 1)]
        if error:
            raise error
        return x

    model, stock = surprised_by(keep)
    x = image()
    for each in (model, stock):
        with mode(), pytest.raises(error) if error else mode():
            each(x)
        each.instead = None
        each.conv.weight.data.zero_()
    assert channels_last.state.region is None
    assert_like_stock(model, stock, image())
    assert_close(model.kept, stock.kept)
    assert all(each.is_contiguous() and not vars(each) for each in model.kept)


@pytest.mark.parametrize(
    "use",
    [
        lambda self, x, y: F.batch_norm(y, torch.zeros(4), torch.ones(4)),
        lambda self, x, y: F.batch_norm(y, None, None),
        lambda self, x, y: self.last(torch.cat([x, y], 1)),
        lambda self, x, y: self.norm(torch.cat([x, y], 1)),
        lambda self, x, y: self.norm(y) + torch.cat([x, x], 1),
        lambda self, x, y: torch.cat([y, F.max_pool2d(x, 2)], 1),
        lambda self, x, y: F.hardtanh(self.norm(y) + x, 1, -1),
        lambda self, x, y: F.gelu(y, approximate="roughly"),
        lambda self, x, y: F.dropout(y, 2, training=False),
    ],
)
@torch.no_grad()
def test_what_stock_rejects_is_rejected(use, surprised_by):
    model, stock = surprised_by(use)
    with pytest.raises((RuntimeError, ValueError)) as expected:
        stock(image())
    for _ in range(3):
        with pytest.raises(expected.type):
            model(image())


@pytest.mark.parametrize("use", [lambda self, x, y: x, lambda self, x, y: y])
def test_a_write_to_one_output_leaves_a_graph_on_another_alone(use, surprised_by):
    model, _ = surprised_by(use)
    with torch.no_grad():
        first, second = model(image()), model(image())
    scale = torch.ones((), requires_grad=True)
    loss = (first * scale).sum()
    second.zero_()
    loss.backward()
    assert_close(scale.grad, first.sum())


@torch.jit.script
def flatten_twice(y):
    return 2 * y.view(y.size(0), -1)


BEHIND_OUR_BACK = pytest.mark.parametrize(
    "use",
    [
        lambda y: flatten_twice(y),
        torch.vmap(torch.sin),
        lambda y: torch.as_tensor(y, dtype=torch.float64),
        lambda y: torch.from_dlpack(torch.utils.dlpack.to_dlpack(y)) * 2,
    ],
)


@BEHIND_OUR_BACK
def test_torchscript_and_cpp_code_that_tuning_saw_get_plain_tensors(use):
    def forward(self, x):
        y = self.first(x)
        return use(y), use(torch.cat([self.norm(self.second(y))] * 2, 1))

    x = image()
    model, stock = fused(Call(forward, first=conv(), second=conv(), norm=norm()), x)
    for mode in (torch.no_grad, torch.inference_mode):
        assert_like_stock(model, stock, x, mode=mode)


@torch.jit.script
def double_in_place(x):
    x.mul_(2)


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_write_by_torchscript_changes_no_earlier_result(in_graph, surprised_by):
    def use(self, x, y):
        double_in_place(x)
        return (self.norm(y), x) if in_graph or x.sum() != 0 else None

    assert_like_stock(*surprised_by(use), image())


@pytest.mark.parametrize("make", [hand_written, sequential])
def test_threads_share_a_model(make):
    model, stock = make()
    start = threading.Barrier(4)

    def serve(x):
        start.wait()
        with torch.inference_mode():
            return [model(x) for _ in range(10)]

    inputs = [image(side=side) for side in (12, 12, 9, 20)]
    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, pool.map(serve, inputs), strict=True):
            assert_close(results, [stock(x)] * 10)


def test_another_thread_writes_to_the_input(surprised_by):
    def use(self, x, y):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(x.zero_).result()
        return self.last(self.stem(torch.ones(x.shape))), y

    assert_like_stock(*surprised_by(use), image())


@pytest.mark.parametrize("through_layers", [False, True])
def test_several_threads_read_one_result(through_layers, surprised_by):
    start, layers = threading.Barrier(4), sequential()[0]

    @torch.no_grad()
    def read(y):
        start.wait()
        return layers(y) if through_layers else y.view(-1) * 2

    def use(self, x, y):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(read, [y] * 4))

    assert_like_stock(*surprised_by(use), image(side=96))


@functools.cache
def first_seen(_):
    return random.random()


def attribute_on_a_result(self, x):
    y = self.first(x)
    y.tag = 3
    return self.second(y) * y.tag, y


def gradients_by_leaving_inference(self, x):
    with torch.inference_mode(False):
        y = self.second(self.first(x.clone()))
    return y.detach(), torch.tensor(y.requires_grad)


PYTHON = {
    "a module in a list": lambda self, x: self.first(x) * (self.second in self.listed),
    "a module as a key": lambda self, x: self.first(x) * self.table.get(self.second, 0),
    "python's random numbers": lambda self, x: self.second(self.first(x)) * random.random(),
    "a cached function": lambda self, x: self.second(self.first(x)) * first_seen(1),
    "in place by keyword": lambda self, x: then(torch.relu_(input=(y := self.first(x))), y),
    "split by keyword": lambda self, x: torch.split(tensor=self.first(x), split_size_or_sections=4),
    "rounding by a large term": lambda self, x: self.first(x) + 2.0**23 - 2.0**23 + x,
    "an attribute on a result": attribute_on_a_result,
    "leaving inference mode": gradients_by_leaving_inference,
}


@pytest.mark.parametrize("name", PYTHON)
@torch.no_grad()
def test_python_that_a_tracer_could_misread(name):
    torch.manual_seed(0)
    model = Call(PYTHON[name], first=conv(), second=conv())
    model.listed, model.table = [model.second], {model.second: 2}
    models, x = captured(model), image()
    for seed in range(3):
        actual, expected = (then(random.seed(seed), each(x)) for each in models)
        assert_close(actual, expected)


@torch.no_grad()
def test_a_closure_over_the_model_sees_its_changes():
    def make():
        torch.manual_seed(0)
        model = Call(lambda self, x: self.scaled(self.first(x)), first=conv(), gain=2)
        model.scaled = lambda y: y * model.gain
        return model.eval()

    model, stock = captured(make())[0], make()
    for model.gain in (2, 2, 5):
        stock.gain = model.gain
        assert_like_stock(model, stock, image())


@torch.no_grad()
def test_an_assertion_on_data_raises_as_in_stock():
    def forward(self, x):
        assert x.sum() > 0
        return self.second(self.first(x))

    model, stock = captured(Call(forward, first=conv(), second=conv()))
    assert_like_stock(model, stock, image().abs())
    with pytest.raises(AssertionError):
        model(-image().abs())


@torch.no_grad()
def test_a_capture_does_not_rewind_what_other_threads_draw():
    model, _ = captured(nn.Sequential(conv(), nn.ReLU(), conv()))
    x, drawn, done = image(), [], threading.Event()

    def draw():
        while not done.wait(0.002):
            drawn.append(torch.rand((), dtype=torch.float64).item())

    with ThreadPoolExecutor(1) as pool:
        pool.submit(draw)
        model(x)
        time.sleep(0.05)
        done.set()
    assert len(set(drawn)) == len(drawn) > 1


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("view", [torch.Tensor.contiguous, lambda y: y.reshape(len(y), -1)])
def test_a_write_to_what_strides_make_a_view_or_a_copy(view, batch):
    """For one image in this layout, the tracer and stock's convolution differ on the strides."""

    def forward(self, x):
        rows = x.flatten(2).transpose(1, 2).contiguous()
        y = self.second(self.first(rows.transpose(1, 2).reshape(x.shape)))
        return view(y).add_(1), y

    models = captured(Call(forward, first=conv(), second=conv()))
    assert_like_stock(*models, image(batch=batch))
