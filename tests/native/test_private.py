"""torch's private entry points exist, and do what we rely on them for."""

import ctypes

import pytest
import torch
from support import python
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from torchplan.native import private
from torchplan.runtime import fallback


def test_every_entry_point_is_there():
    assert private.absent == []


def test_a_missing_one_gives_its_fallback(monkeypatch):
    monkeypatch.setattr(private, "absent", [])
    assert private.find("_C._no_such_thing", 7) == 7
    assert private.absent == ["_C._no_such_thing"]


@pytest.mark.parametrize(
    ("context", "reason"),
    [
        (lambda: FlopCounterMode(display=False), "a dispatch mode"),
        (forward_ad.dual_level, "forward-mode AD"),
        (BaseTorchFunctionMode, "a function mode"),
        (lambda: torch.device("cpu"), ""),
    ],
)
def test_the_gate_sees_modes(context, reason):
    with context():
        assert fallback.reason() == reason
    assert fallback.reason() == ""


def test_the_gate_sees_transforms_and_tracing():
    seen = []

    def look(x):
        seen.append(fallback.reason())
        return x + 1

    torch.vmap(look)(torch.ones(2))
    torch.jit.trace(look, torch.ones(2), check_trace=False)
    assert seen == ["torch.func", "tracing"]


def test_switches_follow_the_flags(monkeypatch):
    before = private.switches()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert private.switches() != before


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
def test_the_buffers_of_the_blas_can_be_freed():
    held = ctypes.CDLL(torch._C.__file__).mkl_serv_mem_stat
    torch.ones(500, 500) @ torch.ones(500, 500)
    before = held(ctypes.byref(ctypes.c_int()))
    private.blas_buffer_freer()()
    assert held(ctypes.byref(ctypes.c_int())) < before


def test_inference_tensors_have_no_version_and_do_not_raise():
    with torch.inference_mode():
        assert private.version(torch.ones(1).add_(1)) == 0
    assert private.version(torch.ones(1).add_(1)) == 1


def test_with_none_of_them_a_model_still_tunes_and_is_right():
    python(
        """
import functools, torch
from unittest import mock
def vanish(function, names, start):
    raise AttributeError(names)
with mock.patch.object(functools, "reduce", vanish):
    from torchplan.native import private
assert len(private.absent) > 30
import copy, torchplan
from support import assert_close, image, small_cnn
model, x = small_cnn(), image()
stock = copy.deepcopy(model)
torchplan.tune(model, x)
assert_close(model(x), stock(x))
"""
    )
