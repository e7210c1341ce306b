import collections
import copy
import fnmatch
import random
import re

import numpy
import pytest
import torch
import torch.nn.functional as F
from support import Call, assert_close, conv, holding, image, pinned, ran, rows, small_cnn
from torch import nn

import torchplan
from torchplan.attaching import scope
from torchplan.attaching.attach import dispatcher_of
from torchplan.native import private


class Restless(nn.Module):
    """Changes all that a model can, and raises in a chosen call."""

    def __init__(self, error=None, at=0):
        super().__init__()
        self.conv = nn.utils.spectral_norm(conv())
        self.norm, self.table = nn.BatchNorm2d(8), nn.Embedding(4, 8, max_norm=0.1)
        self.register_buffer("mean", torch.zeros(()))
        self.count, self.history, self.plain = 0, [], torch.zeros(3)
        counter = iter(range(10**6))
        self.fail = lambda: next(counter) == at and error

    def forward(self, x):
        x.mul_(2)
        self.count += 1
        self.history.append(random.random() + numpy.random.rand())
        self.plain += 1
        self.mean = self.mean + x.detach().mean()
        self.last = self.norm(self.conv(x)) + self.table(torch.tensor(1))[:, None, None]
        if error := self.fail():
            raise error
        return F.dropout(self.last)


def state_of(model, x):
    tensors = [*model.state_dict().values(), model.plain, x, torch.get_rng_state()]
    tensors += [each.grad for each in model.parameters() if each.grad is not None]
    attributes = [(model.count, list(model.history), hasattr(model, "last"), model.training)]
    generators = [
        random.getstate(),
        numpy.random.get_state()[1].tolist(),
        numpy.random.get_state()[2],
    ]
    return [each.tolist() for each in tensors], attributes, generators, private.switches()


@pytest.mark.parametrize("verb", [torchplan.tune, torchplan.explain])
@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize(("error", "at"), [(None, 0), (ValueError, None), (KeyboardInterrupt, 2)])
def test_nothing_is_left_changed(verb, as_function, error, at):
    model, x = Restless(error, at), image()
    if at is None:
        model.fail = lambda: error
    model.norm.weight.grad = torch.ones(8)
    before, names = state_of(model, x), [set(vars(each)) for each in model.modules()]
    example = (lambda it: it(x).sum().backward()) if as_function else x
    if error:
        with pytest.raises(torchplan.ExampleError if error is ValueError else error):
            verb(model, example)
    else:
        verb(model, example)
    assert state_of(model, x) == before
    assert private.function_modes() == 0
    if error or verb is torchplan.explain:
        assert [set(vars(each)) for each in model.modules()] == names


def test_a_graph_of_the_users_survives_tuning():
    model, x = small_cnn().train(), image()
    loss = model(x).sum()
    torchplan.tune(model, x)
    loss.backward()
    assert model[0].weight.grad.any()


def test_a_rejected_example_leaves_an_earlier_plan_alone():
    model, _ = holding(small_cnn(), image())
    before = torchplan.plan_of(model)
    with pytest.raises(torchplan.ExampleError, match=r"example 2 \(2x5x12x12\).*8 channels"):
        torchplan.tune(model, image(side=20), image(channels=5), tolerance=1e-3)
    assert torchplan.plan_of(model) == before


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = conv()

    def forward(self, x, scale=1):
        return self.conv(torch.cat(x) if isinstance(x, list) else x) * scale


@pytest.mark.parametrize(
    "example",
    [
        image(),
        (image(), 2),
        {"x": image(), "scale": 2},
        collections.UserDict(x=image()),
        [image(batch=1), image(batch=1)],
        lambda model: model.conv(image()),
    ],
)
def test_every_form_of_example(example):
    assert "conv2d forward 2x8x12x12" in str(torchplan.tune(Several().eval(), example))


def test_several_examples_give_several_shapes():
    torchplan.tune(model := conv().eval(), image(side=8), image(side=20))
    # A printed plan has one line for both if the same candidate wins.
    plan = " ".join(map(str, dispatcher_of(model).layer.plan.choices))
    assert "2x8x8x8" in plan and "2x8x20x20" in plan


@pytest.mark.parametrize(
    ("training", "requires_grad", "backward", "expected"),
    [
        (False, False, None, False),
        (True, False, None, True),
        (False, True, None, True),
        (True, True, False, False),
        (False, False, True, True),
    ],
)
def test_when_backward_is_tuned(training, requires_grad, backward, expected):
    x = image().requires_grad_(requires_grad)
    with torch.no_grad():
        plan = torchplan.tune(conv().train(training), x, backward=backward)
    assert ("grad_weight" in str(plan)) == expected and x.grad is None


def test_tuning_under_inference_mode():
    with torch.inference_mode():
        x = image()
        model, stock = holding(small_cnn(), x)
        assert_close(model(x), stock(x))
    with torch.no_grad():
        assert_close(model(x), stock(x))


def planned(candidate, on_miss, tmp_path):
    """A convolution whose plan has one choice and no pin."""
    path, model = tmp_path / "plan.json", conv().eval()
    torchplan.tune(model, image()).save(path)
    text = path.read_text()
    start = text.index('"candidate": "') + len('"candidate": "')
    path.write_text(text[:start] + candidate + text[text.index('"', start) :])
    torchplan.apply(model, path, on_miss=on_miss)
    return model


@pytest.mark.parametrize(("on_miss", "launches"), [("nearest", 1), ("stock", 0)])
@torch.no_grad()
def test_a_shape_that_the_plan_lacks(on_miss, launches, tmp_path, native_calls):
    model, x = planned("winograd.f2.small", on_miss, tmp_path), image(side=30)
    before = torchplan.plan_of(model)
    model(x)
    native_calls.clear()
    assert_close(model(x), F.conv2d(x, model.weight, model.bias, padding=1))
    assert len(native_calls) == launches and torchplan.plan_of(model) == before


@torch.no_grad()
def test_on_miss_error(tmp_path):
    model = planned("torch", "error", tmp_path)
    model(image())
    with pytest.raises(torchplan.PlanError, match="no choice for conv2d forward 2x8x30x30"):
        model(image(side=30))


def test_with_no_example_each_problem_is_tuned_when_it_is_met():
    model = small_cnn().train()
    stock, x = copy.deepcopy(model), image()
    first = torchplan.tune(model)
    assert "on_miss=tune" in str(first) and "conv2d" not in str(first)
    random_state = torch.get_rng_state()
    model(x).sum().backward()
    assert torch.equal(torch.get_rng_state(), random_state)
    stock(x).sum().backward()
    assert_close(model.state_dict(), stock.state_dict())
    assert_close(model[0].weight.grad, stock[0].weight.grad)
    assert "grad_weight" in str(torchplan.plan_of(model)) and "conv2d" not in str(first)


def test_options_stay_in_force():
    model = conv().eval()
    torchplan.tune(model, image(), max_workspace="2 MiB", on_miss="stock")
    plan = str(torchplan.tune(model, image(), deterministic=True))
    assert "on_miss=stock, deterministic=True, max_workspace=2.0 MiB" in plan


def test_a_stock_kernel_over_the_limit_never_runs(monkeypatch):
    model, x = nn.Conv2d(8, 8, 9).eval(), image(side=40, batch=1)
    expected = model(x)
    conv2d = F.conv2d

    def only_if_dispatched(*args):
        assert scope.any_scope()
        return conv2d(*args)

    for name in ("convolution", "conv2d"):
        monkeypatch.setattr(torch, name, None)
    monkeypatch.setattr(F, "conv2d", only_if_dispatched)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    plan = torchplan.tune(model, x, max_workspace="1MiB")
    assert plan.outcome.before is None and "stock not run" in str(plan.outcome)
    assert_close(model(x), expected)


def test_a_limit_that_nothing_meets_names_one_that_would_do():
    with pytest.raises(
        torchplan.RuleError, match=r"layer '0'(?s:.*)smallest max_workspace that would"
    ):
        torchplan.tune(small_cnn(), image(), max_workspace=1)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((), {"on_miss": "neerest"}, "Did you mean 'nearest'"),
        ((), {"max_workspace": "lots"}, "such as '256MiB'"),
        ((), {"max_workspace": -1}, "such as '256MiB'"),
        ((), {"tolerance": float("nan")}, "tolerance must be"),
        ((), {"deterministic": "yes"}, "True, False or None"),
        ((), {"weight_check": "all"}, "'sample', 'full'"),
        ((numpy.zeros(3),), {}, "Got ndarray"),
        (("1x3x224x224",), {}, "Got str"),
    ],
)
def test_bad_arguments(arguments, options, message):
    model = conv()
    with pytest.raises(torchplan.UsageError, match=message):
        torchplan.tune(model, *arguments, **options)
    assert vars(model).keys() == vars(conv()).keys()


@pytest.mark.parametrize(
    "make", [lambda: F.relu, lambda: torch.jit.script(conv()), lambda: torch.compile(conv())]
)
def test_what_is_no_eager_model_is_refused(make):
    with pytest.raises(torchplan.UsageError, match=r"nn\.Module|eager"):
        torchplan.tune(make(), image())


def test_a_model_with_nothing_to_tune():
    model = Call(lambda _, x: x.sin())
    assert torchplan.tune(model, image()).outcome.kept_stock and rows(model, image()) == []


def test_pins_and_rules_survive_tuning():
    model, _ = pinned(small_cnn(), "nnpack", "0")
    torchplan.require(model, "3", exclude=["winograd", "direct", "onednn", "torch"], op="conv")
    torchplan.tune(model, image())
    found = ran(model, image())
    assert found["0", "forward"] == "nnpack" and found["3.conv1", "forward"] in (
        "nnpack",
        "aten.im2col",
    )


def test_the_rules_of_a_part_that_was_tuned_by_itself_are_kept_and_saved():
    model = small_cnn()
    torchplan.tune(model[3], image(side=6), max_workspace="3MiB")
    plan = torchplan.tune(model, image(), deterministic=True)
    other = small_cnn()
    torchplan.apply(other, plan)
    shown = re.findall(r"(\S+) +require .*max_workspace=3.0 MiB", str(torchplan.plan_of(other)))
    assert any(fnmatch.fnmatch("3.conv1", glob) for glob in shown)


@pytest.mark.parametrize("text", ["a sentence", ["a sentence"], (["a sentence"],)])
def test_raw_text_is_answered_with_the_callable_form(text):
    model = nn.Linear(4, 4).eval()
    with pytest.raises(torchplan.Error, match=r"lambda m: m\(\*\*tokenizer"):
        torchplan.tune(model, text)
    model.encode = print
    with pytest.raises(torchplan.Error, match=r"lambda m: m.encode\(texts\)"):
        torchplan.tune(model, text)
