"""Calls outside the planned operations that PyTorch does not run deterministically."""

from typing import Any

from torch import Tensor

from torchplan.common.trees import tensors_in

# By function name, from torch.use_deterministic_algorithms' documentation.
_FORWARD_ON_CUDA = frozenset(
    [
        "bincount",
        "cumsum",
        "histc",
        "index_add",
        "index_copy",
        "index_put",
        "index_reduce",
        "max_unpool1d",
        "max_unpool2d",
        "max_unpool3d",
        "put",
        "scatter",
        "scatter_add",
        "scatter_reduce",
    ]
)
_BACKWARD_ON_CUDA = frozenset(
    ["ctc_loss", "embedding_bag", "gather", "grid_sample", "index_select", "repeat_interleave"]
)
_FORWARD_ON_CPU = frozenset(["index_copy", "index_put", "put"])


def doubts(func: Any, args: Any, kwargs: dict[str, Any]) -> list[tuple[str, str]]:
    """The call in a few words, with each kind of device on which its bits can vary."""
    full_name = getattr(func, "__name__", "")
    name = full_name.removesuffix("_")
    backward = any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))
    if name == "pad":
        mode = args[2] if len(args) > 2 else kwargs.get("mode")
        atomic = backward and mode in ("reflect", "replicate")
        return [(f"the backward pass of {mode} padding", "cuda")] * atomic
    if full_name == "__getitem__":
        atomic = backward and any(t.dim() and not t.is_floating_point() for t in _indices(args))
        return [("the backward pass of indexing by a tensor", "cpu")] * atomic
    found = [(name, "cpu")] * (name in _FORWARD_ON_CPU) + [(name, "cuda")] * (
        name in _FORWARD_ON_CUDA
    )
    return found + [(f"the backward pass of {name}", "cuda")] * (
        backward and name in _BACKWARD_ON_CUDA
    )


def _indices(args: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(args[1:]) if tensor.element_size() > 1]
