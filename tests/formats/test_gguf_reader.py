import os
import random
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import psutil
import pytest
from support.tiny import tiny_weights, write_tiny_gguf

from llathe.errors import ModelError
from llathe.formats import gguf_reader
from llathe.models import open_checkpoint


@pytest.fixture
def path(tmp_path):
    return write_tiny_gguf(tmp_path / "tiny.gguf", type="Q4_0")


@pytest.fixture
def shards(tmp_path):
    write_tiny_gguf(tmp_path / "x.gguf", shard_tensors=8)
    return sorted(tmp_path.glob("x-*-of-00003.gguf"))


def overwrite(path, offset, data, after=b""):
    """Put `data` `offset` bytes past the end of the first `after`."""
    content = bytearray(path.read_bytes())
    start = content.index(after) + len(after) + offset
    content[start : start + len(data)] = data
    path.write_bytes(content)


@pytest.mark.parametrize("read_ahead", [0, 5, 100, 2**20])
def test_agrees_with_the_gguf_package(path, read_ahead, monkeypatch):
    monkeypatch.setattr(gguf_reader, "READ_AHEAD", read_ahead)
    ours, theirs = open_checkpoint(path), gguf.GGUFReader(path)
    fields = {key: f.contents() for key, f in theirs.fields.items() if not key.startswith("GGUF.")}
    assert {key: np.asarray(value).tolist() for key, value in ours.metadata.items()} == fields
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        assert ours.tensors[tensor.name].shape == tuple(tensor.shape[::-1])
        assert ours.tensors[tensor.name].type.name == tensor.tensor_type.name
        assert ours.tensors[tensor.name].read().tobytes() == tensor.data.tobytes()


@pytest.mark.parametrize("seed", range(20))
def test_any_list_of_strings_is_read_exactly(tmp_path, seed, monkeypatch):
    def stored(data):
        return struct.pack("<Q", len(data)) + data

    generator = random.Random(seed)
    monkeypatch.setattr(gguf_reader, "READ_AHEAD", generator.choice([64, 1000, 2**17]))
    pieces = [b"a", "é語".encode(), b"\xe8", b"\0", bytes(8), stored(b"b"), b"c" * 255, b"c" * 256]
    weights = [10 ** (seed % 5)] * 3 + [1] * 5
    sizes = generator.choices(range(4), [1, *weights[:3]], k=generator.randrange(2000))
    strings = [b"".join(generator.choices(pieces, weights, k=size)) for size in sizes]
    entry = struct.pack("<IIQ", 9, 8, len(strings)) + b"".join(map(stored, strings))
    header = b"GGUF" + struct.pack("<IQQ", 3, 0, 2)
    (tmp_path / "x.gguf").write_bytes(header + stored(b"a") + entry + stored(b"b") + entry)
    expected = [data.decode("utf-8", "replace") for data in strings]
    assert open_checkpoint(tmp_path / "x.gguf").metadata == {"a": expected, "b": expected}


def test_a_file_without_tensors_opens_and_its_values_keep_their_widths(tmp_path):
    kinds = {"uint32": int, "float32": float, "bool": bool}
    others = ["uint8", "int8", "uint16", "int16", "int32", "uint64", "int64", "float64"]
    kinds |= {name: getattr(np, name) for name in others}
    writer = gguf.GGUFWriter(tmp_path / "keys.gguf", "llama")
    for name in kinds:
        getattr(writer, f"add_{name}")(name, 1)
    writer.add_array("flags", [True, False])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    checkpoint = open_checkpoint(tmp_path / "keys.gguf")
    assert not checkpoint.tensors
    assert {name: type(checkpoint.metadata[name]) for name in kinds} == kinds
    assert all(checkpoint.metadata[name] == 1 for name in kinds)
    assert checkpoint.metadata["flags"].dtype == bool


@pytest.mark.parametrize("positional", [True, False])
def test_threads_read_rows_into_arrays_of_their_own(tmp_path, positional, monkeypatch):
    if not positional:
        monkeypatch.delattr(os, "preadv", raising=False)
    tensor = open_checkpoint(write_tiny_gguf(tmp_path / "x.gguf")).tensors["output.weight"]
    expected, starts = tiny_weights()["output.weight"], list(range(270)) * 4
    tensor.read()[:] = 0
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda start: tensor.floats(start, start + 3), starts))
    np.testing.assert_array_equal(results, [expected[start : start + 3] for start in starts])
    assert tensor.read(5, 5).shape == (0, tensor.row_bytes)


def test_the_file_closes_with_its_last_tensor(path):
    def is_open():
        return str(path) in [file.path for file in psutil.Process().open_files()]

    tensor = open_checkpoint(path).tensors["output.weight"]
    assert is_open()
    del tensor
    assert not is_open()


def test_a_file_that_shrinks_is_an_error(path):
    tensor = open_checkpoint(path).tensors["blk.1.ffn_down.weight"]
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ModelError, match="has shrunk"):
        tensor.read()


def test_a_cut_download_gives_both_sizes(path):
    size = path.stat().st_size
    os.truncate(path, size - 1)
    with pytest.raises(ModelError, match=f"ffn_down.weight needs {size:,} .* has {size - 1:,}"):
        open_checkpoint(path)


@pytest.mark.parametrize("claim", [2**33, 2**63, 2**64 - 1])
@pytest.mark.parametrize(
    ("after", "offset"),
    [(b"GGUF", 4), (b"GGUF", 12), (b"GGUF", 20), (b"ggml.tokens", 8), (b"ggml.token_type", 8)],
    ids=["tensors", "keys", "string", "strings", "numbers"],
)
def test_absurd_counts_are_refused_without_allocating(path, after, offset, claim):
    overwrite(path, offset, struct.pack("<Q", claim), after)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match="damaged"):
            open_checkpoint(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_huge_list_is_refused_even_if_the_file_could_hold_it(path, monkeypatch):
    monkeypatch.setattr(gguf_reader, "MOST_ITEMS", 271)
    with pytest.raises(ModelError, match="a list of 272 items"):
        open_checkpoint(path)


def test_a_huge_header_is_refused_even_if_the_file_could_hold_it(path, monkeypatch):
    monkeypatch.setattr(gguf_reader, "MOST_HEADER_BYTES", 20_000)
    overwrite(path, 24, struct.pack("<Q", 30_000))
    with pytest.raises(ModelError, match="header claims to take 30,032 bytes"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>\n<html>", "web page.*/resolve/"),
        (b"tjgg\x03\0\0\0", "old GGML format"),
        (b"PK\x03\x04", "PyTorch"),
        (b"\x02\0\0\0\0\0\0\0{}", "give its folder"),
        (b"GGUF\x01\0\0\0" + bytes(16), "version 1"),
        (b"GGUF\0\0\0\x03" + bytes(16), "big-endian"),
        (b"GGUF\x03", "cut short"),
        (b"hello", "not a GGUF file"),
    ],
)
def test_other_files_are_recognised(tmp_path, content, message):
    (tmp_path / "x.gguf").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        open_checkpoint(tmp_path / "x.gguf")


@pytest.mark.parametrize(
    ("id", "message"),
    [
        (31, "token_embd.weight has the retired type Q4_0_4_4; use the model's Q4_0 file"),
        (34, "token_embd.weight has type TQ1_0, which is not supported"),
        (999, "type number 999"),
        (8, "does not start where the one before it ends"),
        (12, "Q4_K needs a multiple of 256"),
    ],
)
def test_a_wrong_tensor_type_is_named(path, id, message):
    overwrite(path, 20, struct.pack("<I", id), after=b"token_embd.weight")
    with pytest.raises(ModelError, match=message):
        open_checkpoint(path)


@pytest.mark.parametrize("given", range(3))
def test_any_shard_opens_the_whole_model(shards, given):
    checkpoint = open_checkpoint(shards[given])
    assert checkpoint.path == shards[0]
    assert checkpoint.metadata["llama.block_count"] == 2
    assert not [key for key in checkpoint.metadata if key.startswith("split.")]
    for name, values in tiny_weights().items():
        np.testing.assert_array_equal(checkpoint.tensors[name].floats().ravel(), values.ravel())


def test_a_missing_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(ModelError, match=r"missing: .*x-00002-of-00003\.gguf"):
        open_checkpoint(shards[2])


def test_a_renamed_shard_is_explained(shards):
    with pytest.raises(ModelError, match="one of 3 shards"):
        open_checkpoint(shards[0].rename(shards[0].with_name("model.gguf")))


def test_a_shard_in_anothers_place_is_refused(shards):
    shards[2].write_bytes(shards[1].read_bytes())
    with pytest.raises(ModelError, match="is not shard 3 of 3"):
        open_checkpoint(shards[0])


def test_a_shard_of_another_split_is_refused(shards, tmp_path):
    write_tiny_gguf(tmp_path / "y.gguf", shard_tensors=9)
    (tmp_path / "y-00003-of-00003.gguf").replace(shards[2])
    with pytest.raises(ModelError, match=r"should hold 21 tensors.* hold 19"):
        open_checkpoint(shards[0])
