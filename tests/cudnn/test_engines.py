"""What the real cuDNN lists for a device profile: names, notes, workspaces and rules."""

import pytest
import torch
from cudnn_support import (
    CASES,
    CONV_CASES,
    DIRECTIONS,
    able,
    conv_problem,
    engines_for,
    needs_cudnn,
    problems_of,
)

from torchplan.candidates import candidates_for, is_known
from torchplan.candidates.conv import cudnn_limits
from torchplan.native.cudnn import engines, gpu, profiles
from torchplan.native.cudnn.constants import Heuristic, Note
from torchplan.native.cudnn.engines import Config
from torchplan.nouns.rules import Rules
from torchplan.planning.constraints import Constraints

pytestmark = [needs_cudnn, pytest.mark.usefixtures("h100")]


def allowed(problem, **rules):
    trials = (Constraints(Rules(**rules)).screen(each, problem) for each in engines_for(problem))
    return [trial for trial in trials if trial.status == "ok"]


def test_the_form_of_a_name():
    config = Config(38, ((2, 4), (13, 0), (17, -1)))
    assert cudnn_limits.name_of(config, "contiguous") == "cudnn.e38.k2=4.k13=0.k17=-1"
    assert cudnn_limits.parse_name("cudnn.e38.k2=4.k13=0.k17=-1.cl") == (config, "channels_last")
    assert is_known("cudnn.e0") and is_known("cudnn.e38.k2=4.cl", "conv_transpose3d")
    assert not is_known("cudnn.e0", "linear")


@pytest.mark.parametrize(
    "name",
    ["e", "e-1", "e01", "e1.k2", "e1.k3=0.k2=0", "e1.k2=0.k2=0", "e1.cl.k2=0", "e1.k2=-0", "e1\n"],
)
def test_any_other_spelling_is_unknown(name):
    assert not is_known(f"cudnn.{name}")


@pytest.mark.parametrize("case", CONV_CASES)
def test_each_engine_of_a_reported_case_comes_back_from_its_name(case, h100, no_search):
    def story(engine, problem):
        return engine.name, engine.workspace(problem), engine.notes(problem)

    problems = problems_of(CASES[case])
    assert len(problems) == (3 if CASES[case].training else 1)
    for problem in problems:
        listed = [story(each, problem) for each in able(problem)]
        assert len(listed) == len({name for name, *_ in listed}) > 1
        with no_search():
            for name, *facts in listed:
                (engine,) = candidates_for(problem, name)
                assert story(engine, problem) == (name, *facts)


@pytest.mark.parametrize("case", CONV_CASES)
def test_a_reported_case_can_run_deterministically_with_no_workspace(case):
    for problem in problems_of(CASES[case]):
        trials = allowed(problem, deterministic=True, max_workspace=0)
        assert trials and all(it.workspace == 0 and it.deterministic for it in trials)
        assert len(trials) < len(allowed(problem))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_an_execution_plan_takes_the_workspace_that_was_declared(direction, h100):
    problem = conv_problem(direction)
    convolution = cudnn_limits.convolution_of(problem, "contiguous")
    ours = [each for each in able(problem) if each.layout == "contiguous"]
    plans = [engines.execution_plan(gpu.target_for(h100), convolution, it.config) for it in ours]
    assert [plan.workspace for plan in plans] == [each.workspace(problem) for each in ours]
    assert len({plan.workspace for plan in plans}) > 2


def test_the_other_layout_is_charged_for_its_copies():
    plain, last = conv_problem(), conv_problem(layout="channels_last")
    (engine,) = candidates_for(plain, "cudnn.e0.cl")
    assert engine.workspace(last) == 0
    assert engine.workspace(plain) == 4 * (2 * 32 * 64 * 56 * 56 + 64 * 64 * 3 * 3)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_list_starts_with_the_heuristics_and_goes_past_them(direction, h100):
    problem = conv_problem(direction)
    convolution = cudnn_limits.convolution_of(problem, "contiguous")
    suggested = {mode: engines.suggestions(h100, convolution, mode) for mode in Heuristic}
    listed = [each.config for each in able(problem) if each.layout == "contiguous"]
    assert listed[0] == suggested[Heuristic.A][0] and any(each.knobs for each in listed[:3])
    assert {it.engine for it in listed} > {it.engine for each in suggested.values() for it in each}
    assert any(each.name.endswith(".cl") for each in able(problem))


def test_a_race_takes_the_leaders_and_every_engine_but_not_every_knob():
    problem = conv_problem(dtype="float16", layout="channels_last")
    listed = able(problem)
    raced = [each for each in listed if not each.hopeless(problem, problem.layout)]
    assert raced[:10] and [it.name for it in raced[:10]] == [it.name for it in listed[:10]]
    assert {(it.config.engine, it.layout) for it in raced} == {
        (it.config.engine, it.layout) for it in listed
    }
    assert len(raced) < len(listed) * 2 / 3


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_tensor_cores_follow_the_tf32_setting_in_float32_alone(direction, tf32):
    def on_tensor_cores(dtype):
        problem = conv_problem(direction, dtype=dtype)
        return [it.name for it in able(problem) if Note.TENSOR_CORE in it.facts(problem).notes]

    assert on_tensor_cores("float16") and on_tensor_cores("bfloat16")
    assert able(conv_problem(direction)) and not on_tensor_cores("float32")
    tf32(True)
    name = on_tensor_cores("float32")[0]
    (engine,) = candidates_for(conv_problem(direction), name)
    assert "tensor cores (TF32)" in engine.notes(conv_problem(direction))
    tf32(False)
    assert "computes in TF32" in next(engine.refusals(conv_problem(direction)))


def test_an_engine_that_rounds_its_operands_never_runs(h100):
    problem = conv_problem()
    convolution = cudnn_limits.convolution_of(problem, "contiguous")
    rounding = [
        cudnn_limits.name_of(config, "contiguous")
        for config in engines.configs(h100, convolution)
        if Note.DOWN_CONVERT_INPUTS in engines.facts(h100, convolution, config).notes
    ]
    assert rounding and not {each.name for each in engines_for(problem)} & set(rounding)
    (engine,) = candidates_for(problem, rounding[0])
    assert list(engine.refusals(problem)) == ["rounds its float32 operands to a narrower type"]


def test_determinism_is_each_engines_own_and_follows_torchs_flag(monkeypatch):
    problem = conv_problem("grad_weight")
    racy = {it.name for it in able(problem) if "not deterministic" in it.notes(problem)}
    everything = {trial.name for trial in allowed(problem)}
    assert racy and {it.name for it in allowed(problem, deterministic=True)} == everything - racy
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert {trial.name for trial in allowed(problem)} == everything - racy


def test_an_algorithm_stands_for_its_engines():
    problem = conv_problem()
    with gpu.pretending(profiles.load("a100")):
        members = candidates_for(problem, "cudnn.winograd")
        assert members and all("Winograd" in each.notes(problem) for each in members)
        left = {trial.name for trial in allowed(problem, exclude=("cudnn.winograd",))}
        assert left == {it.name for it in able(problem)} - {it.name for it in members}
        (absent,) = candidates_for(strided := conv_problem(stride=(2, 2)), "cudnn.fft")
        assert "has no such engine on the A100" in absent.refusals(strided)[0]


@pytest.mark.parametrize("name", ["cudnn.e9999", "cudnn.e0.k2=1", "cudnn.e28.k2=99999999999"])
def test_an_engine_that_cudnn_refuses_says_so(name):
    (engine,) = candidates_for(conv_problem(), name)
    trial = Constraints().screen(engine, conv_problem())
    assert (trial.name, trial.status) == (name, "unsupported")
    assert "refuses it on the H100" in trial.reasons[0]


def test_cudnn_checks_our_shapes(h100):
    convolution = cudnn_limits.convolution_of(conv_problem(), "contiguous")
    assert not engines.facts(h100, convolution, Config(0)).refusal
    assert engines.facts(h100, convolution._replace(y=(32, 64, 55, 56)), Config(0)).refusal


def test_stocks_workspace_is_that_of_its_engine_or_with_benchmark_the_largest(monkeypatch):
    problem = conv_problem()
    assert cudnn_limits.stock_workspace(problem) == able(problem)[0].workspace(problem) > 0
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    needs = [
        facts.workspace
        for facts in cudnn_limits.stock_engines(problem, gpu.current_model()).values()
    ]
    assert cudnn_limits.stock_workspace(problem) == max(needs) > min(needs)


def test_with_cudnn_off_or_on_the_cpu_one_member_says_why(monkeypatch):
    (member,) = engines_for(conv_problem(device="cpu"))
    assert (member.name, *member.refusals(None)) == ("cudnn", "needs device cuda, got cpu")
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    (member,) = candidates_for(conv_problem(), "cudnn.e0")
    assert "turned off" in member.refusals(None)[0]
