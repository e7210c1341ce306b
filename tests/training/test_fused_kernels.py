"""Fused layers and attention's backward pass against float64, on every instruction set."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import Call, assert_close

import torchplan
from torchplan.candidates import candidates_for
from torchplan.candidates.conv.problem import ConvProblem
from torchplan.native import fused, pointwise
from torchplan.native.dropout import keep_mask
from torchplan.native.fused import NativeFused, Parts
from torchplan.runtime.fused_autograd import Bound, FusedNode
from torchplan.runtime.relayout import in_order

pytestmark = pytest.mark.native

ACTIVATIONS = {
    name: functools.partial(F.gelu, approximate="tanh") if name == "gelu_tanh" else getattr(F, name)
    for name in pointwise.ACTIVATIONS
    if not name.startswith("round")
}
# The candidate, and the filter's side, stride and dilation.
CONVOLUTIONS = [
    ("direct.pixels", 1, 1, 1),
    ("direct.pixels", 3, 2, 1),
    ("winograd.f2.shared", 3, 1, 1),
    *(("depthwise", side, stride, 1) for side in (3, 4, 5, 9) for stride in (1, 2)),
    ("depthwise", 3, 1, 2),
]
SHAPES = [(1, 5, 3, 7), (3, 16, 9, 9), (2, 37, 6, 19), (9, 24, 33, 30), (2, 96, 41, 35)]


def convolution_for(kind, shape, parts):
    name, side, stride, gap = kind
    groups = shape[1] if name == "depthwise" else 1
    weight = torch.randn(groups if groups > 1 else 20, shape[1] // groups, side, side)
    steps = {"stride": (stride,) * 2, "padding": (side // 2 * gap,) * 2, "dilation": (gap,) * 2}
    basics = {"op": "conv2d", "direction": "forward", "device": "cpu", "dtype": "float32"}
    sizes = {"input": shape, "weight": tuple(weight.shape), "groups": groups, "bias": True}
    problem = ConvProblem(**basics, **sizes, **steps)
    problems = [problem.towards(it) for it in ("forward", "grad_input", "grad_weight")]
    kernels = [candidates_for(it, name)[0].prepare(it, "channels_last") for it in problems]
    native = NativeFused(parts, 1, shape, problem.output)
    native.convolve_with((kernels[0].fused, kernels[1].fused), kernels[2].gradient, weight, True)
    return native, weight, functools.partial(F.conv2d, groups=groups, **steps)


def written_out(parts, activation, convolve, tensors, keep):
    x, residual, moments, scale, shift, gate, weight, bias = tensors
    if moments is not None:
        x = (x - moments[0, :, None, None]) / (moments[1, :, None, None] + parts.epsilon).sqrt()
    x = x if scale is None else x * scale[:, None, None] + shift[:, None, None]
    x = x if residual is None or parts.adds_last else x + residual
    x = ACTIVATIONS[activation](x) if activation else x
    x = x if gate is None else x * gate[..., None, None]
    x = x if keep is None else x * keep * parts.dropout_scale
    x = x + residual if residual is not None and parts.adds_last else x
    x = convolve(x, weight, bias) if convolve else x
    if parts.statistics == fused.MOMENTS:
        return x, torch.stack([x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)])
    return (x, x.mean((2, 3))) if parts.statistics else (x,)


@settings(max_examples=50, phases=[Phase.generate])
@given(data=st.data())
def test_any_fused_layer_and_its_gradients(isa, data):
    torch.manual_seed(0)
    shape, flag = data.draw(st.sampled_from(SHAPES)), lambda: data.draw(st.booleans())
    activation = data.draw(st.sampled_from([None, *ACTIVATIONS]))
    kind = data.draw(st.none() | st.sampled_from(CONVOLUTIONS))
    # Whole numbers keep every value away from a kink, or exactly on it.
    whole = [torch.randint(-4, 5, shape).float() for _ in range(2)]
    x, residual = (in_order(it, (0, 2, 3, 1)) for it in whole)
    moments = torch.stack([torch.randint(-2, 3, shape[1:2]), torch.full(shape[1:2], 3.5)])
    scale, shift = (torch.randint(-3, 4, shape[1:2]) / 2 for _ in range(2))
    tensors = [x, residual if flag() else None, moments if flag() else None]
    tensors += [scale, shift + 0.125] if flag() else [None, None]
    tensors += [torch.randn(shape[:2]) if flag() else None, None, None]
    keep = (in_order(torch.rand(shape), (0, 2, 3, 1)) < 0.8) if flag() else None
    _, *how = pointwise.ACTIVATIONS.get(activation, pointwise.IDENTITY)
    kernel, statistics = fused.CONV * bool(kind), data.draw(st.integers(0, 2))
    parts = Parts(True, tensors[5] is not None, flag(), *how, 0.5, 1.25, kernel, 0.0, statistics)
    native, convolve = NativeFused(parts, 1, shape, shape), None
    if kind:
        native, tensors[6], convolve = convolution_for(kind, shape, parts)
        tensors[7] = torch.randn(len(tensors[6]))
    tracked = [it is not None and (at == 0 or flag()) for at, it in enumerate(tensors)]
    tensors = [it.requires_grad_() if on else it for it, on in zip(tensors, tracked, strict=True)]
    bound = Bound(native, tracked, keep is not None, 0.0)
    bound.convolve = convolve and (lambda *operands: convolve(*operands[:3]))
    wide = [it if it is None else it.double() for it in tensors]
    expected = written_out(parts, activation, convolve, wide, keep)
    seeds = [torch.randn(it.shape) for it in expected]
    if flag():  # a slice of channels, as from a concatenation
        seeds[0] = in_order(torch.cat([seeds[0]] * 2, 1), (0, 2, 3, 1)).chunk(2, 1)[1]
    sources, found = [it for it in tensors if it is not None and it.requires_grad], []
    threads = torch.get_num_threads()
    try:
        for count, records in ((1, False), (data.draw(st.sampled_from([2, 5])), False), (2, True)):
            torch.set_num_threads(count)
            results = FusedNode.apply(bound, *tensors, keep, None, None)[: len(expected)]
            found.append((*results, *torch.autograd.grad(results, sources, seeds, None, records)))
    finally:
        torch.set_num_threads(threads)
    expected += torch.autograd.grad(expected, sources, [it.double() for it in seeds])
    assert all(map(torch.equal, *found[:2]))
    assert_close(found[0], expected)
    assert_close(found[2], expected)


@pytest.mark.parametrize("shape", [(1, 3), (7, 16), (3, 50, 77), (2, 700, 384)])
@pytest.mark.parametrize("kernel", [fused.LAYER_NORM, fused.RMS_NORM])
def test_layer_norm_after_a_sum(isa, shape, kernel):
    x, residual = torch.randn(shape) + 30, torch.randn(shape)
    weight, bias = torch.randn(2, shape[-1])
    sources = [it.requires_grad_() for it in (x, residual, weight, bias)]
    parts = Parts(True, kernel=kernel, kernel_epsilon=1e-3)
    tensors = (*sources[:2], *[None] * 4, *sources[2:])
    native = NativeFused(parts, len(shape) - 1, shape, shape)
    bound = Bound(native, [it is not None for it in tensors], False, 0.0)
    actual = FusedNode.apply(bound, *tensors, None, None, None)[0]
    norm = F.layer_norm if kernel == fused.LAYER_NORM else F.rms_norm
    expected = norm(x.double() + residual, shape[-1:], eps=1e-3) * weight + bias
    seed = torch.randn(shape)
    both = [(it, *torch.autograd.grad(it, sources, seed.to(it))) for it in (actual, expected)]
    assert_close(*both)


@settings(max_examples=25)
@given(
    queries=st.sampled_from([1, 7, 64, 130]),
    keys=st.sampled_from([1, 9, 64, 101]),
    depths=st.sampled_from([(8, 8), (32, 32), (20, 72)]),
    group=st.sampled_from([1, 3]),
    mask=st.sampled_from([None, "causal", "bool", "float"]),
    rate=st.sampled_from([0.0, 0.3, 1.0]),
)
def test_attention_drops_what_stock_does(isa, queries, keys, depths, group, mask, rate):
    torch.manual_seed(0)
    sizes = [(2 * group, queries, depths[0]), (2, keys, depths[0]), (2, keys, depths[1])]
    tensors = [torch.randn(2, n, h, d).transpose(1, 2).requires_grad_() for h, n, d in sizes]
    noise = torch.randn(2, 1, queries, keys)
    masks = {"bool": noise > -0.5, "float": noise.masked_fill(noise < -1, -torch.inf)}
    options = {"attn_mask": masks.get(mask), "is_causal": mask == "causal", "dropout_p": rate}

    def attend(_, *given):
        return F.scaled_dot_product_attention(*given, **options, enable_gqa=True)

    model, seed, found = Call(attend), torch.randn(2, 2 * group, queries, depths[1]), []
    torchplan.pin(model, "*", "simd.attention")
    for call, records in ((model, False), (model, True), (Call(attend), False)):
        torch.manual_seed(1)
        output = call(*tensors)
        grads = torch.autograd.grad(output, tensors, seed, create_graph=records)
        found.append((output, torch.cat([it.flatten() for it in grads]), torch.rand(1)))
    assert_close(found[0], found[2])
    assert_close(found[1], found[2])


@pytest.mark.parametrize("rate", [0.1, 0.5, 1e-9, 0.999])
@pytest.mark.parametrize("drawn", [0, 1, 623, 624])
def test_masks_and_what_is_drawn_after_them_are_stocks(isa, rate, drawn):
    found = []
    for draw in (keep_mask, lambda shape, _: torch.empty(shape).bernoulli_(1 - rate).bool()):
        torch.manual_seed(3), torch.rand(drawn)
        found.append([draw((3, 5001), rate), draw((8192,), rate), torch.randn(700)])
    assert all(map(torch.equal, *found))
