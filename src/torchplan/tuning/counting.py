"""Finds the convolutions whose results are compared or divided by.

Inpainting and depth completion convolve a mask, and rely on exact zeros in its holes. Winograd,
Strassen and FFT leave rounding noise there, which a comparison or a division then magnifies. An
example without holes does not show that, so this follows the results themselves.
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchplan.common.trees import tensors_in
from torchplan.runtime.layer import Layer


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# ATen's operators, after which noise around an exact value is still that.
_KEEPS = _names("""
    _to_copy _unsafe_view abs alias amax avg_pool2d cat clamp clamp_max clamp_min clone
    constant_pad_nd contiguous detach expand flatten hardtanh masked_fill max_pool2d
    max_pool2d_with_indices mean neg permute relu repeat reshape select slice split
    split_with_sizes chunk sqrt squeeze stack sum to transpose unsqueeze upsample_nearest2d
    view where
""")
_ARITHMETIC = _names("add sub rsub mul div")  # these too, with a number or something broadcast
_COMPARES = _names("""
    eq ne gt ge lt le sign sgn heaviside round floor ceil trunc nonzero count_nonzero any all
    logical_not logical_and logical_or
""")
_INVERTS = _names("reciprocal rsqrt log log2 log10")

COMPARED = "its result is compared or rounded"
DIVISOR = "its result is divided by"
DIVIDEND = "its result is divided by that of a layer that counts"


class _Origin(NamedTuple):
    layers: frozenset[Layer] = frozenset()  # of which this is the result, give or take a factor
    inverse: bool = False  # it is something divided by such a result


class Counting:
    """It sets `exact` in the plans of the layers that it finds."""

    def __init__(self) -> None:
        self._origins = WeakIdKeyDictionary()

    def convolved(self, layer: Layer, result: Tensor) -> None:
        self._origins[result] = _Origin(frozenset([layer]))

    def saw(self, operator: Any, args: Any, result: Any) -> None:
        operands = [(it, self._origins.get(it)) for it in tensors_in(args)]
        origins = [origin for _, origin in operands if origin]
        if not origins:
            return
        name = operator.__name__.partition(".")[0].rstrip("_")
        outputs, passed = [*tensors_in(result)], None
        layers = frozenset[Layer]().union(*(it.layers for it in origins))
        inverse = any(it.inverse for it in origins)
        divisor = (
            self._origins.get(args[1]) if name == "div" and isinstance(args[1], Tensor) else None
        )
        if name in _COMPARES or (name in _KEEPS and outputs and not outputs[0].is_floating_point()):
            _mark(layers, COMPARED)
        elif name in _INVERTS or (
            name == "pow" and isinstance(args[1], int | float) and args[1] < 0
        ):
            _mark(layers, DIVISOR)
            passed = _Origin(inverse=bool(layers))
        elif divisor and divisor.layers:
            _mark(divisor.layers, DIVISOR)
            _mark(layers, DIVIDEND)
            passed = _Origin(inverse=True)
        elif name == "mul" and inverse:
            _mark(layers, DIVIDEND)
            passed = _Origin(inverse=True)
        elif name in _KEEPS or (name in _ARITHMETIC and _has_one_image(operands, outputs[0])):
            passed = _Origin(layers, inverse)
        for output in outputs:
            self._origins[output] = passed


def _has_one_image(operands: list[tuple[Tensor, Any]], result: Tensor) -> bool:
    """Whether only one operand has an origin, and any other is broadcast to it."""
    others = [it for it, origin in operands if not origin]
    return len(others) == len(operands) - 1 and all(it.numel() < result.numel() for it in others)


def _mark(layers: frozenset[Layer], reason: str) -> None:
    for layer in layers:
        layer.plan.exact = layer.plan.exact or reason
