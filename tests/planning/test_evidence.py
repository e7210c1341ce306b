"""What a remembered time is good for."""

import pytest
import torch

from torchplan.native import system
from torchplan.nouns import machine
from torchplan.planning import evidence


def test_a_models_time_depends_on_the_precision_of_matrix_products():
    flags, key = torch.backends.mkldnn.matmul, evidence.key_of_model({"op": "model"}, "cpu")
    before, flags.fp32_precision = flags.fp32_precision, "bf16"
    try:
        assert evidence.key_of_model({"op": "model"}, "cpu") != key
    finally:
        flags.fp32_precision = before


def test_a_tuple_of_constants_is_part_of_a_kernels_code():
    small, large = (lambda: (4, 4)), (lambda: (8, 8))
    assert evidence._essence([small.__code__]) != evidence._essence([large.__code__])


def test_a_container_has_its_limit_less_what_it_has_taken(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 3000\nfile 1500\n")
    monkeypatch.setattr(system, "_CGROUP", tmp_path)
    assert machine.free_bytes("cpu") == 2000
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.free_bytes("cpu") > 5000


@pytest.mark.parametrize("level", ["job/step", "job", ""])
@pytest.mark.parametrize(
    ("line", "top", "limit", "taken"),
    [
        ("0::", "", "memory.max", "anon"),
        ("4:memory:", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_limit_on_the_processs_group_or_above_it(
    monkeypatch, tmp_path, level, line, top, limit, taken
):
    for group, size in {"job/step": 9000, "job": 9000, "other": 1, level: 5000}.items():
        (folder := tmp_path / top / group).mkdir(parents=True, exist_ok=True)
        (folder / limit).write_text(f"{size}\n")
        (folder / "memory.stat").write_text(f"cache 1500\n{taken} 3000\n")
    (tmp_path / "own").write_text(f"5:cpu,cpuacct:/other\n{line}/job/step\n")
    monkeypatch.setattr(system, "_CGROUP", tmp_path)
    monkeypatch.setattr(system, "_OWN_CGROUPS", tmp_path / "own")
    assert machine.free_bytes("cpu") == 2000
