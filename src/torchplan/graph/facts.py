"""What is known about each node of a captured graph before it runs."""

from typing import Any, NamedTuple

from torch.fx import Node

from torchplan.common.shapes import Shape


class Facts(NamedTuple):
    """Sizes are those of the call that was captured. A later call may have others."""

    layer: str = ""  # the module that makes the call, named from the captured one
    shape: Shape | None = None  # of a tensor. A tuple of tensors has ()
    number: Any = None  # the value of a size, or of arithmetic on sizes
    sizes: Any = None  # `shape` or `number` in any call: an int, or Python on the graph's symbols
    order: Shape = ()  # of a tensor's axes in memory, the outermost first
    boolean: bool = False  # a tensor of bool on the CPU
    indices: bool = False  # one of int64
    ordinary: bool = False  # float32 on the CPU
    tracked: bool = False  # it has a gradient, in a graph for training
    records: bool = False  # gradients are on when it runs
    narrow: Any = None  # the dtype, of bfloat16 and float16 that are ordinary otherwise
    weight: bool = False  # a parameter or a buffer of the captured module
    tensor: int = 0  # equal for nodes that give the same tensor object
    storage: int = 0  # equal for nodes that share memory
    whole: bool = False  # it covers all of that memory
    written: bool = False  # some node writes to that memory


def facts_of(node: Node) -> Facts:
    return node.meta["facts"]


def sources_of(node: Node) -> list[Node]:
    """The nodes without inputs that it is computed from, or else itself."""
    seen, pending = {node: None}, [node]
    while pending:
        found = [it for it in pending.pop().all_input_nodes if it not in seen]
        seen |= dict.fromkeys(found)
        pending += found
    return [it for it in seen if not it.all_input_nodes]
