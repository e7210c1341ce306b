"""The operators `forward` and `gradient`: convolution, linear, pooling and interpolation.

Their operands are those of Bilinear and Unary. `sizes` are those of the gradient.
"""

from typing import Any

import torch
from torch import Tensor

from torchplan.candidates import stock_for
from torchplan.compiling import schemas
from torchplan.compiling.call import Call, parse
from torchplan.compiling.call_sites import CallSite, site_of
from torchplan.native.layout import blank, relayout
from torchplan.nouns.operation import Bilinear, Operands, Unary
from torchplan.nouns.problem import Direction


def operands_of(call: Call, first: Tensor, second: Tensor | None, third: Tensor | None) -> Operands:
    if isinstance(call.operation, Bilinear):
        return first, second, third
    return (first,) if second is None else (first, second)


def as_list(result: Any) -> list[Tensor]:
    return list(result) if isinstance(result, tuple) else [result]


def forward(first: Tensor, second: Any, third: Any, layer: Tensor | None, text: str) -> Any:
    tensors = (first, second, third)
    with torch.no_grad():
        return site_of(layer).runner(text, tensors, _build_forward, *tensors)(*tensors)


def _build_forward(site: CallSite, call: Call, *tensors: Any) -> Any:
    operation, operands = call.operation, operands_of(call, *tensors)
    problem, candidate = site.problem(call, operands), None
    if problem is None:
        options = _options(call)

        def solver(*operands: Any) -> Any:
            return operation.stock(operands, options)
    else:
        if call.indices and isinstance(operation, Unary):
            problem = operation.with_indices(problem)
        candidate, _, _, solver = site.solve(call, problem, operands)

    def run(*tensors: Any) -> list[Tensor]:
        results = as_list(solver(*operands_of(call, *tensors)))
        return [relayout(each, call.layout) for each in results]

    return run, candidate


def _options(call: Call) -> Any:
    options: Any = call.decoded_options()
    return options._replace(indices=True) if call.indices else options


def fake_forward(first: Tensor, second: Any, third: Any, layer: Any, text: str) -> list[Tensor]:
    call = parse(text)
    results = call.operation.stock(operands_of(call, first, second, third), _options(call))
    return [blank(each, each.shape, call.layout) for each in as_list(results)]


def gradient(grad: Tensor, second: Any, third: Any, sizes: Any, layer: Any, text: str) -> Tensor:
    tensors, like = (grad, second, third), grad.new_empty(()).expand(sizes)
    with torch.no_grad():
        return site_of(layer).runner(text, (*tensors, like), _build_gradient, like, *tensors)(
            *tensors
        )


def _build_gradient(site: CallSite, call: Call, like: Tensor, *tensors: Any) -> Any:
    operation, (grad, second, third) = call.operation, tensors
    count, shape = 3 if isinstance(operation, Bilinear) else 2, like.shape
    if isinstance(operation, Bilinear):
        image, weight = (like, second) if call.direction == "grad_input" else (third, like)
        weight = weight if second is None else second
        channels = grad.shape[-1 if call.op == "linear" else 1]
        asked: Operands = (image, weight, grad.new_empty(channels) if call.bias else None)
    else:
        asked = (like,)
    problem = site.problem(call, asked)
    if problem is None:  # the input is empty
        return lambda grad, *_: blank(grad, shape, call.layout).zero_(), None
    if isinstance(operation, Unary):
        problem = operation.with_indices(problem)
    problem = problem.towards(call.direction)
    if call.candidate and not _implements(call):  # a family stands for stock where it has nothing
        call = call.but(candidate=stock_for(problem).name)
    candidate, _, _, solver = site.solve(call, problem, tensors[:count])
    return lambda *tensors: relayout(solver(*tensors[:count]), call.layout), candidate


def _implements(call: Call) -> bool:
    family = (each for each in call.operation.candidates if each.answers_to(call.candidate))
    return any(call.direction in each.directions for each in family)


def fake_gradient(grad: Tensor, second: Any, third: Any, sizes: Any, layer: Any, text: str) -> Any:
    return blank(grad, tuple(sizes), parse(text).layout)


class _Saved:
    """A call's other directions, as operators. Each is differentiable in its turn."""

    def __init__(self, layer: Tensor | None, call: Call, image: Any, weight: Any) -> None:
        self._layer, self.call, self._sizes = layer, call, (image, weight)

    def _text(self, direction: Direction) -> str:
        return self.call.but(direction=direction).text()

    def unbiased(self, image: Tensor, weight: Any, channels: int) -> Tensor:
        zeros = image.new_zeros(channels) if self.call.bias else None
        return schemas.forward(image, weight, zeros, self._layer, self._text("forward"))[0]

    def grad_input(self, grad: Tensor, second: Any, image: Any) -> Tensor:
        arguments = (self._sizes[0], self._layer, self._text("grad_input"))
        return schemas.gradient(grad, second, self._shape_only(image), *arguments)

    def grad_weight(self, grad: Tensor, weight: Any, image: Tensor) -> Tensor:
        arguments = (self._sizes[1], self._layer, self._text("grad_weight"))
        return schemas.gradient(grad, self._shape_only(weight), image, *arguments)

    def _shape_only(self, operand: Any) -> Any:
        return operand.detach() if getattr(self.call.operation, "saves_both", False) else None


def save_forward(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    image, weight, bias, layer, text = inputs
    call = parse(text)
    if isinstance(call.operation, Bilinear):
        ctx.saved = _Saved(layer, call.but(bias=bias is not None), image.shape, weight.shape)
        ctx.save_for_backward(image, weight)
    else:
        ctx.saved = _Saved(layer, call, image.shape, None)
        ctx.save_for_backward(None, output[1] if output[1:] else None)


def differentiate_forward(ctx: Any, grads: list[Tensor]) -> Any:
    saved, grad, (image, second) = ctx.saved, grads[0], ctx.saved_tensors
    operation, (for_image, for_weight, for_bias) = saved.call.operation, ctx.needs_input_grad[:3]
    weighs = isinstance(operation, Bilinear)
    return (
        saved.grad_input(grad, second, image) if for_image else None,
        saved.grad_weight(grad, second, image) if for_weight and weighs else None,
        operation.grad_bias(grad) if for_bias else None,
        None,
        None,
    )


def save_gradient(ctx: Any, inputs: Any, output: Tensor) -> None:
    grad, second, third, sizes, layer, text = inputs
    call = parse(text)
    if call.direction == "grad_input":
        ctx.saved = _Saved(layer, call, sizes, None if second is None else second.shape)
    else:
        ctx.saved = _Saved(layer, call, third.shape, sizes)
    ctx.save_for_backward(grad, second, third)


def differentiate_gradient(ctx: Any, like: Tensor) -> Any:
    saved, (grad, second, third) = ctx.saved, ctx.saved_tensors
    call, (for_grad, for_weight, for_image) = saved.call, ctx.needs_input_grad[:3]
    if isinstance(call.operation, Unary) and second is not None:
        planes = (*second.shape[:2], -1)
        picked = like.reshape(planes).gather(2, second.reshape(planes)).view(second.shape)
        return picked, *[None] * 5
    image, weight = (like, second) if call.direction == "grad_input" else (third, like)
    channels = grad.shape[-1 if call.op == "linear" else 1]
    return (
        saved.unbiased(image, weight, channels) if for_grad else None,
        saved.grad_weight(grad, weight, image) if for_weight and weight is second else None,
        saved.grad_input(grad, weight, image) if for_image and image is third else None,
        *[None] * 3,
    )
