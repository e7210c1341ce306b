"""The torch calls that spell each of the executor's operations.

A reader has its call's own signature, with a Value for each tensor. It gives an operation, or None
for arguments that the executor does not take; the call then stays a torch call.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torchplan.graph import composites
from torchplan.graph.facts import facts_of
from torchplan.graph.functions import FUNCTIONS
from torchplan.graph.ops import (
    ADD,
    DIVIDE,
    MULTIPLY,
    SUBTRACT,
    Activate,
    Affine,
    Arithmetic,
    Attend,
    BatchNorm,
    Cat,
    Dropout,
    Function,
    Join,
    LayerNorm,
    Lookup,
    Mean,
    Op,
    Pad,
    Planned,
    Reshape,
    Resize,
    Rotate,
    Select,
    Shuffle,
    Value,
)
from torchplan.graph.sizes import Size, fixed
from torchplan.native import pointwise, private
from torchplan.native.pointwise import ACTIVATIONS, ROUNDINGS, Activation

Reader = Callable[..., Op | None]
_READERS: dict[Any, Reader] = {}
_SPACES = (torch, F, private.built_in_functional, operator)
_MOST_AXES = 6  # csrc/core.h's
_SHORT_AXIS = 8  # below which torch is faster, with its vectors across the other axes


_ANY_SIZES: set[Reader] = set()  # these take a Size for an int


@functools.cache
def spellings(names: str) -> frozenset[Any]:
    """A node's target is a function, or the name of a method."""
    functions = (getattr(space, name, None) for name in names.split() for space in _SPACES)
    return frozenset([*names.split(), *filter(callable, functions)])


def _reads(names: str, any_sizes: bool = False) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        _READERS.update(dict.fromkeys(spellings(names), reader))
        _ANY_SIZES.update([reader] * any_sizes)
        return reader

    return register


def _constant(*vectors: Any) -> bool:
    return all(it is None or (isinstance(it, Value) and it.constant) for it in vectors)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < torch.finfo().max


def _weighted(input: Value, weight: Value, bias: Any, axis: int) -> Op | None:
    return Planned(input, weight, bias, axis) if _constant(weight, bias) else None


@_reads("conv1d conv2d conv_transpose1d conv_transpose2d")
def _conv(input: Value, weight: Value, bias: Any = None, *_: Any, **__: Any) -> Op | None:
    return _weighted(input, weight, bias, 1) if len(input.shape) == len(weight.shape) else None


@_reads("linear")
def _linear(input: Value, weight: Value, bias: Any = None) -> Op | None:
    return _weighted(input, weight, bias, len(input.shape) - 1)


@_reads("scaled_dot_product_attention")
def _attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Op | None:
    if dropout_p or {len(it.shape) for it in (query, key, value)} != {4}:
        return None
    scale = 1 / math.sqrt(int(query.shape[3])) if scale is None else scale
    return Attend(query, key=key, value=value, mask=attn_mask, causal=is_causal, scale=scale)


def _embedding(
    input: Value,
    weight: Value,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Op | None:
    usual = facts_of(input.node).indices and input.shape and len(weight.shape) == 2
    return Lookup(input, weight) if usual and weight.constant and max_norm is None else None


_READERS[F.embedding] = _embedding


def _rotate(input: Value, cosines: Value, sines: Value) -> Op | None:
    return Rotate(input, cosines, sines) if len(input.shape) == 4 else None


_READERS[composites.rotate] = _rotate


@_reads("max_pool2d avg_pool2d adaptive_avg_pool2d")
def _pool(input: Value, *_: Any, **__: Any) -> Op | None:
    return Planned(input) if len(input.shape) == 4 else None


def _batch_norm(
    input: Value,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Op | None:
    def fold(mean: Tensor, variance: Tensor, weight: Any, bias: Any) -> tuple[Any, Any]:
        scale = (1 if weight is None else weight) / (variance + eps).sqrt()
        return scale, (0 if bias is None else bias) - mean * scale

    vectors = (running_mean, running_var, weight, bias)
    if not (_is_number(eps) and eps > 0 and _constant(*vectors)):
        return None
    if any(it and len(it.shape) != 1 for it in vectors):
        return None
    if not training:
        return (
            running_mean
            and running_var
            and BatchNorm(input, "batch_norm", fold, vectors, 1, epsilon=eps)
        )
    kept = [it.node for it in vectors[:2] if it]
    dense = all(it.op == "placeholder" and facts_of(it).whole for it in kept) and len(kept) != 1
    how: Any = {"epsilon": eps, "training": True, "momentum": momentum}
    return (
        BatchNorm(input, "batch_norm", fold, vectors, 1, **how)
        if dense and _is_number(momentum)
        else None
    )


_READERS[F.batch_norm] = _batch_norm


def _activation(make: Callable[..., Activation | None]) -> Reader:
    def read(input: Value, *arguments: Any, inplace: bool = False, **keywords: Any) -> Op | None:
        activation = make(*arguments, **keywords)
        return activation and Activate(input, activation)

    return read


def _fixed(name: str) -> Reader:
    return _activation(lambda inplace=False: ACTIVATIONS[name])


def _clamp(min: Any = None, max: Any = None) -> Activation | None:
    limits = (-math.inf if min is None else min, math.inf if max is None else max)
    return pointwise.hardtanh(*limits) if set(map(type, limits)) <= {int, float} else None


def _leaky_relu(negative_slope: Any = 0.01, inplace: bool = False) -> Activation | None:
    return pointwise.leaky_relu(negative_slope) if _is_number(negative_slope) else None


for _name in ("relu", "relu6", "silu", "hardswish", "sigmoid", "hardsigmoid"):
    _reads(f"{_name} {_name}_")(_fixed(_name))
_reads("clamp clamp_ clip clip_")(_activation(_clamp))
_reads("hardtanh hardtanh_")(
    _activation(lambda min_val=-1.0, max_val=1.0, inplace=False: _clamp(min_val, max_val))
)
_reads("leaky_relu leaky_relu_")(_activation(_leaky_relu))
_reads("gelu")(_activation(lambda approximate="none": pointwise.gelu(approximate)))

_READERS[composites.rounded] = _activation(lambda dtype: ACTIVATIONS[ROUNDINGS[dtype]])
_reads("neg")(lambda input: Affine(input, "scale", lambda: (-1, 0)))

_FOLDS: dict[int, Callable[[Any], tuple[Any, Any]]] = {
    ADD: lambda term: (1, term),
    SUBTRACT: lambda term: (1, -term),
    MULTIPLY: lambda factor: (factor, 0),
    DIVIDE: lambda divisor: (1 / divisor, 0),
}


def _arithmetic(kind: int) -> Reader:
    name, fold = "shift" if kind in (ADD, SUBTRACT) else "scale", _FOLDS[kind]

    def read(input: Any, other: Any) -> Op | None:
        swaps = isinstance(other, Value) and (not isinstance(input, Value) or input.constant)
        if kind in (ADD, MULTIPLY) and swaps:
            input, other = other, input
        if not isinstance(input, Value):
            return None
        if not isinstance(other, Value):
            # A large term is there to round by, and folding it into a bias would not round.
            least, most = (1e-18 * (kind == DIVIDE), 1e18) if name == "scale" else (0, 1024)
            usual = type(other) in (int, float) and least <= abs(other) <= most
            return Affine(input, name, lambda: fold(other)) if usual else None
        extra = len(input.shape) - len(other.shape)
        axes = [extra + at for at, size in enumerate(other.shape) if size > 1]
        if other.constant and extra >= 0 and kind != DIVIDE:
            if not axes:
                return Affine(input, name, fold, (other,))
            if len(axes) == 1 and input.shape[axes[0]] > 1:
                return Affine(input, name, fold, (other,), axes[0])
        return Arithmetic(input, other, kind)

    return read


_reads("add add_ iadd __add__ __iadd__")(_arithmetic(ADD))
_reads("sub sub_ isub")(_arithmetic(SUBTRACT))
_reads("mul mul_ imul __mul__ __imul__")(_arithmetic(MULTIPLY))
_reads("div div_ truediv itruediv")(_arithmetic(DIVIDE))


@_reads("cat concat concatenate")
def _cat(tensors: Any, dim: int = 0) -> Op | None:
    if not isinstance(tensors, list | tuple) or not isinstance(dim, int):
        return None
    rank = len(tensors[0].shape)
    if (rank, dim % rank) == (4, 1):
        return Cat(tensors[0], list(tensors))
    return Join(tensors[0], list(tensors), dim % rank)


@_reads("channel_shuffle")
def _channel_shuffle(input: Value, groups: int) -> Op | None:
    return Shuffle(input, [input], groups) if len(input.shape) == 4 else None


@_reads("view reshape flatten unflatten squeeze unsqueeze view_as", any_sizes=True)
@_reads("contiguous clone detach float to type_as")
def _reshape(input: Value, *_: Any, **__: Any) -> Op | None:
    return Reshape(input)


def _dropout(input: Value, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not (training and p):
        return Reshape(input)
    return Dropout(input, p) if _is_number(p) and 0 < p < 1 else None


def _channel_dropout(*arguments: Any, **keywords: Any) -> Op | None:
    return op if isinstance(op := _dropout(*arguments, **keywords), Reshape) else None


_READERS[F.dropout] = _dropout
_READERS.update(dict.fromkeys((F.dropout1d, F.dropout2d, F.dropout3d), _channel_dropout))


_VIEW_KEYWORDS = {"dim", "dim0", "dim1", "dims", "chunks", "start", "length", "index"}


def _view(name: str, permutes: bool = False) -> Reader:
    def read(input: Value, *arguments: Any, **keywords: Any) -> Op | None:
        if any(isinstance(it, Value) for it in (*arguments, *keywords.values())):
            return None
        if not keywords.keys() <= _VIEW_KEYWORDS:  # the method has other names than the function
            return None
        apply = operator.methodcaller(name, *arguments, **keywords)
        if not permutes:
            return Select(input, apply)
        rank = len(input.shape)
        order = apply(torch.empty(tuple(range(2, 2 + rank)), device="meta")).shape
        return Select(input, apply, tuple(size - 2 for size in order))

    return read


for _name in ("chunk", "split", "narrow", "select", "unbind", "expand"):
    _reads(_name, any_sizes=True)(_view(_name))
for _name in ("permute", "transpose", "movedim"):
    _reads(_name)(_view(_name, permutes=True))


@_reads("t")
def _t(input: Value) -> Op | None:
    return _READERS["transpose"](input, 0, -1)


def _attribute(input: Value, name: str) -> Op | None:
    matrix = name == "mT" or (name == "T" and len(input.shape) == 2)
    return _READERS["transpose"](input, -2, -1) if matrix else None


_READERS[getattr] = _attribute
for _name, _operator in (("T", torch.ops.aten.numpy_T), ("mT", torch.ops.aten.mT)):
    _READERS[_operator] = _READERS[_operator.default] = functools.partial(_attribute, name=_name)


@_reads("getitem", any_sizes=True)
def _index(input: Value, index: Any) -> Op | None:
    def is_basic(item: Any) -> bool:
        parts = (item.start, item.stop, item.step) if type(item) is slice else (item,)
        return all(it is None or it is Ellipsis or type(it) in (int, Size) for it in parts)

    basic = all(map(is_basic, index if isinstance(index, tuple) else (index,)))
    return Select(input, operator.itemgetter(index)) if basic else None


@_reads("mean")
def _mean(input: Value, dim: Any = None, keepdim: bool = False) -> Op | None:
    axes = sorted(axis % 4 for axis in dim) if isinstance(dim, list | tuple) else []
    return Mean(input) if len(input.shape) == 4 and axes == [2, 3] else None


@_reads("pad")
def _pad(input: Value, pad: Any, mode: str = "constant", value: Any = None) -> Op | None:
    if value or len(input.shape) != 4 or len(pad) != 4 or min(pad) < 0:
        return None
    fits = max(pad[:2]) < input.shape[3] and max(pad[2:]) < input.shape[2]
    return Pad(input, tuple(pad), mode) if fits or mode == "constant" else None


@_reads("interpolate")
def _interpolate(
    input: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Op | None:
    def along(line: Tensor, axis: int) -> Tensor:
        def only(given: Any, neutral: Any) -> Any:
            both = given if isinstance(given, list | tuple) else (given, given)
            return given and [it if at == axis else neutral for at, it in enumerate(both)]

        sizes = (only(size, 1), only(scale_factor, 1.0))
        return F.interpolate(line, *sizes, mode, align_corners, recompute_scale_factor)

    known = mode in ("nearest", "nearest-exact", "bilinear") and not antialias
    repeats = mode == "nearest" and scale_factor in (2, 4, 8) and not recompute_scale_factor
    return Resize(input, along, repeats) if known and len(input.shape) == 4 else None


@_reads("layer_norm")
def _layer_norm(
    input: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Op | None:
    usual = len(normalized_shape) == 1 and _constant(weight, bias)
    return LayerNorm(input, weight, bias, eps) if usual else None


@_reads("rms_norm")
def _rms_norm(input: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    epsilon = torch.finfo(torch.float32).eps if eps is None else eps
    usual = len(normalized_shape) == 1 and _constant(weight)
    return LayerNorm(input, weight, None, epsilon, centres=False) if usual else None


_READERS[composites.rms_norm] = lambda input, epsilon: LayerNorm(input, None, None, epsilon, False)


def _function(name: str, input: Value, *arguments: Any, **keywords: Any) -> Op | None:
    given = FUNCTIONS[name](*arguments, **keywords)
    if given is None or not (input.shape and all(map(_is_number, given[1:]))):
        return None
    if given.axis is None:
        return Function(input, name, given)
    axis = given.axis % len(input.shape)  # a TypeError for several
    fits = input.shape[axis] >= _SHORT_AXIS
    return Function(input, name, given._replace(axis=axis)) if fits else None


for _name in FUNCTIONS:
    _reads(_name)(functools.partial(_function, _name))

# Calls that the executor lacks, and that are made once where they are on weights alone.
_CONSTANT_ONLY = spellings("rsqrt sqrt reciprocal exp neg pow interpolate matmul norm _weight_norm")
_CONSTANT_ONLY |= {composites.widened}


def read(node: Node, known: Mapping[Node, Any], trains: bool = False) -> Op | None:
    """`known` has a Value, or else a number, for each of the node's arguments.

    With `trains`, it also gives the operations that only a fused layer can do.
    """
    reader = _READERS.get(node.target)
    args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
    tensors = [it for it in (node, *node.all_input_nodes) if facts_of(it).shape is not None]
    others = [facts for facts in map(facts_of, tensors) if not facts.ordinary]
    usual = all(
        it.boolean if reader is _attention else it.indices and reader is _embedding for it in others
    )
    # Which tensor a call writes to is known only from its first position.
    if not (reader and args and usual) or node not in tensors:
        return None
    if reader not in _ANY_SIZES:
        args, kwargs = fixed(args), {name: fixed(it) for name, it in kwargs.items()}
    shapes = [known[it].shape for it in tensors[1:]]
    if any(not all(shape) or len(shape) > _MOST_AXES for shape in shapes):
        return None
    try:
        op = reader(*args, **kwargs)
    except TypeError:  # arguments that it has no name for, such as `out`, or a tensor for a size
        return None
    if not trains and (isinstance(op, Dropout) or (isinstance(op, BatchNorm) and op.training)):
        return None
    if not (facts_of(node).shape or isinstance(op, Select)):
        return None
    return op if all(facts_of(node).shape or ()) else None


def has_reader(node: Node) -> bool:
    return node.target in _READERS


def is_constant(node: Node, known: Mapping[Node, Any]) -> bool:
    facts = facts_of(node)
    if facts.written or not facts.ordinary or node.op == "placeholder":
        return facts.weight and bool(facts.ordinary or facts.narrow) and not facts.written
    inputs = [known[it] for it in node.all_input_nodes]
    if not (inputs and all(isinstance(it, Value) and it.constant for it in inputs)):
        return False
    op = read(node, known)
    return node.target in _CONSTANT_ONLY or not (op is None or isinstance(op, Planned))
