"""The kernel for linear layers: its tiles' edges, and its three forms of packed weights."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from torchplan.native import extension, pointwise
from torchplan.native.conv import Blocking, Geometry, NativeConv

pytestmark = pytest.mark.native

FORMS = [torch.float32, torch.bfloat16, torch.float16]
GUARD = 256


def bind(rows, weight, kernel="product"):
    outputs, inputs = weight.shape
    line, one = (1, rows), (1, 1)
    geometry = Geometry(1, inputs, outputs, 1, line, line, one, one, (0, 0), one)
    return NativeConv(kernel, geometry, Blocking.SHARED, "channels_last")


def guarded(floats):
    return torch.full((floats + 2 * GUARD,), torch.nan)


def multiply(x, weight, step=None, residual=None, threads=2, kernel="product"):
    """With bands of NaN around the result and the workspace, which must stay as they are."""
    conv = bind(len(x), weight, kernel)
    packed = conv.pack(weight[:, :, None, None])
    result, workspace = guarded(len(x) * len(weight)), guarded(conv.core.workspace_size(threads))
    conv.core.run(
        [(x.data_ptr(), x.shape[1])],
        None,
        True,
        packed.data_ptr(),
        step or pointwise.new_step(len(weight)),
        0 if residual is None else residual.data_ptr(),
        result[GUARD:].data_ptr(),
        True,
        workspace[GUARD:].data_ptr(),
        threads,
    )
    for buffer in (result, workspace):
        assert buffer[:GUARD].isnan().all() and buffer[-GUARD:].isnan().all()
    return result[GUARD:-GUARD].view(len(x), -1)


def any_weight(outputs, inputs, form=torch.float32):
    return (torch.randn(outputs, inputs) / inputs**0.5).to(form).float()


def is_narrow(weight):
    conv = bind(1, weight)
    size = conv.pack(weight[:, :, None, None]).nbytes
    assert size in (conv.narrow_bytes(), conv.packed_bytes())
    return size < conv.packed_bytes()


def every_value(form):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(form).float()


@pytest.mark.parametrize("form", FORMS)
def test_products_meet_float64_at_the_edges_of_tiles(isa, form):
    sizes = itertools.product((1, 3, 4, 16, 17, 67), (1, 7, 8, 9, 16, 17, 63, 64, 65, 130))
    for inputs, outputs in sizes:
        weight, bias = any_weight(outputs, inputs, form), torch.randn(outputs)
        for rows in (*range(1, 8), 12, 13, 37):
            x = torch.randn(rows, inputs)
            expected = F.linear(x.double(), weight.double(), bias.double())
            actual = multiply(x, weight, pointwise.new_step(outputs, bias))
            assert (actual - expected).abs().max() < 1e-5, (rows, inputs, outputs)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [1, 2, 5, 600])
@pytest.mark.parametrize("name", ["relu", "gelu"])
def test_the_epilogue_is_right_and_no_bit_depends_on_the_threads(isa, form, rows, name):
    x, weight, residual = torch.randn(rows, 300), any_weight(201, 300, form), torch.randn(rows, 201)
    bias = torch.randn(201)
    step = pointwise.new_step(201, bias).activated(*pointwise.ACTIVATIONS[name][1:])
    first, *others = (multiply(x, weight, step, residual, threads) for threads in (1, 2, 5, 64))
    expected = getattr(F, name)(F.linear(x.double(), weight.double(), bias.double()) + residual)
    assert (first - expected).abs().max() < 1e-5
    assert all(first.equal(other) for other in others)


@pytest.mark.parametrize("form", FORMS)
def test_weights_may_have_any_strides(isa, form):
    x, weight = torch.randn(3, 37), any_weight(300, 37, form)
    spaced = weight.repeat_interleave(2, 0).repeat_interleave(3, 1)[::2, ::3]
    expected = multiply(x, weight)
    assert multiply(x, weight.T.contiguous().T).equal(expected)
    assert multiply(x, spaced).equal(expected)


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("rows", [1, 2, 7])
def test_every_16_bit_value_is_packed_in_16_bits_and_comes_back(isa, form, rows):
    weight = every_value(form)[:, None]
    assert is_narrow(weight)
    actual = multiply(torch.ones(rows, 1), weight)
    torch.testing.assert_close(actual, weight.T.expand(rows, -1), rtol=0, atol=0, equal_nan=True)


def test_denormal_float16_weights_outlast_the_flushing_of_float32_ones(isa):
    weight = torch.arange(1.0, 1024)[:, None] * 2.0**-24
    before = extension.core.flush_denormals(True, 1)
    try:
        narrow, actual = is_narrow(weight), multiply(torch.ones(1, 1), weight, threads=1)
    finally:
        extension.core.flush_denormals(before, 1)
    assert narrow
    assert actual.equal(weight.T)


@pytest.mark.parametrize(
    ("form", "odd"),
    [
        (torch.bfloat16, 1 + 2**-23),
        (torch.bfloat16, 2**-149),
        *((torch.float16, it) for it in (1 + 2**-11, 2**16, 2**-25, 2**-15 + 2**-25, 2**-140)),
    ],
)
@pytest.mark.parametrize("place", [(0, 0), (69, 32)])
def test_one_weight_that_would_change_keeps_all_in_float32(isa, form, odd, place):
    weight = any_weight(70, 33, form)
    assert is_narrow(weight)
    weight[place] = -odd
    assert not is_narrow(weight)
    assert multiply(torch.eye(33), weight).equal(weight.T)


def by_strassen(x, weight, *others, **options):
    return multiply(x, weight, *others, **options, kernel="strassen_product")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["relu", "gelu"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(48, 192, 192), (49, 800, 250), (61, 1568, 208), (531, 224, 257)],
)
def test_strassen_meets_float64_on_any_threads(isa, form, name, rows, inputs, outputs):
    x, weight = torch.randn(rows, inputs), any_weight(outputs, inputs, form)
    bias, residual = torch.randn(outputs), torch.randn(rows, outputs)
    step = pointwise.new_step(outputs, bias).activated(*pointwise.ACTIVATIONS[name][1:])
    first, *others = (by_strassen(x, weight, step, residual, threads=n) for n in (1, 2, 5))
    expected = getattr(F, name)(F.linear(x.double(), weight.double(), bias.double()) + residual)
    assert (first - expected).abs().max() < 2e-5
    assert all(first.equal(other) for other in others)
    assert not first.equal(multiply(x, weight, step, residual))


@pytest.mark.parametrize(("rows", "inputs"), [(1, 256), (47, 256), (64, 128), (64, 257)])
def test_strassen_is_the_plain_product_where_it_would_not_pay(isa, rows, inputs):
    x, weight = torch.randn(rows, inputs), any_weight(256, inputs)
    assert by_strassen(x, weight).equal(multiply(x, weight))


def assert_each_row_is_right(actual, x, weight):
    """By its own size, so that one of zeros must be exact."""
    expected = F.linear(x.double(), weight.double())
    finite = expected.isfinite()
    assert actual.isfinite().equal(finite)
    errors, sizes = ((it.where(finite, 0)).abs().amax(1) for it in (actual - expected, expected))
    assert (errors <= 1e-5 * sizes).all()


def test_strassen_keeps_a_rows_errors_to_its_own_size(isa):
    x, weight = (
        torch.randn(64, 256) * 2.0 ** torch.randint(-100, 100, (64, 1)),
        any_weight(256, 256),
    )
    x[4], x[7] = 0, 0
    actual = by_strassen(x, weight)
    assert_each_row_is_right(actual, x, weight)
    assert not actual.equal(multiply(x, weight))


@pytest.mark.parametrize("odd", [torch.nan, torch.inf, -3e38])
@pytest.mark.parametrize("row", [0, 1, 299])
def test_strassen_keeps_an_odd_input_to_its_row(isa, odd, row):
    x, weight = torch.randn(300, 256), any_weight(256, 256)
    x[row, -1] = odd
    assert_each_row_is_right(by_strassen(x, weight), x, weight)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("odd", [torch.nan, torch.inf])
def test_strassen_keeps_an_odd_weight_to_its_column(isa, form, odd):
    x, weight = torch.randn(64, 256), any_weight(256, 256, form)
    weight[200, 3] = odd
    assert_each_row_is_right(by_strassen(x, weight), x, weight)


@pytest.mark.parametrize("power", [-132, 126])
def test_strassen_is_right_where_the_inputs_make_up_for_the_weights_size(isa, power):
    x, weight = torch.randn(64, 256) * 2.0 ** (-0.75 * power), any_weight(256, 256).abs()
    x, weight = x.abs(), (weight.double() * 2.0**power).float()
    assert_each_row_is_right(by_strassen(x, weight), x, weight)
