"""`llathe quantize` against llama-quantize. benchmarks/accuracy.py does this on real models."""

import numpy as np
import pytest
from support.perplexity import ours, statistics, theirs
from support.tiny import write_tiny_gguf, write_tiny_mixtral

from llathe.formats.quantize import MIXES
from llathe.formats.quantize.encoders import SEARCHED
from llathe.models import open_checkpoint

pytestmark = pytest.mark.oracle

SHAPES = {
    "wide": {"layers": 3, "width": 256, "hidden": 256},
    "tied": {"layers": 9, "width": 256, "hidden": 96, "tied": True},
    "awkward": {"layers": 3, "hidden": 40},
    "70B": {"layers": 80, "width": 256, "hidden": 8, "heads": 2, "kv_heads": 1, "head_size": 4},
    "experts": {"layers": 3, "width": 256, "hidden": 32, "experts": 4},
    "eight experts": {"layers": 1, "width": 256, "hidden": 32, "head_size": 64, "experts": 8},
}


def quantize_with_both(source, name):
    paths = source.with_name("ours.gguf"), source.with_name("theirs.gguf")
    ours("quantize", source, paths[0], name, "-t", 1)
    try:
        theirs("quantize", source, paths[1], name, 1)
    except AssertionError as error:
        if "no tensor type fallback is defined" in str(error):
            pytest.skip(f"this build of llama-quantize refuses such narrow rows in {name}")
        raise
    return paths


@pytest.mark.parametrize("name", MIXES)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_same_types_and_no_more_error(tmp_path, shape, name):
    write = write_tiny_mixtral if "experts" in shape else write_tiny_gguf
    source = write(tmp_path / "float.gguf", **SHAPES[shape])
    original = open_checkpoint(source)
    written, expected = map(open_checkpoint, quantize_with_both(source, name))
    assert written.metadata.keys() == expected.metadata.keys()
    for key, value in expected.metadata.items():
        np.testing.assert_array_equal(written.metadata[key], value, strict=True)
    assert written.tensors.keys() == expected.tensors.keys()
    errors = np.zeros(2)
    for key, tensor in expected.tensors.items():
        assert written.tensors[key].type == tensor.type, key
        if tensor.type.name in SEARCHED:
            weights = original.tensors[key].floats()
            errors += [np.sum((t.floats() - weights) ** 2) for t in (written.tensors[key], tensor)]
        else:
            # Where C fuses a multiply and an add, as on Arm, a rare code rounds the other way.
            assert np.mean(written.tensors[key].read() != tensor.read()) < 1e-3, key
    assert errors[0] <= errors[1]


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K"])
def test_llama_cpp_finds_our_file_as_good_as_its_own(tmp_path, name):
    source = write_tiny_gguf(tmp_path / "float.gguf", **SHAPES["wide"])
    text, base = tmp_path / "text", tmp_path / "base"
    # Random text reaches many embeddings, where prose would lean on the luck of a few.
    text.write_bytes(np.random.default_rng(0).integers(32, 127, 2000, np.uint8).tobytes())
    flags = ["-c", 64, "--chunks", 24, "-t", 1]
    theirs("perplexity", "-m", source, "-f", text, "--kl-divergence-base", base, *flags)
    files = quantize_with_both(source, name)
    written, expected = (statistics(theirs, file, base, *flags)["Mean KLD"][0] for file in files)
    assert 0 < written <= 1.05 * expected
