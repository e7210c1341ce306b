"""Has torch's tracers guard just what a model's own code asks about sizes that vary.

By themselves they take each size to be 2 or more, with no guard even where the model treats 1
otherwise, and they guard every threshold between the backends of a convolution. All that is used
here is private to torch. Without it, a package refuses dynamic sizes of 1, or large batches.
"""

import contextlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from torchplan.native import private, private_compiler

_TORCH, _OURS = Path(torch.__file__).parent, Path(__file__).parents[1]
_SYMBOLS = (str(_TORCH / "fx" / "experimental"), __file__)
_INTERNALS = (str(_TORCH / "_"), str(_TORCH / "utils"), str(_TORCH / "fx"), f"{_OURS}/")


def _is_the_models_question() -> bool:
    """And not that of one of torch's operators, about a layout or a short cut."""
    frame: Any = inspect.currentframe()
    while frame.f_code.co_filename.startswith(_SYMBOLS):
        frame = frame.f_back
    if frame.f_code.co_name == "__bool__":
        return not frame.f_back.f_code.co_filename.startswith(_INTERNALS)
    return frame.f_code.co_name == "evaluate_expr"  # Dynamo's, for a branch


@contextlib.contextmanager
def for_any_size() -> Iterator[None]:
    from torch.fx.experimental import _config, symbolic_shapes
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.value_ranges import ValueRanges

    evaluate, select = (
        symbolic_shapes.ShapeEnv.evaluate_expr,
        private.find("_C._select_conv_backend"),
    )
    usual: Any = ValueRanges(2, int_oo)

    def assuming_two(sizes: Any, expression: Any, *rest: Any, **options: Any) -> Any:
        symbols = [*getattr(expression, "free_symbols", ())]
        are_sizes = symbols and all(it in sizes.size_like and it.name[0] == "s" for it in symbols)
        if are_sizes and not expression.is_integer and not _is_the_models_question():
            ranges = tuple((it, sizes.var_to_range[it] & usual) for it in symbols)
            if (known := sizes._maybe_evaluate_static(expression, var_to_range=ranges)) is not None:
                return known
        return evaluate(sizes, expression, *rest, **options)

    def unguarded(first: Tensor, *rest: Any, **options: Any) -> Any:
        with private_compiler.assuming_nothing(first):
            return select(first, *rest, **options)

    with contextlib.ExitStack() as stack:
        if hasattr(_config, "backed_size_oblivious"):
            stack.enter_context(
                _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
            )
            stack.enter_context(
                mock.patch.object(symbolic_shapes.ShapeEnv, "evaluate_expr", assuming_two)
            )
        if select:
            stack.enter_context(mock.patch("torch._C._select_conv_backend", unguarded))
        yield
