"""What a package's programs do with damage. `make fuzz-loaders` goes on from here."""

import math
import random

import pytest
import torch
from bundles import bundled_calls, varied_calls
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, conv, image
from torch import nn

import torchplan
from torchplan.compiling import schemas
from torchplan.graph.words import Formulas, text_of
from torchplan.native import extension

pytestmark = pytest.mark.native


def words_in(bundle):
    return bundle.numpy().tobytes().partition(b"\0")[0].decode().split()


def with_words(bundle, words):
    old, text = bundle.numpy().tobytes(), " ".join(words).encode()
    floats = old[(old.index(b"\0") // 64 + 1) * 64 :]
    padded = text.ljust((len(text) // 64 + 1) * 64, b"\0")
    return torch.frombuffer(bytearray(padded + floats), dtype=torch.uint8).clone()


@pytest.fixture(scope="module")
def call():
    (only,) = bundled_calls(nn.Sequential(conv(), nn.ReLU(), conv()), image())
    return only


def test_words_that_were_changed_run_or_are_refused():
    chance, outcomes = random.Random(0), set()
    for *arguments, bundle in varied_calls():
        words = words_in(bundle)
        assert_close(
            schemas.program(*arguments, with_words(bundle, words)),
            schemas.program(*arguments, bundle),
        )
        for _ in range(400):
            changed = words.copy()
            changed[chance.randrange(len(words))] = chance.choice(
                [*words[:50], "-1", "0", "99999", "$77"]
            )
            try:
                outcomes.add(len(schemas.program(*arguments, with_words(bundle, changed))))
            except (torchplan.Error, IndexError) as error:
                outcomes.add(str(error).split(": ")[-1].partition(".")[0])
    assert {1, "an operand does not fit in its buffer", "a size is unknown"} <= outcomes


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda it: it[:100].clone(), "cut short"),
        (lambda it: it[:-64].clone(), "out of its range"),
        (lambda it: with_words(it, [words_in(it)[0], "2"]), "later torchplan"),
        (
            lambda it: with_words(it, [w.replace("direct", "depthwise") for w in words_in(it)]),
            "needs groups 8",
        ),
        (lambda it: with_words(it, [w.replace("direct", "fft") for w in words_in(it)]), "unknown"),
    ],
)
def test_damage_is_named(call, spoil, cause):
    with pytest.raises(torchplan.PlanError, match=cause):
        schemas.program(*call[:3], spoil(call[3]))


def test_a_program_takes_only_its_own_inputs_and_results(call):
    (x,), numbers, results, bundle = call
    for wrong in ([x[:1]], results), ([x.double()], results), ([x, x], results), ([x], results[:5]):
        with pytest.raises(torchplan.PlanError, match="cannot run"):
            schemas.program(wrong[0], numbers, wrong[1], bundle)


def test_a_kernel_that_the_processor_lacks_gives_way_to_a_more_precise_one():
    ours = bundled_calls(nn.Sequential(conv(), conv()), image(), **{"0": "int8.gemm"})[0]
    expected = schemas.program(
        *ours[:3], with_words(ours[3], [w.replace("int8", "direct") for w in words_in(ours[3])])
    )
    for name in ("int8_vnni", "bfloat16", "int16_vnni"):
        bundle = with_words(ours[3], [w.replace("int8", name) for w in words_in(ours[3])])
        assert_close(
            schemas.program(*ours[:3], bundle),
            expected,
            0.1 if extension.has(name.split("_")[-1]) else 1e-3,
        )


EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b", "3", "-7", "0.5", "1.5"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [f"({{}} {it} {{}})" for it in ("+", "-", "*", "<", "<=", ">", ">=", "==", "!=")]
            + [
                "({} // 4)",
                "({} % 5)",
                "({} % -3)",
                "(not {})",
                "(-{})",
                "max({}, {})",
                "min({}, {}, 2)",
            ]
            + ["math.floor({} / 3)", "math.ceil({} / 3)", "math.trunc(float({}))", "(1 < {} < {})"]
            + ["({} > 1 and {} > 1)", "({} > 1 or {} > 1)"]
        ),
        inner,
        inner,
    ),
    max_leaves=6,
)


@given(EXPRESSIONS, st.integers(1, 99), st.integers(1, 99))
def test_formulas_compute_what_python_does(expression, a, b):
    words = extension.core.Words(Formulas(["a", "b"]).text([expression]))
    assert words.evaluate([a, b]) == [eval(expression, {"math": math, "a": a, "b": b})]


@given(st.floats(allow_nan=False))
def test_real_numbers_survive_as_words(number):
    assert extension.core.Words(text_of(([], [number]))).evaluate([]) == [number]
