"""The object cache, seen from fresh processes, and the choice of a tier."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import numpy as np
from llathe.jit import Pointer, Work, find_tier, i64, kernel

@kernel
def answer(work: Work, out: Pointer):
    print("traced")
    out.view(i64).store(42)

out = np.zeros(1, np.int64)
answer.specialize(find_tier("generic")).run(1, out=out)
print(out[0])
"""


@pytest.fixture
def run(tmp_path):
    def run(cache=tmp_path / "cache", source=PROGRAM):
        (tmp_path / "program.py").write_text(source)
        command, env = [sys.executable, "program.py"], os.environ | {"LLATHE_CACHE": str(cache)}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).split()

    return run


def test_a_warm_start_does_no_tracing_until_the_source_changes(run):
    assert run() == ["traced", "42"]
    assert run() == ["42"]
    assert run(source=PROGRAM.replace("42", "43")) == ["traced", "43"]


def test_code_is_never_stored_under_a_later_source(run):
    edit = "open(__file__, 'w').write(LATER)\nout ="
    later = PROGRAM.replace("42", "43")
    assert run(source=f"LATER = {later!r}" + PROGRAM.replace("out =", edit)) == ["traced", "42"]
    assert run(source=later) == ["traced", "43"]


def test_a_kernel_from_no_file_is_not_cached(run):
    for answer in ("42", "43"):
        assert run(source=f"exec({PROGRAM.replace('42', answer)!r})") == ["traced", answer]


def test_a_damaged_entry_is_compiled_again_and_mended(run, tmp_path):
    run()
    (entry,) = (tmp_path / "cache").iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-9], whole[:99] + bytes([whole[99] ^ 1]) + whole[100:]):
        entry.write_bytes(damaged)
        assert run() == ["traced", "42"]
        assert entry.read_bytes() == whole


def test_an_unwritable_cache_is_no_error(run, tmp_path):
    assert run(cache=tmp_path / "program.py" / "cache") == ["traced", "42"]
