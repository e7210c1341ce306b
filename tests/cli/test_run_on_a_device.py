"""torchplan run --device, on a script that was written for the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import copy, sys, torch, simulated
from torch import nn

if "simulate" in sys.argv:
    simulated.install()
    simulated.free[1] = 1 << 33

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh())
        self.head, self.scale = nn.Linear(8, 4), torch.rand(8)
    def forward(self, x):
        return self.head(self.body(x).mean((2, 3)) * self.scale + torch.ones(8))

torch.manual_seed(0)
model, images, labels = Net(), torch.randn(6, 3, 8, 8), torch.arange(6) % 4
average, anchor = copy.deepcopy(model), model.head.weight.detach().clone()
optimizer = torch.optim.Adagrad(model.parameters(), 0.1)  # whose state is made at once
for _ in range(3):
    loss = nn.functional.cross_entropy(model(images), labels)
    loss = loss + (model.head.weight - anchor).square().sum()
    optimizer.zero_grad(), loss.backward(), optimizer.step()
    print(loss.item())
    with torch.no_grad():
        for old, new in zip(average.parameters(), model.parameters()):
            old.lerp_(new, 0.5)
with torch.no_grad():
    print(*model.eval()(images).numpy()[0], average.eval()(images).numpy().sum())
    print(model.body(images).numpy().sum(), model.head.weight.detach().numpy().sum())
print("on", model.head.weight.device, model(images).device, file=sys.stderr)
"""


def run(folder, *arguments):
    (folder / "train.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    environment.pop("TORCHPLAN_DEVICE", None)
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, env=environment)


def test_the_model_moves_and_the_script_prints_the_same(tmp_path):
    plain = run(tmp_path, "train.py")
    moved = run(tmp_path, "-m", "torchplan", "run", "--device", "auto", "train.py", "simulate")
    assert moved.returncode == 0, moved.stderr
    assert "Net runs on sim:1" in moved.stderr and "on sim:1 cpu" in moved.stderr
    ours, stock = ([*map(float, it.stdout.split())] for it in (moved, plain))
    assert len(ours) == 10 and ours == pytest.approx(stock, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    ("device", "status", "said"),
    [("cpu", 0, "stays on the CPU"), ("tpu:9", 2, "no device 'tpu:9'")],
)
def test_without_that_device(tmp_path, device, status, said):
    done = run(tmp_path, "-m", "torchplan", "run", "--device", device, "train.py")
    assert done.returncode == status and said in done.stderr
