"""Machine: where evidence holds."""

import os
import time

import msgspec
import torch

import torchplan
from torchplan.common import accuracy
from torchplan.native import extension, private, system


class Machine(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    cpu: str
    threads: int
    torch: str
    kernels: str  # the instruction set of our kernels, or "none"

    @classmethod
    def here(cls) -> "Machine":
        return cls(
            cpu=system.cpu_name(),
            threads=torch.get_num_threads(),
            torch=str(torch.__version__),
            kernels=extension.kernels.isa if extension.kernels else "none",
        )

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        return f"{self.cpu}, {threads}, torch {self.torch}, kernels: {self.kernels}"


def context(device: str, kind: str) -> dict[str, object]:
    """All that a timing of one kind of operation depends on, besides the call itself."""
    facts = msgspec.structs.asdict(Machine.here()) | {
        "torchplan": f"{torchplan.__version__}+{extension.build_id()}",
        "precision": accuracy.float32_precision(kind, device),
        "switches": private.choice_switches(),
    }
    if device == "cuda":
        matmul = torch.backends.cuda.matmul
        facts |= {
            "gpu": torch.cuda.get_device_name(),
            "cudnn": torch.backends.cudnn.version(),
            "cudnn.benchmark": torch.backends.cudnn.benchmark,
            "reduced_sums": (
                matmul.allow_fp16_reduced_precision_reduction,
                matmul.allow_bf16_reduced_precision_reduction,
            ),
        }
    else:
        facts["capability"] = torch.backends.cpu.get_cpu_capability()
        facts["onednn_limit"] = os.environ.get("ONEDNN_MAX_CPU_ISA")
    return facts


class Contention:
    """Whether other programs have kept our threads from running since this was made.

    Threads wait for each other in every parallel call, so timings are then many times too long.
    """

    _MOST_WAITING = 0.25  # of the time, for the average thread
    _BRIEF = 0.02

    def __init__(self) -> None:
        self._started, self._waited = time.perf_counter(), system.seconds_waited()

    def was_high(self) -> bool:
        waited = (system.seconds_waited() - self._waited) / torch.get_num_threads()
        return waited > max(self._MOST_WAITING * (time.perf_counter() - self._started), self._BRIEF)


def free_bytes(device: str) -> int:
    """The memory that can be had on a device right now."""
    if device == "cuda":
        return free_on_card(torch.device("cuda", torch.cuda.current_device()))
    return system.free_memory()


def free_on_card(card: torch.device) -> int:
    """With what torch's allocator has cached, and within the share that this process is allowed."""
    module = getattr(torch, card.type)
    (free, total), taken = module.mem_get_info(card), module.memory_allocated(card)
    share = module.get_per_process_memory_fraction(card) if card.type == "cuda" else 1
    return max(int(min(free + module.memory_reserved(card), share * total)) - taken, 0)
