"""Scaled dot-product attention."""

from torchplan.candidates.attention import backends
from torchplan.candidates.attention.native import Simd
from torchplan.candidates.attention.operation import Attention
from torchplan.candidates.attention.problem import AttentionProblem
from torchplan.candidates.upcast import Upcast

_UPCAST = Upcast(backends.CANDIDATES[0], AttentionProblem.elements)

OPERATIONS = [Attention([*backends.CANDIDATES, Simd(), _UPCAST])]
