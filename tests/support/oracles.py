"""Finds the oracles. One that is absent skips its test, except in CI, where the test fails."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest


def absent(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def require_modules(*names):
    for name in names:
        if not importlib.util.find_spec(name):
            absent(f"{name} is not installed; the oracle extra has it")


def llama_cpp_program(name):
    return shutil.which(name) or absent(f"llama.cpp's {name} is not on PATH")


def llama_cpp_vocabulary(name):
    return Path(llama_cpp_source(), "models", f"ggml-vocab-{name}.gguf")


def llama_cpp_source():
    source = os.environ.get("LLAMA_CPP_SOURCE")
    if not source or not Path(source, "convert_hf_to_gguf.py").exists():
        absent("LLAMA_CPP_SOURCE does not name a copy of llama.cpp's source")
    return source
