"""Operation: how one kind of torch call becomes problems, and what the right answer is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic

import msgspec
import torch
from torch import Tensor, nn

from torchplan.common import accuracy
from torchplan.common.shapes import Layout
from torchplan.common.trees import map_leaves
from torchplan.native.layout import relayout, restrider
from torchplan.nouns.candidate import Candidate, P
from torchplan.nouns.problem import Direction

# A call is its operands and its options. Operands are tensors, the input first and None for those
# left out, and numbers that do not change the problem. Options are hashable.
Operands = tuple[Any, ...]
Options = tuple[Any, ...]
Dispatch = Callable[["Operation[Any]", Operands, Options], Any]

# Takes a Dispatch, then a torch function's own arguments, and stands in for that function. It
# returns NotImplemented for a call that it does not cover.
Handler = Callable[..., Any]

# Takes a Dispatch, a module and its input, and stands in for the module's forward method. It
# returns NotImplemented if the module is set up in a way that it does not cover.
Shortcut = Callable[[Dispatch, Any, Tensor], Any]

# Gives the largest error in what `exercise` returned, as a share of the largest right value.
Judge = Callable[[Any], float]

FLOATS = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}


class Operation(ABC, Generic[P]):
    name: str  # such as "conv2d"
    kind: str  # such as "conv", shared by the operations of one folder
    problem_type: type[P]
    directions: tuple[Direction, ...]
    candidates: list[Candidate[P]]  # stock first, then in order of preference when times are equal
    handlers: Mapping[Callable[..., Any], Handler]
    module_types: tuple[type[nn.Module], ...] = ()  # torch's modules that make this call alone
    shortcut: Shortcut | None = None  # for those modules
    likes_channels_last = False  # whether a result is worth holding for it, or from it

    @abstractmethod
    def stock(self, operands: Operands, options: Options) -> Any:
        """Makes the call as PyTorch would."""

    @abstractmethod
    def problem(self, operands: Operands, options: Options) -> P | None:
        """The call's forward problem. None leaves it to stock, which may well reject it."""

    @abstractmethod
    def judge(self, problem: P, operands: Operands) -> Judge:
        """Works out enough of the answer in float64 to judge results by."""

    def conformer(self, problem: P, layout: Layout, operands: Operands) -> Callable[[Any], Any]:
        """What gives a result the strides of stock PyTorch's, or those of another `layout`."""
        if layout != problem.layout or problem.direction == "grad_input":
            return lambda result: map_leaves(lambda part: relayout(part, layout), result)
        stock = self.candidates[0].prepare(problem, layout).run
        with torch.set_grad_enabled(problem.direction == "backward"):  # it may pick a backend
            return restrider(stock(*self.trial_operands(problem, operands)))

    def basics(self, first: Tensor) -> dict[str, Any]:
        """The fields that every forward problem has."""
        device, dtype, shape = first.device.type, FLOATS[first.dtype], tuple(first.shape)
        return {
            "op": self.name,
            "direction": "forward",
            "device": device,
            "dtype": dtype,
            "input": shape,
        }

    def sketches(self, module: Any, **common: Any) -> list[P]:
        """Problems that one of `module_types` could pose, unlike in all that it leaves open.

        `common` has the fields op, direction, device and dtype.
        """
        return []

    def successors(self, winner: str, tuned: P, problem: P) -> Iterable[str]:
        """Candidates that should do better on `problem` than the winner at a far other size."""
        return ()

    def counts(self, problem: P, operands: Operands) -> str:
        """Why these operands suggest that the result must be exact, or nothing."""
        return ""

    def at_other_sizes(self, operands: Operands) -> Iterable[Operands]:
        """Small operands whose sizes end within a kernel's tiles, for checking a range of sizes."""
        image = operands[0]
        sides = [[min(size, 40) - less for size in image.shape[2:]] for less in (1, 4)]
        crops = (image[(slice(2), ..., *map(slice, it))] for it in sides if min(it, default=0) > 0)
        return ((it.contiguous(), *operands[1:]) for it in crops)

    def holdable(self, problem: P) -> bool:
        """Whether the result is one that channels_last would put in another order."""
        return False

    def follows_layout(self, problem: P) -> bool:
        """Whether stock PyTorch is as good on a channels_last input, and answers in kind."""
        return False

    def passes_layout(self, problem: P) -> bool:
        """Whether a held input always gives a held result."""
        return self.follows_layout(problem)

    def gives_one_tensor(self, problem: P) -> bool:
        return True

    def autocast_dtype(self, device: str) -> torch.dtype | None:
        """What autocast casts the operands to."""
        return None

    def autocasts_within(self, operands: Operands) -> bool:
        """Whether autocast must stay on, because it acts on the steps and not on the operands."""
        return False

    def trial_operands(self, problem: P, operands: Operands) -> Operands:
        """Operands for trying candidates, with which a call has no effect on the model."""
        return operands

    def exercise(self, problem: P, run: Callable[..., Any], operands: Operands) -> Any:
        """Everything that a candidate computes for the problem."""
        return run(*operands)

    def __repr__(self) -> str:
        return f"<operation {self.name}>"


class Bilinear(Operation[P]):
    """An operation that is linear in its input and in its weight, and then adds a bias.

    Its three directions are separate problems. Their operands are:

        forward       input, weight, bias
        grad_input    grad_output, weight, input
        grad_weight   grad_output, weight, input
    """

    directions = ("forward", "grad_input", "grad_weight")
    saves_both = True  # otherwise a gradient gets None for the operand that it is the gradient of

    @abstractmethod
    def grad_bias(self, grad_output: Tensor) -> Tensor: ...

    def groups(self, problem: P) -> int:
        return 1

    def autocast_dtype(self, device: str) -> torch.dtype | None:
        return torch.get_autocast_dtype(device)


class Unary(Operation[P]):
    """An operation that weighs or picks elements of its input. The operands are:

    forward       input, and any constants
    grad_input    grad_output, and indices or None
    """

    directions = ("forward", "grad_input")

    def with_indices(self, problem: P) -> P:
        """The forward problem which also gives the indices that the gradient needs, if any."""
        return problem

    def judge(self, problem: P, operands: Operands) -> Judge:
        """Planes are independent, so the first and the last few stand for all."""

        def some(tensor: Any) -> Any:
            for axis in (0, 1):
                if tensor is not None and (size := tensor.shape[axis]) > 3:
                    picks = torch.tensor([0, size // 2, size - 1], device=tensor.device)
                    tensor = tensor.index_select(axis, picks)
            return tensor

        def as_list(result: Any) -> list[Tensor]:
            return list(result) if isinstance(result, tuple) else [result]

        first, dtype = operands[0], self.reference_dtype(problem)
        few = [
            t.to(dtype) if t is not None and t.is_floating_point() else t
            for t in map(some, operands)
        ]
        smaller = msgspec.structs.replace(
            problem, input=(*few[0].shape[:2], *problem.input[2:]), layout="contiguous"
        )
        expected = as_list(self.candidates[0].run(smaller, few[0].contiguous(), *few[1:]))

        def error_of(result: Any) -> float:
            parts = as_list(result)
            kinds = {(t.shape[:2], t.device) for t in parts}
            if kinds != {(first.shape[:2], first.device)} or parts[0].dtype != first.dtype:
                return float("inf")
            return accuracy.joint_error([*map(some, parts)], expected)

        return error_of

    def reference_dtype(self, problem: P) -> torch.dtype:
        return torch.float64


class ForwardBackward(Operation[P]):
    """An operation whose backward pass depends on what its forward pass saved.

    A candidate for the direction "backward" runs forward on operators that autograd knows.
    """

    directions = ("forward", "backward")

    def updated(self, problem: P) -> tuple[int, ...]:
        """The positions of the operands that a call writes to."""
        return ()

    def reference(self, problem: P) -> Callable[..., Any]:
        """What the judge runs in float64."""
        return self.candidates[0].prepare(problem, problem.layout).run

    def exercise(self, problem: P, run: Callable[..., Any], operands: Operands) -> Any:
        """Two lists: outputs with updated operands, and gradients."""
        updated = self.updated(problem)
        operands = tuple(t.clone() if at in updated else t for at, t in enumerate(operands))
        backward = problem.direction == "backward"
        with torch.set_grad_enabled(backward):
            result = run(*operands)
        outputs = list(result) if isinstance(result, tuple) else [result]
        gradients: list[Tensor] = []
        if backward:
            leaves = [t for t in operands if isinstance(t, Tensor) and t.requires_grad]
            sources = [t for t in outputs if t.requires_grad]
            seeds = [accuracy.pattern_like(t) for t in sources]
            gradients += torch.autograd.grad(sources, leaves, seeds, materialize_grads=True)
        return outputs + [operands[at] for at in updated], gradients

    def judge(self, problem: P, operands: Operands) -> Judge:
        def widen(operand: Any) -> Any:
            if isinstance(operand, Tensor) and operand.is_floating_point():
                wide = operand.detach().double().contiguous()
                return wide.requires_grad_(operand.requires_grad)
            return operand

        expected = self.exercise(problem, self.reference(problem), tuple(map(widen, operands)))
        dtype = operands[0].dtype

        def error_of(actual: Any) -> float:
            if actual[0][0].dtype != dtype:
                return float("inf")
            return max(map(accuracy.joint_error, actual, expected))

        return error_of
