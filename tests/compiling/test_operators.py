"""The operators keep torch.library's contract, and compute what stock PyTorch does."""

import json

import pytest
import torch
import torch.nn.functional as F
from bundles import bundled_calls
from support import assert_close, image, small_cnn

import torchplan
from torchplan.candidates import OPERATIONS
from torchplan.compiling import axes, schemas
from torchplan.nouns.rules import DEFAULT_TOLERANCE

CONV = {"op": "conv2d", "options": [[1, 1], [1, 1], [1, 1], 1]}
WINDOWS = {"kernel": [2, 2], "stride": [2, 2], "padding": [0, 0], "dilation": [1, 1]}
POOL = WINDOWS | {"ceil_mode": False, "count_include_pad": True, "divisor": None, "size": []}
NORM = {"vectors": ["mean", "variance", "weight", "bias"], "epsilon": 1e-5}
FIXED = {"format": 1, "sizes": [2, 8, 12, 12], "strides": [1152, 144, 12, 1]}
FIXED |= {"dtype": "float32", "device": "cpu"}


def call(fields, candidate, **more):
    return json.dumps(fields | {"candidate": candidate} | more)


def tracked(*shape, dtype=None):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def pooling(op):
    return {"op": op, "options": POOL | {"indices": False}}


def conv_operands():
    return tracked(2, 8, 12, 12), tracked(8, 8, 3, 3), tracked(8)


def chain_arguments(candidate):
    stage = {"norms": [NORM], "activation": "relu"}
    vectors = [torch.rand(size) + 0.5 for size in [8] * 4 + [6] * 4]
    text = call(CONV, candidate, held=True, before=stage, after=stage)
    tensors = [image(5), image(3), *vectors]
    return tensors, torch.randn(6, 8, 3, 3), torch.randn(6), image(6), None, text


def norm_arguments():
    roles = ["tracked"] * 3 + ["updated"] * 2 + [0.1, 1e-5]
    text = call({"op": "batch_norm", "options": [True]}, "aten.channels_last", operands=roles)
    return (
        [tracked(2, 8, 5, 5), tracked(8), tracked(8), torch.zeros(8), torch.ones(8)],
        None,
        None,
        text,
    )


def gradient_arguments(direction, sizes):
    x, weight, _ = conv_operands()
    return (
        tracked(2, 8, 12, 12),
        weight,
        x,
        sizes,
        None,
        call(CONV, "winograd", direction=direction),
    )


CASES = {
    "conv": lambda: (schemas.forward, (*conv_operands(), None, call(CONV, "winograd"))),
    "linear": lambda: (
        schemas.forward,
        (tracked(2, 5, 8), tracked(6, 8), None, None, call({"op": "linear"}, "gemm")),
    ),
    "pool": lambda: (
        schemas.forward,
        (tracked(2, 4, 6, 6), None, None, None, call(pooling("max_pool2d"), "aten", indices=True)),
    ),
    "grad_input": lambda: (schemas.gradient, gradient_arguments("grad_input", [2, 8, 12, 12])),
    "grad_weight": lambda: (schemas.gradient, gradient_arguments("grad_weight", [8, 8, 3, 3])),
    "joint": lambda: (schemas.joint, norm_arguments()),
    "joint_gradient": lambda: (
        schemas.joint_gradient,
        ([image(8, 5)], [each.detach() for each in norm_arguments()[0]], *norm_arguments()[1:]),
    ),
    "chain": lambda: (schemas.chain, chain_arguments("winograd")),
    "admit": lambda: (schemas.admit, (image(), json.dumps(FIXED))),
    "admit.all": lambda: (schemas.admit_all, ([image()], axes.inputs_of([image()]).text())),
    "program": lambda: (schemas.program, bundled_calls(small_cnn(), image())[0]),
}


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name):
    results = torch.library.opcheck(*CASES[name]())
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("candidate", OPERATIONS["conv2d"].candidates, ids=lambda it: it.name)
def test_every_convolution_is_an_operator(candidate):
    operands, text = conv_operands(), call(CONV, candidate.name)
    problem = OPERATIONS["conv2d"].problem(operands, ((1, 1), (1, 1), (1, 1), 1))
    if any(candidate.refusals(problem)):
        with pytest.raises(torchplan.RuleError, match="cannot run"):
            schemas.forward(*operands, None, text)
        return
    results = (schemas.forward(*operands, None, text)[0], F.conv2d(*operands, padding=1))
    pairs = [(it, torch.autograd.grad(it.square().sum(), operands)) for it in results]
    assert_close(*pairs, DEFAULT_TOLERANCE[candidate.lowers_to or "float32"])


def test_second_derivatives():
    wide = torch.float64
    operands = (tracked(1, 2, 4, 4, dtype=wide), tracked(2, 2, 3, 3, dtype=wide))
    text = call(CONV, "aten.im2col")
    assert torch.autograd.gradgradcheck(
        lambda x, w: schemas.forward(x, w, None, None, text)[0], operands
    )
    for op in ("max_pool2d", "avg_pool2d"):
        text = call(pooling(op), "aten.channels_last", indices="max" in op)
        assert torch.autograd.gradgradcheck(
            lambda x, text=text: schemas.forward(x, None, None, None, text)[0], operands[:1]
        )


@pytest.mark.parametrize("candidate", ["winograd", "direct", "onednn.prepacked", "torch"])
def test_a_chain_is_its_calls_in_order(candidate):
    arguments = (one, other, *vectors), weight, bias, residual, _, _ = chain_arguments(candidate)
    x = F.relu(F.batch_norm(torch.cat([one, other], 1), *vectors[:4]))
    expected = F.relu(F.batch_norm(F.conv2d(x, weight, bias, padding=1), *vectors[4:]) + residual)
    assert_close(schemas.chain(*arguments), expected)


@pytest.mark.parametrize("candidate", ["winograd", "direct", "torch"])
@pytest.mark.parametrize(
    "disguise",
    [
        lambda tensor: torch.stack([tensor, -tensor], -1)[..., 0],
        lambda tensor: (-tensor)._neg_view(),
        lambda tensor: tensor.contiguous(),
    ],
    ids=["gaps", "negative view", "contiguous"],
)
def test_a_chain_reads_each_operand_however_it_lies(candidate, disguise):
    tensors, *others, layer, text = chain_arguments(candidate)
    operands = [*tensors, *others]
    expected = schemas.chain(tensors, *others, layer, text)
    for at, operand in enumerate(operands):
        *tensors, weight, bias, residual = *operands[:at], disguise(operand), *operands[at + 1 :]
        assert_close(schemas.chain(tensors, weight, bias, residual, layer, text), expected)


def test_a_named_call_repacks_a_weight_that_has_changed():
    x, weight, text = image(), torch.randn(8, 8, 3, 3), call(CONV, "winograd")
    for change in (lambda: None, weight.neg_, weight.data.exp_, lambda: weight.set_(weight + 1)):
        change()
        assert_close(
            schemas.chain([x], weight, None, None, None, text), F.conv2d(x, weight, padding=1)
        )


@pytest.mark.parametrize(
    ("position", "wrong"),
    [
        (0, lambda tensors: tensors[:5]),
        (0, lambda tensors: [*tensors[:-1], torch.ones(2)]),
        (0, lambda tensors: [image(5, 7), *tensors[1:]]),
        (3, lambda residual: residual[:1]),
        (5, lambda text: text[:-9]),
        (5, lambda text: text.replace("conv2d", "conv9d")),
    ],
)
def test_a_chain_refuses_operands_that_do_not_fit(position, wrong):
    arguments = list(chain_arguments("direct"))
    arguments[position] = wrong(arguments[position])
    with pytest.raises(torchplan.UsageError):
        schemas.chain(*arguments)
