"""torchplan run, on scripts that know nothing of it."""

import json
import re
import signal
import subprocess
import sys

import pytest

TRAINING = """
import os, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from torch import nn

class Data(torch.utils.data.Dataset):
    def __init__(self):
        self.images, self.blur = torch.randn(28, 3, 16, 16), nn.Conv2d(3, 3, 1)
    def __len__(self):
        return len(self.images)
    def __getitem__(self, at):
        return self.blur(self.images[at]).detach(), at % 4

class Net(nn.Sequential):
    def forward(self, x, scale):
        print("forward")
        return super().forward(x).mean((2, 3)) * scale

if __name__ == "__main__":
    torch.manual_seed(0)
    stem = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.Tanh(), nn.Dropout(0.2)]
    model = Net(*stem, nn.Conv2d(32, 4, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = torch.utils.data.DataLoader(
        Data(), 8, shuffle=True, num_workers=1, multiprocessing_context=sys.argv[1]
    )
    for images, labels in loader:
        loss = nn.CrossEntropyLoss()(model(images, scale=2), labels)
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        print(loss.item())
    with torch.no_grad():
        print(model.eval()(images, 1).sum().item())
    print(torch.get_num_threads(), sys.argv[1:])
    sys.exit(7)
"""


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


def torchplan_run(folder, *arguments):
    return python(folder, "-m", "torchplan", "run", *arguments)


def assert_same_story(done, plain):
    assert done.returncode == plain.returncode == 7, done.stderr
    for line, wanted in zip(done.stdout.splitlines(), plain.stdout.splitlines(), strict=True):
        assert line == wanted or float(line) == pytest.approx(float(wanted), rel=1e-4)


def test_a_training_script_keeps_its_losses_when_tuned_and_when_given_the_plan(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    arguments = ("train.py", "fork", "--tune", "-o", "a b")
    plain = python(tmp_path, *arguments)
    tuned = torchplan_run(tmp_path, "--tune", "-o", "plan.json", *arguments)
    assert_same_story(tuned, plain)
    assert tuned.stderr.count("torchplan: Net: ") == 2  # for training, and for inference
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert "grad_weight" in str(plan["layers"]["4"]) and [*tmp_path.glob("*.json")] == [
        tmp_path / "plan.json"
    ]

    plan["layers"]["4"]["pins"] = [{"candidate": "winograd.f2.small"}]
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    applied = torchplan_run(tmp_path, "--plan", "plan.json", "--explain", "-m", "train", "spawn")
    applied.stdout = applied.stdout.replace("['spawn']", str([*arguments[1:]]))
    assert_same_story(applied, plain)
    assert "winograd.f2.small" in applied.stderr


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("print(__name__, __file__, sys.argv, sys.path[0])", 0),
        ("def f(): 1 / 0\nf()", 1),
        ("sys.exit('a message')", 1),
        ("def (", 1),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM),
        ("signal.signal(2, signal.default_int_handler); os.kill(os.getpid(), 2); input()", -2),
    ],
)
def test_output_and_status_are_the_scripts_own(tmp_path, code, status):
    (tmp_path / "script.py").write_text(f"import os, signal, sys\n{code}\n")
    plain, done = (run(tmp_path, "script.py", "--help") for run in (python, torchplan_run))
    assert (done.returncode, done.stdout) == (status, plain.stdout) and plain.returncode == status
    assert done.stderr == plain.stderr or status == -signal.SIGINT


def test_a_missing_script_or_a_bad_plan_stops_before_anything_runs(tmp_path):
    (tmp_path / "script.py").write_text("print('ran')")
    for arguments, cause in [
        (["absent.py"], "no script"),
        (["--plan", "script.py", "script.py"], "not JSON"),
    ]:
        done = torchplan_run(tmp_path, *arguments)
        assert done.returncode and cause in done.stderr and not done.stdout


WRAPPED = """
import types, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Conv2d(4, 4, 3) for _ in range(2))
        self.forward(torch.zeros(1, 4, 7, 7))
    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))

class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.backend = types.SimpleNamespace(net=Net().eval())
    def forward(self, x):
        return self.backend.net(x)

class Application:
    def __init__(self, model):
        for _ in range(20):
            model(torch.zeros(1, 4, 9, 9))

with torch.no_grad():
    Wrapper()(torch.zeros(1, 4, 11, 11))
    Application(nn.Conv2d(4, 4, 1))
"""


def test_models_are_found_behind_wrappers_and_not_in_a_constructors_dry_run(tmp_path):
    (tmp_path / "script.py").write_text(WRAPPED)
    said = torchplan_run(tmp_path, "--explain", "script.py").stderr
    assert re.findall(r"torchplan: (\w+), forward:", said) == ["Net", "Conv2d"]
    assert "1x4x11x11" in said and "1x4x7x7" not in said
