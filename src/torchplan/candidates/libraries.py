"""Why a library cannot take a problem, whatever the operation."""

from collections.abc import Iterator

import torch

from torchplan.common.accuracy import float32_precision
from torchplan.native import extension, private
from torchplan.native.cudnn import gpu, library
from torchplan.nouns.candidate import needs
from torchplan.nouns.problem import Problem

NOT_BUILT = "not built into this torch"
NO_GPU = "there is no CUDA device"


def native_refusals(problem: Problem, widens: bool = False) -> Iterator[str]:
    """A kernel that `widens` takes the 16-bit types too."""
    if extension.kernels is None:
        yield extension.missing
    yield from needs("device", "cpu", problem.device)
    if not widens:
        yield from needs("dtype", "float32", problem.dtype)
    elif problem.dtype == "float64":
        yield "needs dtype float32, float16 or bfloat16, got float64"


def matmul_refusals(problem: Problem, kind: str) -> Iterator[str]:
    """torch's matrix products follow a flag of their own, whichever operation they serve."""
    used, allowed = (float32_precision(it, problem.device) for it in ("linear", kind))
    if problem.dtype == "float32" and used == "tf32" != allowed:
        yield "its matrix products would be in TF32, by torch.set_float32_matmul_precision"


def cudnn_refusals(problem: Problem) -> Iterator[str]:
    if not torch.backends.cudnn.is_available():
        yield NOT_BUILT
    elif not torch.backends.cudnn.enabled:
        yield "turned off by torch.backends.cudnn.enabled"
    yield from needs("device", "cuda", problem.device)


def onednn_refusals(problem: Problem, *operators: object) -> Iterator[str]:
    if not (torch.backends.mkldnn.is_available() and all(operators)):
        yield NOT_BUILT
    elif not torch.backends.mkldnn.enabled:
        yield "turned off by torch.backends.mkldnn.enabled"
    yield from needs("device", "cpu", problem.device)
    if problem.dtype == "float64":
        yield "needs dtype float32, float16 or bfloat16, got float64"
    elif problem.dtype != "float32" and not private.onednn_supports[problem.dtype]():
        yield f"needs a processor with {problem.dtype} instructions"


def _cudnn_detail(card: gpu.Model | None) -> str:
    if library.missing:
        return f"through torch's operators only: {library.missing}"
    return f"{library.version()}, on {card and card.name}"


def availability() -> dict[str, tuple[bool, str]]:
    """Whether each library can run here, with what it is or why not."""
    backends, card = torch.backends, gpu.current_model()
    isas = ", ".join(extension.kernel_sets)

    def status(built: bool, detail: str, obstacle: str = "") -> tuple[bool, str]:
        return (not obstacle, obstacle or detail) if built else (False, NOT_BUILT)

    return {
        "aten": (True, f"PyTorch's own kernels, for {backends.cpu.get_cpu_capability()}"),
        "onednn": status(
            backends.mkldnn.is_available(), "", "" if backends.mkldnn.enabled else "turned off"
        ),
        "mkl": status(backends.mkl.is_available(), ""),
        "nnpack": status(private.nnpack_available(), ""),
        "cudnn": status(backends.cudnn.is_available(), _cudnn_detail(card), "" if card else NO_GPU),
        "torchplan": (
            not extension.missing,
            extension.missing or f"winograd, direct, depthwise, gemm and simd, for {isas}",
        ),
    }
