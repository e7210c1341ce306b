"""The engines that cuDNN has for a convolution, and what it says of each. Nothing here launches."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torchplan.common.shapes import Layout, Shape
from torchplan.native.cudnn import gpu
from torchplan.native.cudnn.constants import (
    DATA_TYPES,
    Attr,
    Behavior,
    Heuristic,
    Kind,
    Option,
    Type,
    compute_type,
)
from torchplan.native.cudnn.descriptor import Descriptor, integers, parts
from torchplan.native.cudnn.library import CudnnError
from torchplan.native.layout import strides_of

ALIGNMENT = 16  # bytes, promised of every tensor; tensor cores need that much

# The filter w slides over x to give y. Any two of them, or their gradients, give the third.
flags_from_old_pickle = Literal["x", "w", "y"]
ROLES: tuple[flags_from_old_pickle, ...] = ("x", "w", "y")
UIDS = dict(zip(ROLES, (1, 2, 3), strict=True))

# By the role of the result: the kind, its attributes' prefix, and what it calls w, x and y.
_OPERATIONS = {
    "y": (Kind.OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, "FORWARD", ("W", "X", "Y")),
    "x": (Kind.OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, "BWD_DATA", ("W", "DX", "DY")),
    "w": (Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR, "BWD_FILTER", ("DW", "X", "DY")),
}
_MOST_NOTES = 32
_MOST_KNOBS = 16  # of one engine. Asked how many there are, cuDNN answers 0.


class Convolution(NamedTuple):
    """A problem as cuDNN sees it: dense, 2-D or 3-D. The groups follow from the channels."""

    result: flags_from_old_pickle
    dtype: str
    layout: Layout
    x: Shape
    w: Shape
    y: Shape
    stride: Shape
    padding: Shape
    dilation: Shape


class Config(NamedTuple):
    """An engine and how it is set. Indices mean something else in each direction."""

    engine: int
    knobs: tuple[tuple[int, int], ...] = ()  # type and value, by rising type


class Facts(NamedTuple):
    refusal: str = ""
    workspace: int = 0
    notes: frozenset[int] = frozenset()
    compiles: bool = False  # its kernel is compiled when a plan is made


def _tensor(convolution: Convolution, role: flags_from_old_pickle) -> Descriptor:
    shape = getattr(convolution, role)
    return Descriptor(
        Kind.TENSOR_DESCRIPTOR,
        (Attr.TENSOR_DATA_TYPE, Type.DATA_TYPE, [DATA_TYPES[convolution.dtype]]),
        integers(Attr.TENSOR_DIMENSIONS, *shape),
        integers(Attr.TENSOR_STRIDES, *strides_of(shape, convolution.layout)),
        integers(Attr.TENSOR_UNIQUE_ID, UIDS[role]),
        integers(Attr.TENSOR_BYTE_ALIGNMENT, ALIGNMENT),
    )


def _steps(convolution: Convolution) -> Descriptor:
    return Descriptor(
        Kind.CONVOLUTION_DESCRIPTOR,
        (Attr.CONVOLUTION_COMP_TYPE, Type.DATA_TYPE, [compute_type(convolution.dtype)]),
        (Attr.CONVOLUTION_CONV_MODE, Type.CONVOLUTION_MODE, [Option.CROSS_CORRELATION]),
        integers(Attr.CONVOLUTION_SPATIAL_DIMS, len(convolution.stride)),
        integers(Attr.CONVOLUTION_FILTER_STRIDES, *convolution.stride),
        integers(Attr.CONVOLUTION_PRE_PADDINGS, *convolution.padding),
        integers(Attr.CONVOLUTION_POST_PADDINGS, *convolution.padding),
        integers(Attr.CONVOLUTION_DILATIONS, *convolution.dilation),
    )


@functools.lru_cache(64)
def _graph(target: gpu.Target, convolution: Convolution) -> Descriptor:
    kind, prefix, tensors = _OPERATIONS[convolution.result]
    names = ("ALPHA", "BETA", "CONV_DESC", *tensors)
    alpha, beta, steps, w, x, y = (Attr[f"OPERATION_CONVOLUTION_{prefix}_{n}"] for n in names)
    scalar = Type.DOUBLE if convolution.dtype == "float64" else Type.FLOAT
    operation = Descriptor(
        kind,
        (alpha, scalar, [1.0]),
        (beta, scalar, [0.0]),
        parts(steps, _steps(convolution)),
        parts(w, _tensor(convolution, "w")),
        parts(x, _tensor(convolution, "x")),
        parts(y, _tensor(convolution, "y")),
    )
    operations = parts(Attr.OPERATIONGRAPH_OPS, operation)
    return target.descriptor(Kind.OPERATIONGRAPH_DESCRIPTOR, operations)


def _configure(
    target: gpu.Target, convolution: Convolution, config: Config
) -> tuple[Descriptor, Descriptor]:
    """The engine, and the engine with its knobs set."""
    engine = target.descriptor(
        Kind.ENGINE_DESCRIPTOR,
        parts(Attr.ENGINE_OPERATION_GRAPH, _graph(target, convolution)),
        integers(Attr.ENGINE_GLOBAL_INDEX, config.engine),
    )
    choices = [
        Descriptor(
            Kind.KNOB_CHOICE_DESCRIPTOR,
            (Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE, [knob]),
            integers(Attr.KNOB_CHOICE_KNOB_VALUE, value),
        )
        for knob, value in config.knobs
    ]
    settings = parts(Attr.ENGINECFG_ENGINE, engine), parts(Attr.ENGINECFG_KNOB_CHOICES, *choices)
    return engine, Descriptor(Kind.ENGINECFG_DESCRIPTOR, *settings)


def _read_config(configured: Descriptor) -> Config:
    (engine,) = configured.children(Attr.ENGINECFG_ENGINE, Kind.ENGINE_DESCRIPTOR, 1)
    choices = configured.children(
        Attr.ENGINECFG_KNOB_CHOICES, Kind.KNOB_CHOICE_DESCRIPTOR, _MOST_KNOBS
    )
    types = (each.number(Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE) for each in choices)
    values = (each.number(Attr.KNOB_CHOICE_KNOB_VALUE) for each in choices)
    knobs = zip(types, values, strict=True)
    return Config(engine.number(Attr.ENGINE_GLOBAL_INDEX), tuple(sorted(knobs)))


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except CudnnError as error:
        if error.is_short_of_memory:
            raise


@functools.lru_cache(1 << 16)
def facts(model: gpu.Model, convolution: Convolution, config: Config) -> Facts:
    """From the engine's index and knobs alone, with no search."""
    target = gpu.target_for(model)
    try:
        with target:
            engine, configured = _configure(target, convolution, config)
            notes = engine.values(Attr.ENGINE_NUMERICAL_NOTE, Type.NUMERICAL_NOTE, _MOST_NOTES)
            behavior = engine.values(Attr.ENGINE_BEHAVIOR_NOTE, Type.BEHAVIOR_NOTE, _MOST_NOTES)
            workspace = configured.number(Attr.ENGINECFG_WORKSPACE_SIZE)
    except CudnnError as error:
        if error.is_short_of_memory:  # which may pass, and so must not be remembered
            raise
        return Facts(refusal=str(error))
    return Facts("", workspace, frozenset(notes), Behavior.RUNTIME_COMPILATION in behavior)


@functools.lru_cache(1 << 12)
def suggestions(model: gpu.Model, convolution: Convolution, mode: Heuristic) -> tuple[Config, ...]:
    """A heuristic's list, with what it expects to be fastest first."""
    target = gpu.target_for(model)
    with _if_supported(), target:
        heuristic = target.descriptor(
            Kind.ENGINEHEUR_DESCRIPTOR,
            parts(Attr.ENGINEHEUR_OPERATION_GRAPH, _graph(target, convolution)),
            (Attr.ENGINEHEUR_MODE, Type.HEUR_MODE, [mode]),
        )
        results = heuristic.children(Attr.ENGINEHEUR_RESULTS, Kind.ENGINECFG_DESCRIPTOR)
        return tuple(dict.fromkeys(map(_read_config, results)))
    return ()


@functools.lru_cache(1 << 10)
def configs(model: gpu.Model, convolution: Convolution) -> tuple[Config, ...]:
    """What any heuristic suggests, then every engine with its default knobs, if cuDNN takes it.

    Raises CudnnError if it does not take the convolution at all.
    """
    target = gpu.target_for(model)
    with target:
        count = _graph(target, convolution).number(Attr.OPERATIONGRAPH_ENGINE_GLOBAL_COUNT)
    modes = (Heuristic.A, Heuristic.B, Heuristic.FALLBACK)
    suggested = [config for mode in modes for config in suggestions(model, convolution, mode)]
    every = dict.fromkeys([*suggested, *map(Config, range(count))])
    return tuple(config for config in every if not facts(model, convolution, config).refusal)


class ExecutionPlan(NamedTuple):
    descriptor: Descriptor
    workspace: int


@functools.lru_cache(1 << 10)
def execution_plan(target: gpu.Target, convolution: Convolution, config: Config) -> ExecutionPlan:
    """Call it inside `with target`. It may compile a kernel."""
    _, configured = _configure(target, convolution, config)
    plan = target.descriptor(
        Kind.EXECUTION_PLAN_DESCRIPTOR, parts(Attr.EXECUTION_PLAN_ENGINE_CONFIG, configured)
    )
    return ExecutionPlan(plan, plan.number(Attr.EXECUTION_PLAN_WORKSPACE_SIZE))
