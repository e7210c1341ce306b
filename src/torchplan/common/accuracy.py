"""How errors are measured, and in which arithmetic."""

import functools
import math
import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

# A gradient that is zero on paper is rounding noise in practice. It is measured against this
# share of the largest one computed with it.
_NOISE_FLOOR = 1e-2
_PIECE = 1 << 18
_DENORMAL_SAMPLE = 2048


def relative_error(actual: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """The largest difference as a share of the largest expected value, where that is finite.

    What is expected to be infinite must not be finite, and what is too large for the type of
    `actual` may be infinite.
    """
    if actual.shape != expected.shape:
        return math.inf
    if expected.numel() == 0:
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(actual, expected) else math.inf
    common = torch.promote_types(expected.dtype, torch.float32)
    difference, scale = 0.0, floor
    most = torch.finfo(actual.dtype if actual.is_floating_point() else common).max
    for got, wanted in _pieces(actual.detach(), expected.detach()):
        got, wanted = got.to(common), wanted.to(common)
        largest = float(wanted.abs().max())
        if not largest <= most:
            if (wanted.isinf() & got.isfinite()).any():
                return math.inf
            usual = wanted.isfinite() & ~((wanted.abs() > most) & (got == wanted * math.inf))
            got, wanted = (each.where(usual, 0) for each in (got, wanted))
            largest = float(wanted.abs().max())
        if math.isnan(gap := float((got - wanted).abs().max())):
            return math.inf
        difference, scale = max(difference, gap), max(scale, largest)
    return difference and (difference / scale if scale > 0 else math.inf)


def _pieces(one: Tensor, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views, small enough that working on them takes no memory to speak of."""
    if one.numel() <= (_PIECE if one.is_cpu else 16 * _PIECE):
        yield one, other
        return
    axis = max(range(one.dim()), key=lambda at: (one.shape[at] > 1, one.stride(at)))
    for halves in zip(one.chunk(2, axis), other.chunk(2, axis), strict=True):
        yield from _pieces(*halves)


def sample_of(tensor: Tensor, count: int) -> Tensor:
    """Elements from all over a tensor, the same ones for tensors of one shape."""
    if tensor.numel() <= count:
        return tensor.detach().flatten()
    chance = torch.Generator().manual_seed(0)
    picks = (torch.randint(n, (count,), generator=chance, device="cpu") for n in tensor.shape)
    return tensor.detach()[tuple(picks)]


def digest_of(module: nn.Module) -> str:
    """Of its weights and its norms' statistics, whatever their device and layout.

    A sum shows a change to a few values, and a sample one to all of them.
    """
    statistics = (
        it
        for name, it in module.named_buffers()
        if ".running_" in f".{name}" and not nn.parameter.is_lazy(it)
    )
    weights = (it for it in module.parameters() if not nn.parameter.is_lazy(it))
    found: list[int] = []
    for tensor in (it.detach() for it in (*weights, *statistics)):
        plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_meta
        if plain and tensor.is_floating_point():
            bits = tensor.float().contiguous().view(-1).view(torch.int32)
            found += [int(bits.sum(dtype=torch.int32)), *bits[:: len(bits) // 61 + 1].tolist()]
    return f"{zlib.crc32(repr(found).encode()):08x}"


def has_denormals(tensor: Tensor) -> bool:
    """Whether a noticeable part is too small for the fast path of a processor's arithmetic."""
    if not (tensor.is_cpu and tensor.is_floating_point() and tensor.numel()):
        return False
    bits = sample_of(tensor, _DENORMAL_SAMPLE)
    if tensor.dtype is torch.float64:
        sizes, tiny = bits.view(torch.int64) & (2**63 - 1), 2**52
    else:  # compared as integers, so that flushing does not hide them
        sizes, tiny = bits.float().view(torch.int32) & (2**31 - 1), 2**23
    return int(((sizes > 0) & (sizes < tiny)).sum()) > len(sizes) // 1000


def joint_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error among tensors that are computed together."""
    if len(actual) != len(expected):
        return math.inf
    floats = [t.detach() for t in expected if t.numel() and t.is_floating_point()]
    pieces = (piece for t in floats for piece, _ in _pieces(t, t))
    sizes = (float(piece.nan_to_num(0, 0, 0).abs().max()) for piece in pieces)
    floor = _NOISE_FLOOR * max(sizes, default=0.0)
    pairs = zip(actual, expected, strict=True)
    return max((relative_error(*pair, floor) for pair in pairs), default=0.0)


@functools.cache
def _period() -> Tensor:
    with torch.inference_mode(False):
        chance = torch.Generator().manual_seed(0)
        return torch.randint(-64, 65, (1021,), generator=chance, device="cpu") / 64


def pattern_like(tensor: Tensor) -> Tensor:
    """Signed values that depend on the shape alone, and are exact in every floating type."""
    period, count = _period().to(tensor.device, tensor.dtype), tensor.numel()
    repeated = period.expand(count // len(period) + 1, -1).clone().view(-1)
    return repeated[:count].view(tensor.shape)


def noise_like(tensor: Tensor, seed: int) -> Tensor:
    """Normal noise with the tensor's layout, which leaves the global generator alone."""
    generator = torch.Generator(tensor.device).manual_seed(seed)
    return torch.empty_like(tensor).normal_(generator=generator)


def float32_precision(kind: str, device: str) -> str:
    """What the user lets PyTorch compute float32 products in, for one kind of operation."""
    if kind not in ("conv", "rnn", "linear", "attention"):
        return "float32"
    name = kind if kind in ("conv", "rnn") else "matmul"
    on_gpu = torch.backends.cuda if name == "matmul" else torch.backends.cudnn
    asked = getattr(on_gpu if device == "cuda" else torch.backends.mkldnn, name).fp32_precision
    if asked == "tf32" and device == "cuda":
        return "tf32"
    return "bfloat16" if asked == "bf16" else "float32"
