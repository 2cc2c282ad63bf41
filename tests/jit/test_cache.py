"""The object cache, seen from fresh processes, and the choice of a tier."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import llathe
from llathe.jit.variants import KERNEL_FOLDERS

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


@pytest.mark.parametrize(
    ("kernel", "helper"),
    [("own/kernels/answer", "own/sizes"), ("answer", "sizes"), ("answer", "llathe/formats/sizes")],
    ids=["in its package", "beside its script", "in llathe"],
)
def test_a_change_outside_the_kernels_folder_is_noticed(run, tmp_path, kernel, helper):
    shutil.copytree(Path(llathe.__file__).parent, tmp_path / "llathe")
    (tmp_path / "own/kernels").mkdir(parents=True)
    for package in ("own", "own/kernels"):
        (tmp_path / package / "__init__.py").touch()
    source = f"from {helper.replace('/', '.')} import ANSWER" + PROGRAM.replace("42", "ANSWER")
    (tmp_path / f"{kernel}.py").write_text(source)
    for answer in ("42", "430"):  # Python's own cache goes by size, within a second.
        (tmp_path / f"{helper}.py").write_text(f"ANSWER = {answer}")
        assert run(source=f"import {kernel.replace('/', '.')}") == ["traced", answer]


def test_llathes_own_kernels_import_only_what_their_key_covers():
    package = Path(llathe.__file__).parent
    kernels = [x for x in package.rglob("*.py") if re.search("^@kernel", x.read_text(), re.M)]
    names = [".".join(x.relative_to(package.parent).with_suffix("").parts) for x in kernels]
    code = f"import sys, {', '.join(names)}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    covered = tuple(".".join(x.relative_to(package.parent).parts) for x in KERNEL_FOLDERS)
    others = {
        name for name in modules if name.startswith("llathe.") and not name.startswith(covered)
    }
    assert others == {"llathe.atomic", "llathe.engine", "llathe.errors", "llathe.frozen"}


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
