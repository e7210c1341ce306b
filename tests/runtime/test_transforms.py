"""What needs to see the real operator gets it."""

import warnings

import pytest
import torch
from support import Call, Functional, assert_close, conv, holding, image, pinned, small_cnn
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import torchplan

pytestmark = pytest.mark.filterwarnings("ignore::torchplan.FallbackWarning")


class Marked(torch.Tensor):
    pass


def forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return torch.tensor(counter.get_total_flops())


def through_subclass(model, x):
    result = model(x.as_subclass(Marked))
    assert type(result) is Marked
    return result.as_subclass(torch.Tensor)


def traced(model, x):
    return torch.jit.trace(model, x.flip(0))(x)


TRANSFORMS = {
    "vmap": lambda model, x: torch.vmap(model)(x[:, None]),
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).square().sum())(x),
    "forward AD": forward_mode,
    "flops": flops,
    "subclass": through_subclass,
    "trace": traced,
    "script": lambda model, x: torch.jit.script(model)(x),
    "fx": lambda model, x: torch.fx.symbolic_trace(nn.Sequential(model))(x),
    "export": lambda model, x: torch.export.export(model, (x.flip(0),)).module()(x),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module()(x),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x),
}


@pytest.mark.parametrize("make", [conv, Functional, small_cnn])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_result_is_stocks_and_the_plan_survives(make, name, native_calls):
    torch.compiler.reset()
    x = image()
    model, stock = holding(make(), x)
    with torch.no_grad():
        assert_close(TRANSFORMS[name](model, x), TRANSFORMS[name](stock, x))
        native_calls.clear()
        assert_close(model(x), stock(x))
    assert native_calls


def test_twelve_different_blocks_compile_whole():
    torch.compiler.reset()
    for number in range(12):
        names = {}
        exec(
            f"def forward(self, x): return torch.conv2d(x, self.weight) + {number}",
            globals(),
            names,
        )
        model, stock = pinned(type(f"Block{number}", (Functional,), names)())
        x = image()
        assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), stock(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)

    def forward(self, x):
        return self.lstm(x)[0]


def test_recurrent_layers_script_with_and_without_a_plan():
    model, stock = pinned(Recurrent(), "aten")
    x = torch.randn(3, 2, 4)
    assert_close(torch.jit.script(model)(x), torch.jit.script(stock)(x))


def test_a_compiled_function_inside_a_region():
    torch.compiler.reset()
    flatten = torch.compile(lambda y: y.view(len(y), -1).sin(), backend="eager")

    def forward(self, x):
        y = self.second(self.first(x).relu())
        return flatten(y) if self.surprise else self.first(y)

    x = image()
    model, stock = holding(Call(forward, first=conv(), second=conv(), surprise=False), x)
    model.surprise = stock.surprise = True
    with torch.no_grad():
        assert_close(model(x), stock(x))


def test_a_pin_warns_once_and_every_step_back_is_counted():
    model, _ = pinned(small_cnn())
    x = image()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            TRANSFORMS["vmap"](model, x)
    (warning,) = [each for each in caught if each.category is torchplan.FallbackWarning]
    assert "torch.func" in str(warning.message)
    report = torchplan.explain(model, x)
    assert {"layer": "0", "reason": "torch.func", "count": 3} in report.to_dict()["fallbacks"]
    assert "Fell back to stock PyTorch for torch.func: 12 calls" in str(report)


def test_explain_names_what_ran_and_not_what_was_pinned():
    model, _ = pinned(conv())
    (row,) = torchplan.explain(model.eval(), image().as_subclass(Marked)).to_dict()["rows"]
    assert row["ran"] == "torch" and "a tensor subclass" in row["note"]
