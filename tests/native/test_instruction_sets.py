"""What the core finds out about the processor, against what Linux says."""

import platform
from pathlib import Path

import pytest

from torchplan.native import extension


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Other processors have one kernel set.")
def test_each_set_and_its_extensions_are_found_where_the_processor_has_them():
    flags, expected = set(Path("/proc/cpuinfo").read_text().split()), {}
    if {"avx2", "fma", "f16c"} <= flags:
        expected["avx2"] = ("avx_vnni" in flags, False)
    if {"avx512f", "avx512bw"} <= flags:
        expected["avx512"] = ("avx512_vnni" in flags, "avx512_bf16" in flags)
    _, *wider = reversed(extension.kernel_sets.values())
    assert {it.isa: (it.has_vnni, it.has_bfloat16) for it in wider} == expected
