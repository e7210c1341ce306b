"""The known ways to write a slow layer by hand in PyTorch."""

import copy
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

Way = Callable[[Tensor], Tensor]


def _by_fft(layer: nn.Conv1d | nn.Conv2d) -> Way:
    axes = tuple(range(2, layer.weight.dim()))
    spectra: dict[tuple[int, ...], Tensor] = {}

    def run(x: Tensor) -> Tensor:
        x = F.pad(x, [n for n in reversed(layer.padding) for n in (n, n)])
        sides = tuple(-(-n // 64) * 64 for n in x.shape[2:])
        if sides not in spectra:
            spectra[sides] = torch.fft.rfftn(layer.weight, sides, axes).conj().resolve_conj()
        image, filters = torch.fft.rfftn(x, sides, axes), spectra[sides]
        mixed = (
            image * filters[:, 0] if filters.shape[1] == 1 else (image[:, None] * filters).sum(2)
        )
        valid = (slice(n - k + 1) for n, k in zip(x.shape[2:], layer.kernel_size, strict=True))
        result = torch.fft.irfftn(mixed, sides, axes)[(..., *valid)]
        return result if layer.bias is None else result + layer.bias.view(-1, *[1] * len(axes))

    return run


def _by_folding(layer: nn.ConvTranspose1d) -> Way:
    def run(x: Tensor) -> Tensor:
        (taps,), (step,), (pad,) = layer.kernel_size, layer.stride, layer.padding
        length = (x.shape[2] - 1) * step + taps - 2 * pad
        patches = layer.weight.flatten(1).T @ x
        result = F.fold(patches, (1, length), (1, taps), 1, (0, pad), (1, step))[:, :, 0]
        return result if layer.bias is None else result + layer.bias[:, None]

    return run


def ways(layer: nn.Module, x: Tensor) -> Iterator[tuple[str, nn.Module, Way]]:
    """With a name, and the module whose parameters it uses."""
    if x.itemsize == 2:
        wide = copy.deepcopy(layer).float()
        yield "float32", wide, lambda x: wide(x.float()).to(x.dtype)
    if x.dim() > 3:
        last = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        own = torch.contiguous_format if x.is_contiguous() else last
        twin = copy.deepcopy(layer).to(memory_format=last)
        yield (
            "channels_last",
            twin,
            lambda x: twin(x.contiguous(memory_format=last)).contiguous(memory_format=own),
        )
    if any(map(parametrize.is_parametrized, layer.modules())) and not layer.training:
        yield "cached weights", layer, _with_cached_weights(layer)
    if isinstance(layer, nn.ConvTranspose1d):
        yield "fold", layer, _by_folding(layer)
    elif isinstance(layer, nn.Conv1d | nn.Conv2d) and min(layer.kernel_size) > 16:
        yield "FFT", layer, _by_fft(layer)


def _with_cached_weights(layer: nn.Module) -> Way:
    plain = copy.deepcopy(layer)
    for module in filter(parametrize.is_parametrized, [*plain.modules()]):
        weight = module.weight.detach()
        module.__class__ = type(module).__base__
        module.weight = nn.Parameter(weight)
    return plain
