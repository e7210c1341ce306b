"""One training step, forward and backward: torchplan against eager PyTorch and torch.compile."""

import copy

import click
import harness
import torch
from models import build
from torch import Tensor, nn

import torchplan
from torchplan.comparing.comparison import OURS, compare
from torchplan.comparing.peers import PEERS
from torchplan.comparing.task import Runner, Task
from torchplan.nouns.example import Call
from torchplan.nouns.machine import Machine

# The batch, and the side of an image or the number of tokens.
STEPS = {
    "resnet18": (16, 128),
    "unet": (4, 128),
    "resnet50": (8, 128),
    "mobilenet_v2": (16, 128),
    "efficientnet_b0": (16, 128),
    "convnext_tiny": (8, 128),
    "yolo11n": (4, 320),
    "minilm": (16, 64),
}
PRETRAINED = {"minilm": "sentence-transformers/all-MiniLM-L6-v2"}


class LowRank(nn.Module):
    """LoRA around a frozen layer."""

    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen, self.dropout = frozen, nn.Dropout(0.05)
        self.down = nn.Linear(frozen.in_features, 8, bias=False)
        self.up = nn.Linear(8, frozen.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(self.dropout(x))) * 2.0


def prepared(name: str) -> tuple[nn.Module, Tensor]:
    """After a `+`, the name may say what is trained: lora, input or head."""
    name, _, trained = name.partition("+")
    batch, size = STEPS.get(name, (16, 64) if name.startswith("hf:") else (8, 128))
    if name in PRETRAINED or name.startswith("hf:"):
        import transformers

        torch.manual_seed(0)
        source = PRETRAINED.get(name, name.removeprefix("hf:"))
        model = transformers.AutoModel.from_pretrained(source, dtype=torch.float32, use_cache=False)
        x = torch.randint(1000, 20000, (batch, size))
    else:
        model, x = build(name, batch, size)
    model.requires_grad_(not trained)
    for module in [*model.modules()] if trained == "lora" else ():
        for part in {"query", "value", "q_proj", "v_proj"} & dict(module.named_children()).keys():
            setattr(module, part, LowRank(getattr(module, part)))
    if trained == "head":
        [it for it in model.modules() if isinstance(it, nn.Linear)][-1].requires_grad_()
    return model.train(trained in ("", "lora")), x.requires_grad_(trained == "input")


def stepper(model: nn.Module, x: Tensor) -> Runner:
    return Task(model, Call((x,)), trains=True).runner()


@click.command(help=__doc__)
@click.option(
    "--models", default=",".join(STEPS), help="Also torchvision's, timm:NAME and hf:NAME."
)
@click.option("--compile/--no-compile", "compiles", default=True)
@click.option("--rounds", default=5)
def main(models: str, compiles: bool, rounds: int) -> None:
    print(f"{Machine.here()}. Milliseconds, and each over torchplan's.\n")
    peers = ["eager", "channels_last", *["compile"] * compiles]
    harness.print_header(
        ["model", "input", "torchplan", *peers, "best eager", "tuning", "difference"]
    )
    notes: list[str] = []
    for name in models.split(","):
        model, x = prepared(name)
        tuned = copy.deepcopy(model)
        outcome = torchplan.tune(tuned, x, backward=True).outcome
        task = Task(model, Call((x,)), trains=True)
        results = compare(task, tuned, {it: PEERS[it] for it in peers}, rounds)
        cells = harness.cells(results, peers, peers[:2])
        facts = [f"{outcome.tuning:.0f} s", f"{results[OURS].difference:.0e}"]
        harness.print_row([name, "x".join(map(str, x.shape)), *cells, *facts])
        notes += harness.faults(name, results)
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
