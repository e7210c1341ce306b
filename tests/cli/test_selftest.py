"""torchplan selftest: that it passes here, and that it can fail."""

import json
import subprocess
import sys

import pytest

from torchplan.candidates import OPERATIONS
from torchplan.selftest.result import without_paths

KERNELS = """
import os, torch, torchplan

class Linear(torchplan.Candidate):
    ops = ("linear",)
    def run(self, problem, x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias)

@torchplan.register
class Wrong(Linear):
    name = "wrong"
    def run(self, *operands):
        result = super().run(*operands)
        result[..., -1] = 0
        return result

@torchplan.register
class Crashing(Linear):
    name = "crashing"
    def run(self, *operands):
        os.abort()

@torchplan.register
class Raising(Linear):
    name = "raising"
    def run(self, *operands):
        open(os.path.abspath("absent.bin"))

@torchplan.register
class Refusing(Linear):
    name = "refusing"
    def refusals(self, problem):
        yield "needs a quantum computer"

@torchplan.register
class Right(Linear):
    name = "right"
"""


def selftest(folder, *arguments):
    command = [sys.executable, "-m", "torchplan", "selftest", "--device", "cpu", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    verdicts = {it.split()[1]: it.split()[2] for it in done.stdout.splitlines() if it[:4] == "cpu "}
    return done, verdicts, (folder / "torchplan-selftest.json").read_text()


def test_it_tells_wrong_crashing_and_refusing_kernels_from_right_ones(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    expected = dict.fromkeys(["wrong", "crashing", "raising"], "failed")
    expected |= {"refusing": "skipped", "right": "passed", "streams": "skipped"}
    only = (f"--only={name}" for name in expected)
    done, verdicts, text = selftest(tmp_path, "--import", "kernels", *only)
    assert (done.returncode, verdicts) == (1, expected)
    details = {it["subject"]: it.get("detail") for it in json.loads(text)["results"]}
    assert "is off by" in details["wrong"] and "ended its process" in details["crashing"]
    assert "absent.bin" in details["raising"] and tmp_path.name not in text
    assert "FAILED on cpu: crashing on linear forward" in done.stdout


@pytest.mark.native
@pytest.mark.sweep
def test_every_family_and_check_passes_or_is_skipped_here(tmp_path):
    done, verdicts, text = selftest(tmp_path)
    assert done.returncode == 0 and json.loads(text)["verdict"] == "passed", done.stdout
    ran = ("torch", "winograd", "direct", "int16", "replay", "recurrent", "determinism")
    assert {verdicts[name] for name in ran} == {"passed"}
    assert {verdicts[name] for name in ("cudnn", "memory", "graphs", "placement")} == {"skipped"}
    passed = (it["what"].split() for it in json.loads(text)["results"] if it["status"] == "passed")
    reached = {(words[0], *words[3:4]) for words in passed}
    ours = (it for op in OPERATIONS.values() for it in op.candidates if it.native)
    portable = (
        it for it in ours if it.family not in ("avx2", "bfloat16") and it.name != "int8.vnni"
    )
    assert {(it.name, each) for it in portable for each in it.directions} <= reached


def test_unknown_names_are_refused(command):
    status, _, error = command("selftest --only winogard")
    assert status == 2 and "Did you mean 'winograd'" in error


@pytest.mark.parametrize("path", ["/home/a b/lib/x.so", "~/project/x.so", r"C:\Users\me\x.so"])
def test_no_folder_is_named(path):
    assert without_paths(f"cannot open '{path}' at 1/2") == "cannot open '.../x.so' at 1/2"
