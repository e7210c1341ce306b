"""Our attention kernel, on CPU tensors of any strides."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, get_num_threads

from torchplan.common.shapes import Shape
from torchplan.native import extension
from torchplan.native.memory import scratch


def scratch_bytes(query: Shape, key: Shape, value_size: int, trains: bool = False) -> int:
    batch, heads, queries, depth = (1, 1, *query)[-4:]
    key_heads, keys, _ = (1, *key)[-3:]
    sizes = (batch, heads, key_heads, queries, keys, depth, value_size)
    return 4 * extension.core.attention_workspace_size(
        extension.kernels, sizes, trains, get_num_threads()
    )


def readable(tensor: Tensor) -> Tensor:
    """As float32 or bool, with a dense last axis. What is broadcast stays so."""
    dtype = torch.bool if tensor.dtype is torch.bool else torch.float32
    if tensor.dtype is dtype and tensor.stride(-1) == 1 and not tensor.is_neg():
        return tensor
    once = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:-1])]
    return once.new_empty(once.shape, dtype=dtype).copy_(once).expand(tensor.shape)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    output: Tensor,
    keep: Tensor | None = None,
    rate: float = 0.0,
    grads: Sequence[Tensor] = (),
) -> None:
    """All tensors are `readable` and not empty, and both masks have the shape of the scores.

    Given `grads`, it fills in those of the query, the key and the value from the `output`'s.
    """
    if query.dim() != 4:
        tensors = (query, key, value, mask, output, keep, *grads)
        for at in range(len(query)) if query.dim() > 4 else [None]:
            q, k, v, m, out, kept, *rest = (None if each is None else each[at] for each in tensors)
            attend(q, k, v, m, causal, scale, out, kept, rate, rest)  # type: ignore[arg-type]
        return
    (batch, heads, queries, depth), (_, key_heads, keys, value_size) = query.shape, value.shape
    sizes = (batch, heads, key_heads, queries, keys, depth, value_size)
    core, kernels, threads = extension.core, extension.kernels, get_num_threads()
    trains = bool(grads) or keep is not None
    core.attend(
        kernels,
        sizes,
        1 / math.sqrt(depth) if scale is None else scale,
        causal,
        [*map(_operand, (query, key, value, output))],
        _operand(mask),
        mask is not None and mask.dtype is torch.bool,
        _operand(keep),
        1 / (1 - rate) if rate < 1 else 0.0,
        [*map(_operand, grads)],
        scratch(core.attention_workspace_size(kernels, sizes, trains, threads)),
        threads,
    )


def _operand(tensor: Tensor | None) -> tuple[int, Shape] | None:
    return None if tensor is None else (tensor.data_ptr(), tensor.stride())
