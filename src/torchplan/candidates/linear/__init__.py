"""Linear layers."""

from torchplan.candidates.linear import aten, gemm, onednn, strassen
from torchplan.candidates.linear.operation import Linear
from torchplan.candidates.linear.problem import LinearProblem
from torchplan.candidates.upcast import Upcast
from torchplan.nouns.candidate import Candidate

_CANDIDATES: list[Candidate[LinearProblem]] = [
    aten.Stock(),
    aten.Blas(),
    *gemm.CANDIDATES,
    strassen.Strassen(),
    *onednn.CANDIDATES,
    aten.Mkl(),
]
_UPCAST = ("torch", "gemm.columns")
_CANDIDATES += [Upcast(it, LinearProblem.elements) for it in _CANDIDATES if it.name in _UPCAST]

OPERATIONS = [Linear(_CANDIDATES)]
