"""A declared workspace is what a call takes, or up to a tenth more."""

import sys
from pathlib import Path

import pytest
from support import python

MEASURE = """
import ctypes, sys
sys.path.insert(0, sys.argv[1])
ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # no huge pages, which would round every figure
import memory
for case in sys.argv[2:]:
    print(*memory.one_candidate(*case.split()))
"""
CASES = ["3x3 aten.im2col", "3x3 chunked.large", "21x21 fft.large", "patches gemm.patches"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_estimates_against_the_resident_size():
    benchmarks = Path(__file__).parents[2] / "benchmarks"
    eager = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}
    lines = python(MEASURE, benchmarks, *CASES, **eager).splitlines()
    for case, line in zip(CASES, lines, strict=True):
        declared, measured = map(int, line.split())
        assert measured <= declared <= 1.1 * measured, case
