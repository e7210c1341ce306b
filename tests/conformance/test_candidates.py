"""Every candidate in the registry, in every direction, against stock PyTorch in float64."""

import re
import warnings

import calls
import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from support import Call, assert_close

import torchplan
from torchplan.attaching.attach import dispatcher_of
from torchplan.candidates import OPERATIONS
from torchplan.common.trees import tensors_in
from torchplan.native import extension, private
from torchplan.nouns.candidate import belongs

ONLY_ON_CUDA = ("cudnn", "aten.depthwise", "aten.efficient", "tf32")
ONLY_ON_CPU = ("onednn", "nnpack", "mkl", "int8", "weights8")
LISTED_TO_SAY_WHY_NOT = [("onednn", "gru"), ("onednn", "rnn")]
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10, torch.float16: 1e-2}
FAULT = re.compile("is off by|raised |gave a result|wrote to")


def entries(narrow=False):
    for operation in OPERATIONS.values():
        for candidate in operation.candidates:
            if (candidate.name, operation.name) in LISTED_TO_SAY_WHY_NOT:
                continue
            if bool(candidate.lowers_to) != narrow:
                continue
            devices = [] if any(map(candidate.answers_to, ONLY_ON_CUDA)) else ["cpu"]
            if not (candidate.native or any(map(candidate.answers_to, ONLY_ON_CPU))):
                devices.append("cuda")
            isas = list(extension.kernel_sets) if candidate.native else [None]
            if candidate.family == "avx2":
                isas = [isa for isa in isas if isa == "avx512"]
            if needed := {"int8.vnni": "vnni", "bfloat16.gemm": "bfloat16"}.get(candidate.name):
                isas = [it for it in isas if getattr(extension.kernel_sets[it], f"has_{needed}")]
            if (
                candidate.name.endswith("16.torch")
                and not private.onednn_supports[candidate.family]()
            ):
                devices.remove("cpu")
            for direction in candidate.directions:
                for device, isa in ((device, isa) for device in devices for isa in isas):
                    parts = (operation.name, candidate.name, direction, device, isa)
                    marks = [pytest.mark.gpu] * (device == "cuda")
                    marks += [pytest.mark.native] * bool(isa)
                    marks += [pytest.mark.sweep] * (isa == "sse2" and len(isas) > 1)
                    yield pytest.param(*parts, id="-".join(filter(None, parts)), marks=marks)


def placed(tensor, style):
    """The same values, laid out in some way in the middle of NaNs."""
    order = list(range(tensor.dim()))
    if style == "channels_last" and tensor.dim() > 2:
        order.append(order.pop(1))
    step = 2 if style == "strided" else 1
    buffer = tensor.new_full((step * tensor.numel() + 135,), torch.nan)
    inner = buffer[67 : 67 + step * tensor.numel() : step].view([tensor.shape[at] for at in order])
    return inner.permute([order.index(at) for at in range(tensor.dim())]).copy_(tensor)


def results(function, tensors, backward):
    tensors = [each.detach().requires_grad_(backward) for each in tensors]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # stock's own, about copies that it makes
        warnings.simplefilter("error", torchplan.FallbackWarning)
        outputs = list(tensors_in(function(*tensors)))
    if not backward:
        return outputs, []
    sources = [each for each in outputs if each.requires_grad]
    seeds = [torch.arange(each.numel()).view(each.shape).cos().to(each) for each in sources]
    return outputs, list(torch.autograd.grad(sources, tensors, seeds))


def meaningful_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@pytest.mark.parametrize(("op", "name", "direction", "device", "isa"), list(entries()))
@settings(max_examples=12, phases=[Phase.generate])
@given(data=st.data())
def test_candidate_keeps_its_promise(monkeypatch, op, name, direction, device, isa, data):
    if isa:
        monkeypatch.setattr(extension, "kernels", extension.kernel_sets[isa])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    kind = OPERATIONS[op].kind
    call = data.draw(calls.conv(op, name) if kind == "conv" else calls.BY_KIND[kind](op))
    dtypes = [torch.float32] * 3 + [torch.float64] * (not isa)
    if device == "cuda" and OPERATIONS[op].kind == "attention":
        dtypes += [torch.float16] * 4
    dtype = torch.float16 if name.startswith("upcast") else data.draw(st.sampled_from(dtypes))
    styles = st.sampled_from(["contiguous", "channels_last", "strided"])
    if op == "max_pool3d" and call.tensors[0].dim() == 4:  # stock rejects some strides here
        styles = st.just("contiguous")
    if (op, name) == ("batch_norm", "torch"):  # its backward pass misreads a weight with gaps
        styles = st.sampled_from(["contiguous", "channels_last"])
    tensors = [placed(each.to(device, dtype), data.draw(styles)) for each in call.tensors]
    before, backward = [each.clone() for each in tensors], direction != "forward"

    model = Call(lambda _, *given: call.function(*given))
    torchplan.pin(model, "*", op=op, **{direction.replace("backward", "forward"): name})
    try:
        outputs, gradients = results(model, tensors, backward)
    except torchplan.RuleError as error:
        assume(FAULT.search(str(error)) or "only stock" in str(error))  # else it was a refusal
        # A lone sum may cancel, and the check is then right to refuse.
        assume(
            "is off by" not in str(error) or next(tensors_in(call.function(*tensors))).numel() > 1
        )
        raise

    if name != "torch":
        checks = dispatcher_of(model).layer._checks
        assert any(key[0].direction == direction and belongs(key[2], name) for key in checks)
    wide = [each.cpu().double().contiguous() for each in tensors]
    expected_outputs, expected_gradients = results(call.function, wide, backward)
    assert_close([each.cpu() for each in outputs], expected_outputs, TOLERANCES[dtype])
    if backward:
        joined = [
            torch.cat([g.cpu().flatten() for g in each]) for each in (gradients, expected_gradients)
        ]
        assert_close(*joined, TOLERANCES[dtype])
    for actual, stock in zip(outputs, results(call.function, tensors, backward)[0], strict=True):
        assert (actual.dtype, meaningful_strides(actual)) == (
            stock.dtype,
            meaningful_strides(stock),
        )
    assert all(map(torch.equal, tensors, before))


# One number's rounding, at most, as a share of the largest in its block.
ROUNDING = {"int16": 1e-4, "tf32": 1e-3, "float16": 1e-3, "bfloat16": 4e-3}
ROUNDING |= {"weights8": 4e-3, "int8": 1.2e-2, "weights4": 7e-2}


@pytest.mark.parametrize(("op", "name", "direction", "device", "isa"), list(entries(narrow=True)))
@settings(max_examples=12, phases=[Phase.generate])
@given(data=st.data())
def test_narrow_candidate_keeps_its_promise(monkeypatch, op, name, direction, device, isa, data):
    """Errors follow the sizes of a sum's terms, since a few outputs may all have cancelled."""
    if isa:
        monkeypatch.setattr(extension, "kernels", extension.kernel_sets[isa])
    torch.manual_seed(0)
    call = data.draw(calls.BY_KIND["linear"](op) if op == "linear" else calls.conv(op, name))
    styles = st.sampled_from(["contiguous", "channels_last", "strided"])
    tensors = [placed(each.to(device, torch.float32), data.draw(styles)) for each in call.tensors]
    before = [each.clone() for each in tensors]

    model = Call(lambda _, *given: call.function(*given))
    torchplan.pin(model, "*", name, op=op)
    torchplan.require(model, "*", tolerance=1e6)
    try:
        (actual,), _ = results(model, tensors, False)
    except torchplan.RuleError as error:
        assume(FAULT.search(str(error)) or "only stock" in str(error))
        raise

    assert any(key[2] == name for key in dispatcher_of(model).layer._checks)
    wide = [each.cpu().double() for each in tensors]
    terms = call.function(*(each.square() for each in wide)).max().sqrt()
    error = (actual.cpu() - call.function(*wide)).abs().max()
    assert error <= 8 * ROUNDING[name.partition(".")[0]] * terms
    (stock,), _ = results(call.function, tensors, False)
    assert (actual.dtype, meaningful_strides(actual)) == (stock.dtype, meaningful_strides(stock))
    assert all(map(torch.equal, tensors, before))
