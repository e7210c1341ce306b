"""Turns interpolation calls and modules into problems."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchplan.candidates.calls import same_floats
from torchplan.candidates.interpolate.problem import InterpolateProblem
from torchplan.native.layout import layouts_differ, suggested_layout
from torchplan.nouns.candidate import Candidate
from torchplan.nouns.operation import Dispatch, Operands, Options, Unary


class Interpolation(Unary[InterpolateProblem]):
    """The options are F.interpolate's own arguments."""

    name = kind = "interpolate"
    problem_type = InterpolateProblem
    module_types = (nn.Upsample,)

    def __init__(self, candidates: list[Candidate[Any]]) -> None:
        self.candidates = candidates
        self.handlers = {F.interpolate: self._handler}

    def _handler(
        self,
        dispatch: Dispatch,
        input: Tensor,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        antialias: bool = False,
    ) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, Sequence):
                return tuple(map(plain, value))
            return value.item() if hasattr(value, "item") and value.ndim == 0 else value

        options = (plain(size), plain(scale_factor), mode, align_corners, recompute_scale_factor)
        return dispatch(self, (input,), (*options, antialias))

    def stock(self, operands: Operands, options: Options) -> Any:
        return F.interpolate(*operands, *options)

    def problem(self, operands: Operands, options: Options) -> InterpolateProblem | None:
        (image,), (size, scales, mode, align_corners, recompute, antialias) = operands, options
        if not same_floats(image) or (size is None) == (scales is None) or (size and recompute):
            return None
        given = scales if size is None else size
        given = given if isinstance(given, tuple) else (given,) * (image.dim() - 2)
        if not all(isinstance(each, int if scales is None else int | float) for each in given):
            return None
        if len(given) != image.dim() - 2 or (align_corners is not None and "nearest" in mode):
            return None
        scaled = zip(image.shape[2:], given, strict=True)
        problem = InterpolateProblem(
            **self.basics(image),
            layout=suggested_layout(image),
            size=given if scales is None else tuple(int(n * scale) for n, scale in scaled),
            mode=mode,
            scales=() if scales is None or recompute else tuple(map(float, given)),
            align_corners=bool(align_corners),
            antialias=bool(antialias),
        )
        return problem if problem.is_valid() else None

    def holdable(self, problem: InterpolateProblem) -> bool:
        return problem.rank > 1 and layouts_differ(problem.output)

    def follows_layout(self, problem: InterpolateProblem) -> bool:
        return problem.rank > 1

    def reference_dtype(self, problem: InterpolateProblem) -> torch.dtype:
        # Which pixel is nearest depends on the arithmetic.
        return torch.float32 if problem.is_nearest and problem.dtype != "float64" else torch.float64

    def autocast_dtype(self, device: str) -> torch.dtype | None:
        return torch.float32 if device == "cuda" else None
