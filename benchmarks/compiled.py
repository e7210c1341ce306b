"""A tuned model under torch.compile and as a package, in Python and in C++.

The C++ times include a round trip through a pipe.
"""

import contextlib
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import harness
import precision_work
import torch
from models import build
from torch import Tensor, nn

import torchplan
from torchplan import cmake
from torchplan.common.accuracy import relative_error
from torchplan.comparing.timing import interleaved
from torchplan.nouns.machine import Machine

HERE = Path(__file__).parent
Runner = Callable[[], object]

MODELS = "resnet18,mobilenet_v3_large,unet,yolo11n,minilm,bert,minilm@0.01"

_FIRST_ANSWER = """
import sys, time, torch
inputs, start = torch.load(sys.argv[2]), time.perf_counter()
import torchplan
package, ready = torchplan.load_package(sys.argv[1]), time.perf_counter()
package(*inputs)
print(time.perf_counter() - start, time.perf_counter() - ready)
"""


class States(nn.Module):
    """An encoder that takes and gives plain tensors."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state


def build_server(folder: Path) -> Path:
    configure = ["-S", HERE / "cpp", "-B", folder, f"-DCMAKE_PREFIX_PATH={cmake.prefix_path()}"]
    for arguments in ([*configure, "-DCMAKE_BUILD_TYPE=Release"], ["--build", folder, "-j", "2"]):
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    return folder / "serve"


def in_cpp(server: Path, files: list[Path], stack: contextlib.ExitStack) -> Runner:
    command = [server, files[0], str(torch.get_num_threads()), files[1]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = stack.enter_context(subprocess.Popen(command, **pipes))

    def run() -> float:
        process.stdin.write(b".")
        process.stdin.flush()
        return float(process.stdout.readline())

    return run


def tuned(work: str, batch: int, side: int | None) -> tuple[nn.Module, tuple[Tensor, ...]]:
    name, _, max_error = work.partition("@")
    if name in ("minilm", "bert"):
        text = precision_work.WORK[name]()
        model = States(text.model).eval()
        examples = [(it["input_ids"], it["attention_mask"]) for it in text.examples]
    else:
        model, x = build(name, batch, side)
        examples = [(x,)]
    torchplan.tune(
        model, *examples[: None if max_error else 1], max_error=float(max_error or 0) or None
    )
    return model, examples[0]


@click.command(help=__doc__)
@click.option("--models", default=MODELS, help="As models.py's, minilm or bert. Add @MAX_ERROR.")
@click.option("--batch", default=1, help="Of the images.")
@click.option("--side", type=int, help="Of the images.")
@click.option("--threads", default=torch.get_num_threads())
@click.option("--rounds", default=21)
@click.option("--dynamic", is_flag=True, help="Let all sizes of the package's inputs vary.")
@click.option("--build-in", type=Path, default=HERE.parent / "build" / "benchmark")
@torch.no_grad()
def main(
    models: str,
    batch: int,
    side: int | None,
    threads: int,
    rounds: int,
    dynamic: bool,
    build_in: Path,
) -> None:
    torch.set_num_threads(threads)
    server = build_server(build_in)
    print(f"{Machine.here()}. Speed is over the tuned eager model's.\n")
    titles = ["model", "eager, ms", "torch.compile", "package", "package in C++", "export"]
    harness.print_header([*titles, "load and first answer", "first request, ms"])
    for name in models.split(","):
        model, inputs = tuned(name, batch, side)
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            files, start = [folder / "model.pt2", folder / "inputs.pt"], time.perf_counter()
            torchplan.export(model, inputs, files[0], dynamic=dynamic)
            exporting = time.perf_counter() - start
            torch.save(inputs, files[1])
            torch.compiler.reset()
            forms = [model, torch.compile(model, fullgraph=True), torchplan.load_package(files[0])]
            runners = [functools.partial(it, *inputs) for it in forms]
            expected = runners[0]()
            errors = [relative_error(run(), expected) for run in runners]
            runners.append(in_cpp(server, files, stack))
            errors.append(float(abs(runners[-1]() - expected.flatten()[0]) / expected.abs().max()))
            assert max(errors) < harness.TOLERANCE, errors
            eager, *others = interleaved(dict(enumerate(runners)), rounds, 0.05).values()
            printed = subprocess.check_output([sys.executable, "-c", _FIRST_ANSWER, *files])
        loading, first = map(float, printed.split())
        speeds = (f"{eager / it:.2f}x" for it in others)
        times = (f"{exporting:.0f} s", f"{loading:.2f} s", f"{1e3 * first:.1f}")
        harness.print_row([name, f"{1e3 * eager:.1f}", *speeds, *times])


if __name__ == "__main__":
    main()
