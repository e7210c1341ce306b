"""Between our terms and cuDNN's: problems, names, numerics, and stock PyTorch's engine."""

import functools
import re
from collections.abc import Iterator

import torch

from torchplan.candidates.conv.problem import ConvProblem
from torchplan.common import accuracy
from torchplan.common.shapes import Layout
from torchplan.native.cudnn import engines, errata, gpu, library
from torchplan.native.cudnn.constants import Heuristic, Note
from torchplan.native.cudnn.engines import Config, Convolution, Facts, flags_from_old_pickle

# A transposed convolution goes from y to x.
_RESULTS: dict[str, tuple[flags_from_old_pickle, flags_from_old_pickle]] = {
    "forward": ("y", "x"),
    "grad_input": ("x", "y"),
    "grad_weight": ("w", "w"),
}
_NAME = re.compile(r"cudnn\.e([0-9]{1,6})((?:\.k[0-9]{1,6}=-?[0-9]{1,18})*)(\.cl)?")
_ALGORITHMS = {"fft": Note.FFT, "winograd": Note.WINOGRAD}
_WORDS = {
    Note.FFT: "FFT",
    Note.WINOGRAD: "Winograd",
    Note.TENSOR_CORE: "tensor cores",
    Note.REDUCED_PRECISION_REDUCTION: "sums in lower precision",
    Note.NONDETERMINISTIC: "not deterministic",
}


@functools.lru_cache(1 << 10)
def convolution_of(problem: ConvProblem, layout: Layout) -> Convolution:
    flat = problem.in_2d()
    x, y = (flat.output, flat.input) if flat.transposed else (flat.input, flat.output)
    result, steps = _RESULTS[flat.direction][flat.transposed], flat.options[:3]
    return Convolution(result, flat.dtype, layout, x, flat.weight, y, *steps)


def name_of(config: Config, layout: Layout) -> str:
    knobs = "".join(f".k{knob}={value}" for knob, value in config.knobs)
    return f"cudnn.e{config.engine}{knobs}{'.cl' * (layout == 'channels_last')}"


def parse_name(name: str) -> tuple[Config, Layout] | None:
    """None unless `name_of` would write it so: an engine has one name."""
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    knobs = {int(knob): int(value) for knob, value in re.findall(r"k(\d+)=(-?\d+)", match[2])}
    config = Config(int(match[1]), tuple(sorted(knobs.items())))
    layout: Layout = "channels_last" if match[3] else "contiguous"
    return (config, layout) if name_of(config, layout) == name else None


def allows_tf32() -> bool:
    return accuracy.float32_precision("conv", "cuda") == "tf32"


def uses_tf32(facts: Facts, dtype: str) -> bool:
    return dtype == "float32" and Note.TENSOR_CORE in facts.notes


def numerical_refusals(facts: Facts, dtype: str) -> Iterator[str]:
    """No engine computes in less precision than stock PyTorch may."""
    if Note.DOWN_CONVERT_INPUTS in facts.notes:
        yield f"rounds its {dtype} operands to a narrower type"
    elif uses_tf32(facts, dtype) and not allows_tf32():
        yield "computes in TF32, which torch.backends.cudnn has turned off"


def errata_refusals(problem: ConvProblem, config: Config, model: gpu.Model) -> Iterator[str]:
    result = _RESULTS[problem.direction][problem.transposed]
    if fault := errata.fault(result, config.engine, problem.rank, model.capability):
        yield f"PyTorch blocks it with cuDNN {library.version()} on the {model.name}: {fault}"


def words_for(facts: Facts, dtype: str) -> list[str]:
    words = _WORDS | ({Note.TENSOR_CORE: "tensor cores (TF32)"} if dtype == "float32" else {})
    noted = [word for note, word in words.items() if note in facts.notes]
    return noted + ["compiled at first use"] * facts.compiles


def stock_engines(problem: ConvProblem, model: gpu.Model) -> dict[Config, Facts]:
    """What PyTorch chooses from. It takes the first, or with cudnn.benchmark times several."""
    convolution = convolution_of(problem, problem.layout)
    repeatable = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    for mode in (Heuristic.A, Heuristic.FALLBACK):
        allowed = {
            config: facts
            for config in engines.suggestions(model, convolution, mode)
            if not (facts := engines.facts(model, convolution, config)).refusal
            and not any(numerical_refusals(facts, problem.dtype))
            and not any(errata_refusals(problem, config, model))
            and not (repeatable and Note.NONDETERMINISTIC in facts.notes)
        }
        if allowed:
            return allowed
    return {}


def algorithms(facts: Facts) -> tuple[str, ...]:
    """The families of ours whose algorithm an engine has."""
    return tuple(name for name, note in _ALGORITHMS.items() if note in facts.notes)


def _stock_may_take(problem: ConvProblem) -> list[Facts]:
    model = None if library.missing else gpu.current_model()
    allowed = [*stock_engines(problem, model).values()] if model else []
    return allowed if torch.backends.cudnn.benchmark else allowed[:1]


def stock_algorithms(problem: ConvProblem) -> tuple[str, ...]:
    """Those that stock PyTorch may get from cuDNN. If that cannot be asked, it is all of them."""
    taken = _stock_may_take(problem)
    return tuple({it for facts in taken for it in algorithms(facts)} if taken else _ALGORITHMS)


def stock_workspace(problem: ConvProblem) -> int:
    """What stock PyTorch allocates if it gives the problem to cuDNN, or 0 if that is unknown."""
    return max((facts.workspace for facts in _stock_may_take(problem)), default=0)
