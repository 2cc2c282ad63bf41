"""What the families' oracle tests share: saved and converted checkpoints, and the comparison."""

import subprocess
import sys
from functools import cache

from support import convert
from support.forward import exact_logits
from support.oracles import llama_cpp_source, require_modules

from llathe.models import build, open_checkpoint

TOLERANCE = 2e-3


def saved_cases(cases, save, root):
    """A function from a case's name to its folder and transformers' logits, made once."""
    require_modules("torch", "transformers")
    return cache(lambda name: (root / name, save(cases[name], root / name)))


def converted_cases(saved, names):
    """Each case's GGUF file, from one run of llama.cpp's converter."""
    source = llama_cpp_source()
    folders = {name: saved(name)[0] for name in names}
    subprocess.run([sys.executable, convert.__file__, source, *folders.values()], check=True)
    return {name: folder.with_suffix(".gguf") for name, folder in folders.items()}


def assert_logits(source, expected, *, tokens, **options):
    checkpoint = open_checkpoint(source)
    assert not [note for note in build(checkpoint).notes if "unused" in note]
    error = abs(exact_logits(checkpoint, tokens, **options) - expected).max() / expected.std()
    print(f"largest error: {error:.1e} of the logits' standard deviation")
    assert error <= TOLERANCE
