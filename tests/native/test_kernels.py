"""The C++ kernels on raw memory, with guard bands around everything that they write."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close

import torchplan
from torchplan.native import extension, memory, pointwise
from torchplan.native.conv import Geometry, NativeConv, Schedule
from torchplan.native.layout import relayout, strides_of, suggested_layout
from torchplan.native.pointwise import ACTIVATIONS, ROUNDINGS

pytestmark = pytest.mark.native

GUARD = 256
CHANNELS = st.sampled_from([1, 3, 4, 7, 8, 9, 16, 17, 31, 48, 65, 130])
THREADS = st.sampled_from([1, 2, 5, 64])
SCHEDULES = st.builds(Schedule, st.sampled_from([1, 5, 6, 18, 48, 200]), st.booleans())
WINOGRADS = ["winograd2", "winograd4", "winograd6", "winograd_five", "winograd_strided"]
STEMS = ["winograd3_stem", "winograd5_stem"]

CONTINUOUS = [name for name in ACTIVATIONS if name not in ROUNDINGS.values()]
STOCK = {name: getattr(F, name) for name in CONTINUOUS if name != "gelu_tanh"}
STOCK["gelu_tanh"] = functools.partial(F.gelu, approximate="tanh")


class Guarded:
    """Floats between two bands of NaN, which a stray write spoils and a stray read brings in."""

    def __init__(self, floats):
        self.buffer = torch.full((floats + 2 * GUARD,), torch.nan)
        self.inner = self.buffer[GUARD:-GUARD]
        self.address = self.buffer.data_ptr() + 4 * GUARD

    def intact(self):
        return self.buffer[:GUARD].isnan().all() and self.buffer[-GUARD:].isnan().all()


class Image(Guarded):
    def __init__(self, shape, nhwc=True):
        super().__init__(math.prod(shape))
        strides = strides_of(shape, "channels_last" if nhwc else "contiguous")
        self.tensor, self.part = self.inner.as_strided(shape, strides), (self.address, shape[1])

    @classmethod
    def of(cls, values, nhwc=True):
        image = cls(values.shape, nhwc)
        image.tensor.copy_(values)
        return image


def pair(data, low, high):
    return data.draw(st.tuples(st.integers(low, high), st.integers(low, high)))


def any_sides(data, size, padding, dilation):
    reaches = (d * (k - 1) + 1 - 2 * p for d, k, p in zip(dilation, size, padding, strict=True))
    return tuple(max(a, 1) + b for a, b in zip(reaches, pair(data, 0, 27), strict=True))


def any_parts(data, x):
    cuts = data.draw(st.sets(st.integers(1, x.shape[1]), max_size=3)) - {x.shape[1]}
    return [Image.of(part) for part in x.tensor_split(sorted(cuts), 1)]


def any_step(data, x, residual=None):
    """A step, and what it makes of `x` in float64."""
    channels = x.shape[1]
    bias = torch.randn(channels) if data.draw(st.booleans()) else None
    step = pointwise.new_step(channels, bias)
    x = x.double() if bias is None else x.double() + bias[:, None, None]
    for _ in range(data.draw(st.integers(0, 2))):
        vectors = (*torch.randn(3, channels), torch.rand(channels) + 0.5)
        step = step.normalized(*(each.data_ptr() for each in vectors), 0.1)
        weight, shift, mean, variance = (each.double() for each in vectors)
        x = F.batch_norm(x, mean, variance, weight, shift, eps=0.1)
    x = x if residual is None else x + residual.tensor
    if name := data.draw(st.sampled_from([None, *CONTINUOUS])):
        step, x = step.activated(*ACTIVATIONS[name][1:]), STOCK[name](x)
    return step, x


def assert_within(tolerance, actual, expected):
    """As a share of the largest value, or of 1, which an activation's inputs are as large as."""
    assert (actual - expected).abs().max() <= tolerance * max(expected.abs().max(), 1)


def any_geometry(data, kernel):
    inputs, outputs, groups = data.draw(CHANNELS), data.draw(CHANNELS), data.draw(st.integers(1, 3))
    size, stride, padding, dilation = (pair(data, *it) for it in [(1, 5), (1, 3), (0, 4), (1, 2)])
    if kernel in WINOGRADS:
        size = pair(data, 4, 5) if "five" in kernel else (3, 3)
        groups, stride, dilation = 1, (2, 2) if "strided" in kernel else (1, 1), (1, 1)
    elif kernel in STEMS:
        inputs, groups, size, stride, dilation = (
            min(inputs, 32),
            1,
            pair(data, 5, 8),
            (2, 2),
            (1, 1),
        )
    elif kernel == "strassen":
        inputs, outputs = 32 * data.draw(st.sampled_from([1, 3, 17])), 32 * groups
        groups, size, stride, padding = 1, (1, 1), (1, 1), (0, 0)
    elif kernel == "1x1":
        size, stride, padding = (1, 1), (1, 1), (0, 0)
    elif kernel == "depthwise":
        groups, inputs, outputs, size = inputs, 1, 1, pair(data, 1, 7)
    elif kernel == "transposed":
        dilation = (1, 1)
    large = any_sides(data, size, padding, dilation)
    small = tuple(
        (side + 2 * p - d * (k - 1) - 1) // s + 1
        for side, k, s, p, d in zip(large, size, stride, padding, dilation, strict=True)
    )
    sides = (small, large) if kernel == "transposed" else (large, small)
    counts = (data.draw(st.integers(1, 3)), groups * inputs, groups * outputs, groups)
    return Geometry(*counts, *sides, size, stride, padding, dilation)


def convolved(x, weight, geometry, transposed):
    options = (geometry.stride, geometry.padding, geometry.dilation, geometry.groups)
    if transposed:
        shape = (geometry.batch, geometry.out_channels, *geometry.output)
        return torch.nn.grad.conv2d_input(shape, weight.double(), x.double(), *options)
    return F.conv2d(x.double(), weight.double(), None, *options)


def any_weight(geometry, transposed):
    """Scaled so that the results are about as large as the inputs."""
    channels = (geometry.in_channels, geometry.out_channels)
    outer, inner = channels if transposed else reversed(channels)
    terms = geometry.in_channels // geometry.groups * math.prod(geometry.filter)
    return torch.randn(outer, inner // geometry.groups, *geometry.filter) / terms**0.5


def launch_twice(data, isa, kernel, geometry, weight, x, after, before=None, residual=None):
    """In any layouts, with two schedules and thread counts. `x` is a tensor, or a list of parts."""
    name = "direct" if kernel == "1x1" else kernel
    reads_nhwc = isinstance(x, list) or kernel not in WINOGRADS or data.draw(st.booleans())
    only_nhwc = name in ("depthwise", "transposed", "strassen")
    writes_nhwc = bool(residual) or only_nhwc or data.draw(st.booleans())
    images = x if isinstance(x, list) else [Image.of(x, reads_nhwc)]
    filters = weight.transpose(0, 1) if kernel == "transposed" else weight
    for _ in range(2):
        threads = data.draw(THREADS)
        conv = extension.core.Conv(isa, name, geometry, *data.draw(SCHEDULES))
        packed, workspace = Guarded(conv.packed_size()), Guarded(conv.workspace_size(threads))
        conv.pack(filters.data_ptr(), filters.stride(), packed.address, threads)
        output = Image((geometry.batch, geometry.out_channels, *geometry.output), writes_nhwc)
        reading = ([each.part for each in images], before, reads_nhwc, packed.address)
        writing = (after, residual.address if residual else 0, output.address, writes_nhwc)
        conv.run(*reading, *writing, workspace.address, threads)
        assert packed.intact() and workspace.intact() and output.intact()
        yield output.tensor


KERNELS = pytest.mark.parametrize(
    "kernel", [*WINOGRADS, *STEMS, "strassen", "direct", "1x1", "depthwise", "transposed"]
)


@KERNELS
@settings(max_examples=60)
@given(data=st.data())
def test_any_schedule_and_thread_count_give_the_same_right_bits(isa, kernel, data):
    geometry, transposed = any_geometry(data, kernel), kernel == "transposed"
    torch.manual_seed(0)
    x = torch.randn(geometry.batch, geometry.in_channels, *geometry.input)
    weight = any_weight(geometry, transposed)
    sums = convolved(x, weight, geometry, transposed)
    # With these signs even a lone output is not a small difference of large numbers.
    bias = (torch.rand(geometry.out_channels) + 0.5).copysign(sums[0, :, 0, 0].float())
    after = pointwise.new_step(geometry.out_channels, bias)
    first, second = launch_twice(data, isa, kernel, geometry, weight, x, after)
    assert_close(first, sums + bias[:, None, None])
    assert torch.equal(first, second)


@KERNELS
@given(data=st.data())
def test_so_do_they_with_a_prologue_and_an_epilogue(isa, kernel, data):
    geometry, transposed = any_geometry(data, kernel), kernel == "transposed"
    torch.manual_seed(0)
    x = source = torch.randn(geometry.batch, geometry.in_channels, *geometry.input)
    weight, before = any_weight(geometry, transposed), None
    if kernel in (*WINOGRADS, "strassen", "1x1"):
        source = any_parts(data, x)
        before, x = any_step(data, x) if data.draw(st.booleans()) else (None, x)
    sums = convolved(x, weight, geometry, transposed)
    residual = Image.of(torch.randn(sums.shape)) if data.draw(st.booleans()) else None
    after, expected = any_step(data, sums, residual)
    operands = (weight, source, after, before, residual)
    first, second = launch_twice(data, isa, kernel, geometry, *operands)
    assert_within(1e-4, first, expected)
    assert torch.equal(first, second)


@given(shape=st.tuples(st.integers(1, 3), CHANNELS, *[st.integers(1, 30)] * 2), data=st.data())
def test_gathering(isa, shape, data):
    torch.manual_seed(0)
    expected = x = torch.randn(shape)
    images, step, residual = any_parts(data, x), None, None
    if data.draw(st.booleans()):
        residual = Image.of(torch.randn(shape)) if data.draw(st.booleans()) else None
        step, expected = any_step(data, x, residual)
    recipe = ([each.part for each in images], step, residual.address if residual else 0)
    outputs = [Image(shape), images[0] if len(images) == 1 else Image(shape)]
    for output in outputs:
        isa.gather(*recipe, output.address, x.numel() // shape[1], data.draw(THREADS))
        assert output.intact()
    assert_within(1e-6 if step else 0, outputs[0].tensor, expected)
    assert torch.equal(outputs[0].tensor, outputs[1].tensor)


@pytest.mark.parametrize("maximum", [True, False])
@settings(max_examples=40)
@given(data=st.data())
def test_pooling(isa, maximum, data):
    size, stride = pair(data, 1, 5), pair(data, 1, 3)
    padding = tuple(data.draw(st.integers(0, each // 2)) for each in size)
    dilation = pair(data, 1, 2) if maximum else (1, 1)
    sides, channels = any_sides(data, size, padding, dilation), data.draw(CHANNELS)
    ceil_mode, count_padding = data.draw(st.booleans()), data.draw(st.booleans())
    divisor = data.draw(st.sampled_from([None, None, 3]))
    torch.manual_seed(0)
    x = Image.of(torch.randn(2, channels, *sides))
    x.inner[torch.randint(len(x.inner), (3,))] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    windows = (x.tensor.double().contiguous(), size, stride, padding)
    if maximum:
        expected = F.max_pool2d(*windows, dilation, ceil_mode)
    else:
        expected = F.avg_pool2d(*windows, ceil_mode, count_padding, divisor)
    sizes = (sides, expected.shape[2:], size, stride, padding, dilation)
    how = (Geometry(2, channels, channels, 1, *sizes), maximum, count_padding, divisor or 0)
    output = Image(expected.shape)
    isa.pool(*how, x.address, output.address, data.draw(THREADS))
    assert output.intact()
    torch.testing.assert_close(
        output.tensor.double(), expected, rtol=0, atol=0 if maximum else 2e-6, equal_nan=True
    )


def activated(isa, name, x):
    result, step = torch.empty_like(x), pointwise.new_step(len(x)).activated(*ACTIVATIONS[name][1:])
    isa.gather([(x.data_ptr(), len(x))], step, 0, result.data_ptr(), 1, 1)
    return result


@pytest.mark.parametrize("name", CONTINUOUS)
def test_each_activation_is_as_accurate_as_its_header_says(isa, name):
    sizes = torch.cat([torch.linspace(0, 20, 100_001), torch.logspace(-30, 37, 1000)])
    x = torch.cat([sizes, -sizes])
    error = (activated(isa, name, x) - STOCK[name](x.double())).abs()
    assert (error / x.abs().clamp(min=1)).max() <= 2e-7


@pytest.mark.parametrize("name", CONTINUOUS)
def test_what_is_not_finite_stays_so_unless_it_is_clamped(isa, name):
    x = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 1.0]).repeat(7)
    actual, expected = activated(isa, name, x), STOCK[name](x.double())
    finite = expected.isfinite()
    assert actual[x.isnan()].isnan().all() and torch.equal(actual.isfinite(), finite)
    assert_within(2e-7, actual[finite], expected[finite])


@pytest.mark.parametrize("dtype", ROUNDINGS)
def test_rounding_to_16_bits_is_torchs(isa, dtype):
    ends = torch.tensor([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = ((torch.arange(-(2**15), 2**15)[:, None] << 16) + ends).int().view(torch.float32).flatten()
    actual, expected = activated(isa, ROUNDINGS[dtype], x), x.to(dtype).float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["relu6", "silu"])  # in registers, and in a pass of its own
@pytest.mark.parametrize("kernel", ["winograd2", "direct", "depthwise", "transposed"])
def test_an_epilogue_keeps_a_nan(isa, kernel, name):
    one, groups = (1, 1), 8 if kernel == "depthwise" else 1
    geometry = Geometry(1, 8, 8, groups, (9, 9), (9, 9), (3, 3), one, one, one)
    conv = NativeConv(kernel, geometry, Schedule(18, False), "channels_last")
    x, output = Image.of(torch.randn(1, 8, 9, 9)), Image((1, 8, 9, 9))
    x.tensor[0, :, 0, 0] = torch.nan
    after = pointwise.new_step(8).activated(*ACTIVATIONS[name][1:])
    packed = conv.pack(torch.randn(8, 8 // groups, 3, 3))
    conv.launch([x.part], None, packed, after, 0, output.tensor)
    assert output.tensor[..., :2, :2].isnan().all() and output.tensor[..., 4:, :].isfinite().all()


@given(shape=st.tuples(st.integers(1, 3), CHANNELS, st.integers(1, 40), st.integers(1, 40)))
def test_relayout_keeps_the_values(isa, shape):
    x = torch.randn(shape)
    last = relayout(x, "channels_last")
    back = relayout(last, "contiguous")
    assert last.is_contiguous(memory_format=torch.channels_last) and back.stride() == x.stride()
    assert torch.equal(last, x) and torch.equal(back, x)


@given(shape=st.lists(st.integers(1, 3), min_size=4, max_size=5), seed=st.integers(0, 99))
@settings(max_examples=200)
def test_suggested_layout_is_what_torch_suggests(shape, seed):
    order = torch.randperm(len(shape), generator=torch.Generator().manual_seed(seed)).tolist()
    x = (
        torch.empty(shape).permute(order)
        if seed % 2
        else relayout(torch.empty(shape), "channels_last")
    )
    expected = torch._prims_common.suggest_memory_format(x) == torch.contiguous_format
    assert (suggested_layout(x) == "contiguous") == expected


@given(size=st.integers(1, 700), data=st.data())
def test_a_checksum_notices_any_one_element(isa, size, data):
    x = torch.randn(size)
    watch = memory.Watch(x)
    assert watch.unchanged()
    x[data.draw(st.integers(0, size - 1))] *= -1
    assert not watch.unchanged()


@pytest.mark.parametrize("tile", [2, 4, 6])
@pytest.mark.parametrize("channels", [32, 512])
def test_winograd_scratch_does_not_grow_with_the_image(tile, channels):
    from torchplan.candidates.conv.problem import ConvProblem

    family = [
        c
        for c in torchplan.candidates.OPERATIONS["conv2d"].candidates
        if c.answers_to(f"winograd.f{tile}")
    ]
    problem = ConvProblem(
        op="conv2d",
        direction="forward",
        device="cpu",
        dtype="float32",
        input=(8, channels, 4096, 4096),
        weight=(channels, channels, 3, 3),
        bias=True,
        stride=(1, 1),
        padding=(1, 1),
        dilation=(1, 1),
    )
    assert len(family) == 3
    assert max(each.workspace(problem) for each in family) <= torch.get_num_threads() * (6 << 20)


def test_a_tensor_without_memory_never_reaches_a_kernel():
    one = (1, 1)
    conv = NativeConv(
        "direct", Geometry(1, 4, 4, 1, one, one, one, one, (0, 0), one), Schedule(6, False)
    )
    packed, x = conv.pack(torch.ones(4, 4, 1, 1)), torch.ones(1, 4, 1, 1)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        conv.run(x, packed, None)
