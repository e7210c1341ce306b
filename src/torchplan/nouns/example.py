"""Call: what a user's example stands for. Every verb reads its examples here."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torchplan.common.trees import map_leaves
from torchplan.errors import UsageError


class Call(NamedTuple):
    """The model's arguments, or else a function that takes the model."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}
    function: Callable[[nn.Module], Any] | None = None

    def on(self, model: nn.Module) -> Any:
        return self.function(model) if self.function else model(*self.args, **self.kwargs)

    def calls_of_forward(self, model: nn.Module) -> list["Call"]:
        """A function is run to find them, and their tensors are copied."""
        calls: list[Call] = []

        def record(_: nn.Module, *arguments: Any) -> None:
            calls.append(Call(*map_leaves(_copied, arguments)))

        if not self.function:
            return [self]
        with model.register_forward_pre_hook(record, with_kwargs=True, prepend=True):
            self.function(model)
        return calls


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def decode(example: Any, model: nn.Module) -> Call:
    if isinstance(example, Call):
        return example
    if isinstance(example, Mapping):
        return Call((), dict(example))
    if isinstance(example, Tensor | list | PackedSequence):
        return Call((example,), {})
    if isinstance(example, tuple):
        return Call(tuple(example), {})
    if callable(example) and not isinstance(example, nn.Module):
        return Call((), {}, example)
    raise UsageError(
        "An example is a tensor, a tuple of arguments, a mapping of keyword arguments or a "
        f"function that takes the model. Got {type(example).__name__}: if that is the model's one "
        f"argument, put it in a tuple.{hint_for_text(example, model)}"
    )


def hint_for_text(example: Any, model: nn.Module) -> str:
    """A sentence to append if the example is raw text, which a forward method rarely takes."""
    while isinstance(example, list | tuple) and example:
        example = example[0]
    if not isinstance(example, str):
        return ""
    tokenized = "m(**tokenizer(texts, return_tensors='pt', padding=True))"
    call = "m.encode(texts)" if hasattr(model, "encode") else tokenized
    return f" For text, give a function that calls the model as you do: lambda m: {call}"
