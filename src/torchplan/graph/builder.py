"""Builder: collects the buffers and instructions of a program, and finishes it."""

import itertools
from collections import Counter
from typing import Any, NamedTuple

from torchplan.graph import layout, memory, ops
from torchplan.graph.layout import View
from torchplan.graph.program import ARENA, ARGUMENT, CONSTANT, Constant, Layout, Program, Work
from torchplan.graph.sizes import Dims, Sizes
from torchplan.graph.strided import Strided
from torchplan.graph.words import text_of
from torchplan.native import extension

SLACK = 64  # csrc/core.h's kPointwiseSlack


class _Instruction(NamedTuple):
    name: str
    fields: tuple[Any, ...]  # in the order of csrc/executor/read.cpp
    buffers: list[int]
    work: list[Work]
    reads: int | None = None  # the buffer of a convolution's input, if it could be made in bands
    writes: int | None = None  # and that of its output
    shares: Any = None  # equal for products that could run together


class Builder:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self._places: list[tuple[int, int]] = []
        self._temporaries: dict[int, View] = {}  # the arena's buffers
        self._constants: list[Constant] = []
        self._instructions: list[_Instruction] = []
        self._touched: list[int] = []  # by the instruction that is being made

    def _view(self, place: int, at: int, meta: Strided) -> View:
        self._places.append((place, at))
        return View(len(self._places) - 1, meta)

    def argument(self, position: int, meta: Strided) -> View:
        return self._view(ARGUMENT, position, meta)

    def constant(self, make: Constant, shape: Dims = (1,)) -> View:
        self._constants.append(make)
        return self._view(CONSTANT, len(self._constants) - 1, Strided.dense(shape))

    def temporary(self, meta: Strided) -> View:
        view = self._view(ARENA, 0, meta)
        self._temporaries[view.buffer] = view
        return view

    def in_arena(self, view: View) -> bool:
        """Such a view can be read a little past its end."""
        return view.buffer in self._temporaries

    def is_whole(self, view: View) -> bool:
        """Whether it is a temporary as that was made, and no slice or other shape of one."""
        return self._temporaries.get(view.buffer) is view

    def operand(self, view: View | None, axis: int | None = None) -> Any:
        """For the next instruction. With an `axis`, it is pixels with those channels."""
        if view is None:
            return -1, 0, 0
        self._touched.append(view.buffer)
        stride = 0 if axis is None else view.pixel_stride(axis) or 0
        return view.buffer, view.meta.offset, stride

    def heads(self, view: View | None) -> Any:
        """The same for [batch][head][position][feature]."""
        return self.operand(view), view.meta.strides[:3] if view else (0, 0, 0)

    def emit(self, name: str, fields: tuple[Any, ...], *work: Work, **links: Any) -> None:
        self._instructions.append(_Instruction(name, fields, self._touched, [*work], **links))
        self._touched = []

    def elementwise(self, kind: int, output: View, work: Work, *inputs: View) -> None:
        left, right = inputs[0], inputs[-1]
        loops = layout.loops(output.meta, left.meta, right.meta)
        operands = map(self.operand, (left, None if kind == ops.COPY else right, output))
        self.emit("elementwise", (kind, loops, *operands), work)

    def finish(self, threads: int, in_bands: bool) -> Program:
        code = _together(self._banded(threads) if in_bands else self._instructions)
        spans = {buffer: view.meta.span() for buffer, view in self._temporaries.items()}
        offsets, floats = memory.offsets(spans, (it.buffers for it in code))
        places = [
            (place, offsets.get(buffer, at)) for buffer, (place, at) in enumerate(self._places)
        ]
        words = text_of([(it.name, it.fields) for it in code])
        buffers = [(place, text_of(at)) for place, at in places]
        layout = Layout(text_of(floats + SLACK), buffers)
        return Program(layout, words, threads, self._constants, [it.work for it in code])

    def _banded(self, threads: int) -> list[_Instruction]:
        """Joins convolutions in a row, if the kernels gain by it and nothing else reads between."""
        uses = Counter(buffer for it in self._instructions for buffer in it.buffers)
        runs: list[list[_Instruction]] = []
        for it in self._instructions:
            if it.reads is not None and uses[it.reads] == 2 and runs[-1][-1].writes == it.reads:
                runs[-1].append(it)
            else:
                runs.append([it])
        code = list[_Instruction]()
        for run in runs:
            counts = [0]
            if run[1:]:
                words = extension.core.Words(text_of([it.fields for it in run]))
                counts = words.banded_lengths(extension.kernels, self.sizes.values(), threads)
            while run:
                count = counts[-len(run)]
                stages, run = run[: count or 1], run[count or 1 :]
                code.append(_joined(stages) if count else stages[0])
        return code


def _together(code: list[_Instruction]) -> list[_Instruction]:
    """With products on one input, such as queries, keys and values, as one instruction."""
    joined: list[_Instruction] = []
    for shared, group in itertools.groupby(code, lambda it: it.shares):
        stages = list(group)
        if shared and stages[1:]:
            fields = ([it.fields for it in stages], False)
            buffers = [buffer for it in stages for buffer in it.buffers]
            stages = [_Instruction("products", fields, buffers, [it.work[0] for it in stages])]
        joined += stages
    return joined


def _joined(stages: list[_Instruction]) -> _Instruction:
    between = {it.writes for it in stages[:-1]}
    buffers = [buffer for it in stages for buffer in it.buffers if buffer not in between]
    fields = ([it.fields for it in stages],)
    return _Instruction("banded", fields, buffers, [it.work[0] for it in stages])
