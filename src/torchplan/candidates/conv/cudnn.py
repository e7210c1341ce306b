"""cuDNN's engines: a candidate for each configuration, in each layout."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from torchplan.candidates import libraries
from torchplan.candidates.conv import cudnn_limits, cudnn_operators, stock
from torchplan.candidates.conv.problem import PLAIN, TRANSPOSED, ConvCandidate, ConvProblem
from torchplan.common.shapes import Layout
from torchplan.errors import FallbackWarning
from torchplan.native.cudnn import engines, gpu, library
from torchplan.native.cudnn.constants import Heuristic, Note
from torchplan.native.cudnn.engines import ROLES, Config, Facts
from torchplan.native.cudnn.launch import Launcher
from torchplan.native.layout import layouts_differ
from torchplan.nouns.candidate import Kernel

FAMILY = "cudnn"
_ALGORITHMS = {"cudnn.fft": Note.FFT, "cudnn.winograd": Note.WINOGRAD}
_OPERATORS = {each.name: each for each in cudnn_operators.VARIANTS}

# How far down the heuristic's list a race goes. cudnn.benchmark stops at 10.
_LEADERS = 12
_LEADERS_AFTER_A_COPY = 4


class _Cudnn(ConvCandidate):
    ops = PLAIN + TRANSPOSED
    directions = ("forward", "grad_input", "grad_weight")


class Engine(_Cudnn):
    def __init__(self, model: gpu.Model, config: Config, layout: Layout) -> None:
        self.name = cudnn_limits.name_of(config, layout)
        self.config, self.layout, self._model = config, layout, model
        self.algorithms: list[str] = []  # those of _ALGORITHMS that it is listed under
        self.doubt = ""

    def answers_to(self, name: str) -> bool:
        """Not to the start of its name, which is that of another engine."""
        return name in (self.name, FAMILY, *self.algorithms)

    def facts(self, problem: ConvProblem) -> Facts:
        return engines.facts(
            self._model, cudnn_limits.convolution_of(problem, self.layout), self.config
        )

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        yield from cudnn_limits.errata_refusals(problem, self.config, self._model)
        facts = self.facts(problem)
        if facts.refusal:
            yield f"cuDNN {library.version()} refuses it on the {self._model.name}: {facts.refusal}"
        yield from cudnn_limits.numerical_refusals(facts, problem.dtype)

    def notes(self, problem: ConvProblem) -> list[str]:
        return cudnn_limits.words_for(self.facts(problem), problem.dtype)

    def uses(self, problem: ConvProblem) -> tuple[str, ...]:
        return self.name, *cudnn_limits.algorithms(self.facts(problem))

    def hopeless(self, problem: ConvProblem, arriving: Layout) -> str:
        return self.doubt

    def workspace(self, problem: ConvProblem) -> int:
        shapes = (problem.input, problem.weight, problem.output)
        copies = filter(layouts_differ, shapes) if self.layout != problem.layout else ()
        return self.facts(problem).workspace + problem.bytes_of(*copies)

    def is_deterministic(self, problem: ConvProblem) -> bool:
        return Note.NONDETERMINISTIC not in self.facts(problem).notes

    def prepare(self, problem: ConvProblem, layout: Layout) -> Kernel:
        facts, convolution = self.facts(problem), cudnn_limits.convolution_of(problem, self.layout)
        launch = Launcher(convolution, self.config, facts.workspace, one_row=problem.rank == 1)
        target = gpu.target_for(self._model)
        with target:  # now, so that compiling does not count as a slow first run
            launch.plan_on(target)
        at = _positions(problem)
        first, second = (at[role] for role in ROLES if role != convolution.result)
        bias_shape = (-1, *[1] * problem.rank) if problem.direction == "forward" else None
        rounds = cudnn_limits.uses_tf32(facts, problem.dtype)

        def run(*operands: Any) -> Tensor:
            if rounds and not cudnn_limits.allows_tf32():
                return self._without_tf32(problem, operands)
            result = launch(operands[first], operands[second])
            if bias_shape and operands[2] is not None:
                result.add_(operands[2].view(bias_shape))
            return result

        return Kernel(run)

    def _without_tf32(self, problem: ConvProblem, operands: tuple[Any, ...]) -> Tensor:
        message = (
            f"TF32 was turned off after {self.name} was chosen for {problem}, so stock PyTorch "
            "runs it. Tune again to settle it."
        )
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return stock.Stock().run(problem, *operands)


def _positions(problem: ConvProblem) -> dict[str, int]:
    """Which operand has each of cuDNN's roles. That of the result is not read."""
    source, sink = "yx" if problem.transposed else "xy"
    return {source: 0, "w": 1} if problem.direction == "forward" else {sink: 0, "w": 1, source: 2}


class _Absent(_Cudnn):
    """Says why a name stands for no engine."""

    def __init__(self, name: str, *reasons: str) -> None:
        self.name, self._reasons = name, reasons

    def refusals(self, problem: ConvProblem) -> Sequence[str]:
        return self._reasons


class Family(_Cudnn):
    name = FAMILY

    def answers_to(self, name: str) -> bool:
        return (
            name in (FAMILY, *_ALGORITHMS, *_OPERATORS) or cudnn_limits.parse_name(name) is not None
        )

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        return libraries.cudnn_refusals(problem)

    def members(self, problem: ConvProblem, name: str = "") -> Sequence[ConvCandidate]:
        name = name or FAMILY
        if name in _OPERATORS:
            return [_OPERATORS[name]]
        if refusals := list(self.refusals(problem)):
            return [_Absent(name, *refusals)]
        if library.missing:
            return cudnn_operators.VARIANTS if name == FAMILY else [_Absent(name, library.missing)]
        model = gpu.current_model()
        if model is None:
            return [_Absent(name, libraries.NO_GPU)]
        if named := cudnn_limits.parse_name(name):
            return [Engine(model, *named)]
        other: Layout = "channels_last" if problem.layout == "contiguous" else "contiguous"
        try:
            listed = [*_listed(model, problem, problem.layout), *_listed(model, problem, other)]
        except library.CudnnError as error:
            return [_Absent(name, f"cuDNN {library.version()} refuses the problem: {error}")]
        return [each for each in listed if each.answers_to(name)] or [
            _Absent(name, f"cuDNN {library.version()} has no such engine on the {model.name}")
        ]


def _listed(model: gpu.Model, problem: ConvProblem, layout: Layout) -> list[Engine]:
    """In the heuristic's order, without those that no setting allows."""
    convolution, listed = cudnn_limits.convolution_of(problem, layout), []
    for config in engines.configs(model, convolution):
        notes = engines.facts(model, convolution, config).notes
        if Note.DOWN_CONVERT_INPUTS not in notes:
            engine = Engine(model, config, layout)
            engine.algorithms = [name for name, note in _ALGORITHMS.items() if note in notes]
            listed.append(engine)
    _cast_doubts(problem, listed, engines.suggestions(model, convolution, Heuristic.A))
    return listed


def _cast_doubts(problem: ConvProblem, listed: list[Engine], suggested: Sequence[Config]) -> None:
    """A race takes the heuristic's leaders, and each other engine's best and default knobs."""
    seen: set[int] = set()
    for place, engine in enumerate(each for each in listed if not any(each.refusals(problem))):
        config, copies = engine.config, engine.layout != problem.layout
        stands_for_engine = config.engine not in seen or not (config.knobs or copies)
        seen.add(config.engine)
        if config not in suggested and engine.facts(problem).compiles:
            engine.doubt = "it has to be compiled, and cuDNN does not suggest it"
        elif place >= (_LEADERS_AFTER_A_COPY if copies else _LEADERS) and not stands_for_engine:
            engine.doubt = "cuDNN expects other knobs of this engine to be faster"


CANDIDATES = [Family()]
