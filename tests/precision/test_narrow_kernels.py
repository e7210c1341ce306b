"""The narrow formats on inputs that are meant to break them."""

import pytest
import torch
import torch.nn.functional as F

from torchplan.candidates import OPERATIONS, candidates_for
from torchplan.common.accuracy import relative_error
from torchplan.native import extension
from torchplan.native.conv import Blocking, Geometry, NativeConv
from torchplan.nouns.rules import DEFAULT_TOLERANCE

pytestmark = pytest.mark.native

QUANTIZED = ("int16", "int16_vnni", "int8", "int8_vnni", "weights8", "weights4", "bfloat16")


def linear(kernel, x, weight, kernels):
    (outs, ins), line, one = weight.shape, (1, len(x)), (1, 1)
    geometry = Geometry(1, ins, outs, 1, line, line, one, one, (0, 0), one)
    conv = NativeConv(kernel, geometry, Blocking.SHARED, "channels_last", kernels=kernels)
    return conv.run(x.T[None, :, None], conv.pack(weight[:, :, None, None]), None)[0, :, 0].T


def runs(kernel, kernels):
    """The baseline set has portable code for every kernel."""
    needs = "vnni" if "vnni" in kernel else "bfloat16" if kernel == "bfloat16" else ""
    baseline = kernels is [*extension.kernel_sets.values()][-1]
    return not needs or baseline or getattr(kernels, f"has_{needs}")


BUILDS = [(k, isa) for k in QUANTIZED for isa, it in extension.kernel_sets.items() if runs(k, it)]


@pytest.fixture(params=BUILDS, ids="-".join)
def product(request):
    kernel, isa = request.param

    def multiply(x, weight):
        return linear(kernel, x, weight, extension.kernel_sets[isa])

    multiply.kernel, multiply.tolerance = kernel, DEFAULT_TOLERANCE[kernel.removesuffix("_vnni")]
    return multiply


def error_by_row(actual, x, weight):
    return max(map(relative_error, actual, x.double() @ weight.double().T))


@pytest.mark.parametrize("features", [16, 64, 200, 1024])
def test_no_sum_overflows_where_inputs_and_weights_are_parallel(product, features):
    rows = [torch.ones(features), torch.randn(features).sign(), torch.randn(features)]
    for count in (1, 2, 3, 4, 9):  # a few large ones, which share words in every way
        rows += [(torch.arange(features) % step < count).float() for step in (4, 8, 16, 32, 64)]
    rows += [torch.eye(features)[0] + torch.eye(features)[at] for at in (4, 8, 15)]
    x = torch.stack(rows)
    x = torch.cat([x, -x])
    assert error_by_row(product(x, x), x, x) < product.tolerance / 2


def test_each_row_errs_by_its_own_size(product):
    sizes = torch.tensor([1e-30, 1e-20, 1e-12, 1e-3, 1, 1e5, 1e15, 1e25, 1e35])[:, None]
    x, weight = torch.randn(9, 150) * sizes, torch.randn(40, 150) / 12
    assert error_by_row(product(x, weight), x, weight) < product.tolerance
    assert error_by_row(product(weight, x).T, x, weight) < product.tolerance


def test_the_largest_floats_stay_finite(product):
    x, weight = torch.full((2, 64), 3e38), torch.full((3, 64), 1e-3)
    assert error_by_row(product(x, weight), x, weight) < product.tolerance


def test_zeros_give_zeros(product):
    x, weight = torch.randn(7, 96), torch.randn(20, 96)
    x[2], weight[5] = 0, 0
    result = product(x, weight)
    assert not result[2].any() and not result[:, 5].any() and result[1, 1]


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("at", [0, 37, 99])
def test_what_is_not_finite_spoils_its_own_outputs_alone(product, bad, at):
    x, weight = torch.randn(7, 100), torch.randn(20, 100)
    x[3, at] = weight[11, at] = bad
    result, expected = product(x, weight), x @ weight.T
    assert torch.equal(result.isfinite(), expected.isfinite())
    assert result[expected.isnan()].isnan().all()


def test_an_outlier_channel_costs_only_its_own_block(product):
    x, weight = torch.randn(16, 768), torch.randn(64, 768)
    weight[:, 256:384] = 0
    plain = product(x, weight)
    x[:, 300] = 1e4
    assert torch.equal(product(x, weight), plain)


def test_int16_gives_the_same_bits_with_and_without_vnni():
    kernels = next(it for it in extension.kernel_sets.values() if runs("int16_vnni", it))
    x, weight = torch.randn(13, 300), torch.randn(50, 300)
    assert torch.equal(*(linear(it, x, weight, kernels) for it in ("int16", "int16_vnni")))


@pytest.mark.parametrize("name", ["float16.torch", "bfloat16.torch", "int8.onednn"])
@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_the_libraries_kernels_follow_the_input_too(name, size):
    """Without the instructions they are refused, but torch still has slow loops for them."""
    x, weight, bias = torch.randn(6, 48) * size, torch.randn(9, 48) * 300, torch.randn(9) * size
    x[1] *= 1e6
    x[4, 7] = torch.nan
    problem = OPERATIONS["linear"].problem((x, weight, bias), ())
    (candidate,) = candidates_for(problem, name)
    kernel = candidate.prepare(problem, "contiguous")
    result, expected = kernel.run(x, kernel.pack(weight), bias), F.linear(x, weight, bias)
    assert result.dtype is torch.float32 and torch.equal(result.isnan(), expected.isnan())
    assert max(map(relative_error, result, expected)) < DEFAULT_TOLERANCE[candidate.lowers_to]


@pytest.mark.parametrize("name", ["float16.torch", "bfloat16.torch"])
def test_the_libraries_kernels_convolve(name):
    x, weight, bias = torch.randn(2, 6, 9, 8) * 1e6, torch.randn(4, 3, 3, 2), torch.randn(4) * 1e6
    operation, problems = OPERATIONS["conv2d"], []
    operation.handlers[F.conv2d](
        lambda _, *call: problems.append(operation.problem(*call)), x, weight, bias, 2, 1, 1, 2
    )
    (candidate,) = candidates_for(problems[0], name)
    kernel = candidate.prepare(problems[0], "contiguous")
    error = relative_error(
        kernel.run(x, kernel.pack(weight), bias), F.conv2d(x, weight, bias, 2, 1, 1, 2)
    )
    assert error < DEFAULT_TOLERANCE[candidate.lowers_to]
