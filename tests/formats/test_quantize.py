"""The mixes of types, `quant=`, and `llathe quantize` with the file that it writes."""

import os
import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support.tiny import MERGES, TOKENS, tiny_weights, write_tiny_gguf, write_tiny_mixtral
from support.tiny_folder import write_tiny_folder
from tokenizers import Tokenizer, models, pre_tokenizers

import llathe
from llathe.cli.main import main
from llathe.formats import gguf_writer
from llathe.formats.gguf_writer import write_gguf
from llathe.formats.quantize import quantize_checkpoint
from llathe.formats.tensor import Tensor
from llathe.models import open_checkpoint


@pytest.fixture
def source(tmp_path):
    return write_tiny_gguf(tmp_path / "float.gguf")


@pytest.fixture
def folder(tmp_path):
    folder = write_tiny_folder(tmp_path / "folder")
    ids = {token: index for index, token in enumerate(TOKENS)}
    tokenizer = Tokenizer(models.BPE(ids, [tuple(merge.split(" ")) for merge in MERGES]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def quantize(*arguments):
    return main(["quantize", *map(str, arguments)])


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def types_in(tmp_path, name, **options):
    checkpoint = open_checkpoint(write_tiny_gguf(tmp_path / "mix.gguf", **options))
    tensors = quantize_checkpoint(checkpoint, name).tensors
    return {key.removesuffix(".weight"): tensor.type.name for key, tensor in tensors.items()}


def test_about_half_of_the_layers_are_boosted(tmp_path):
    types = types_in(tmp_path, "q4_k_m", layers=16, width=256)
    boosted = [layer for layer in range(16) if types[f"blk.{layer}.attn_v"] == "Q6_K"]
    assert boosted == [0, 1, 4, 7, 10, 13, 14, 15]
    usual = ["token_embd", "blk.2.attn_v", "blk.0.attn_q", "blk.0.ffn_up"]
    assert {types[name] for name in usual} == {"Q4_K"}
    assert (types["output"], types["output_norm"]) == ("Q6_K", "F32")


@pytest.mark.parametrize(
    ("name", "narrow"), [("Q4_K_M", "Q5_0"), ("Q5_K", "Q5_1"), ("Q6_K", "Q8_0")]
)
def test_awkward_widths_fall_back(tmp_path, name, narrow):
    types = types_in(tmp_path, name, hidden=40)
    assert (types["blk.0.ffn_up"], types["output"]) == (narrow, "Q8_0")
    assert types["blk.0.ffn_down"] == "F16"


def test_tied_embeddings_stay_one_tensor_of_the_output_type(tmp_path):
    positions = {"position_embd.weight": np.ones((4, 256), np.float32)}
    types = types_in(tmp_path, "Q4_0", width=256, tied=True, tensors=positions)
    assert (types["token_embd"], types["position_embd"]) == ("Q6_K", "F32")
    assert "output" not in types


@pytest.mark.parametrize(
    ("name", "up", "down", "query"),
    [("Q4_K_M", "Q4_K", "Q8_0", "Q4_K"), ("mxfp4_moe", "MXFP4", "MXFP4", "Q8_0")],
)
def test_experts_are_quantized_and_routers_are_not(tmp_path, name, up, down, query):
    source = write_tiny_mixtral(tmp_path / "float.gguf", layers=1, width=256, hidden=32)
    assert quantize(source, tmp_path / "out.gguf", name) == 0
    original, written = open_checkpoint(source), open_checkpoint(tmp_path / "out.gguf")
    types = {"ffn_up_exps": up, "ffn_down_exps": down, "attn_q": query, "ffn_gate_inp": "F32"}
    for part, type in types.items():
        before, after = (each.tensors[f"blk.0.{part}.weight"] for each in (original, written))
        assert (after.type.name, after.shape) == (type, before.shape)
        assert np.std(after.floats() - before.floats()) < 0.15 * np.std(before.floats())
    with (
        llathe.load(source, name, device="reference") as loaded,
        llathe.load(written.path, device="reference") as read,
    ):
        np.testing.assert_array_equal(loaded.logits([1, 2, 3]), read.logits([1, 2, 3]))


def test_only_the_rows_that_are_asked_for_are_read(source):
    checkpoint, asked = open_checkpoint(source), []
    table = checkpoint.tensors["token_embd.weight"]
    watched = replace(table, source=lambda *rows: asked.append(rows) or table.read(*rows))
    lazy = quantize_checkpoint(replace(checkpoint, tensors={table.name: watched}), "Q8_0")
    lazy.tensors[table.name].read(3, 5)
    assert asked == [(3, 5)]


def test_loading_with_quant_equals_loading_the_written_file(source, tmp_path, capsys):
    assert quantize(source, tmp_path / "out.gguf", "q4_0") == 0
    output = capsys.readouterr()
    assert "15 Q4_0" in output.out
    assert "100%" in output.err
    logits = []
    for path, quant in ((source, "Q4_0"), (tmp_path / "out.gguf", None), (source, None)):
        with llathe.load(path, quant, device="reference") as model:
            logits.append(model.logits([1, 2, 3]))
    np.testing.assert_array_equal(logits[0], logits[1])
    assert not np.array_equal(logits[0], logits[2])


def test_a_folder_gets_its_vocabulary(folder, capsys):
    assert quantize(folder, folder / "out.gguf", "F16") == 0
    assert quantize(folder, folder / "out.gguf", "Q8_0") == 0
    with (
        llathe.load(folder, "Q8_0", device="reference") as original,
        llathe.load(folder / "out.gguf", device="reference") as written,
    ):
        ids = original.tokenize("in the wé  ")
        assert written.tokenize("in the wé  ") == ids
        np.testing.assert_array_equal(written.logits(ids), original.logits(ids))


def test_the_file_depends_on_neither_threads_nor_chunks(source, tmp_path, monkeypatch):
    assert quantize(source, tmp_path / "one", "Q5_K_M", "-t", 1) == 0
    monkeypatch.setattr(gguf_writer, "CHUNK_WEIGHTS", 200)
    assert quantize(source, tmp_path / "three", "Q5_K_M", "-t", 3) == 0
    assert (tmp_path / "one").read_bytes() == (tmp_path / "three").read_bytes()


def test_the_gguf_package_reads_what_was_written(source, tmp_path):
    values = {
        "text": ("é", ["STRING"]),
        "texts": (["a", ""], ["ARRAY", "STRING"]),
        "count": (2**32 - 1, ["UINT32"]),
        "real": (0.5, ["FLOAT32"]),
        "flag": (True, ["BOOL"]),
        "byte": (np.uint8(3), ["UINT8"]),
        "long": (np.int64(-(2**40)), ["INT64"]),
        "double": (np.float64(0.1), ["FLOAT64"]),
        "flags": (np.array([True, False]), ["ARRAY", "BOOL"]),
        "shorts": (np.array([1, -2], np.int16), ["ARRAY", "INT16"]),
    }
    arrays = {"odd": np.arange(3, dtype="f4"), "cube": np.arange(30, dtype="f4").reshape(2, 3, 5)}
    checkpoint = replace(
        open_checkpoint(source),
        metadata={key: value for key, (value, _) in values.items()},
        tensors={name: Tensor.from_floats(name, array) for name, array in arrays.items()},
    )
    write_gguf(tmp_path / "out.gguf", checkpoint)
    reader = gguf.GGUFReader(tmp_path / "out.gguf")
    for key, (value, kinds) in values.items():
        assert [kind.name for kind in reader.fields[key].types] == kinds
        np.testing.assert_array_equal(reader.fields[key].contents(), value)
    for tensor, array in zip(reader.tensors, arrays.values(), strict=True):
        np.testing.assert_array_equal(tensor.data, array, strict=True)


def test_mistakes_get_one_message_and_change_nothing(source, folder, tmp_path, capsys):
    out = tmp_path / "out.gguf"
    out.write_bytes(b"earlier")
    quantized = write_tiny_gguf(tmp_path / "quantized.gguf", type="Q8_0")
    last = tiny_weights()["blk.1.ffn_down.weight"]
    last[-1, -1] = np.nan
    damaged = write_tiny_gguf(tmp_path / "nan.gguf", tensors={"blk.1.ffn_down.weight": last})
    first_shard = write_tiny_gguf(tmp_path / "split.gguf", shard_tensors=15)
    os.link(source, tmp_path / "alias.gguf")
    before = contents(tmp_path)
    for arguments, message in [
        ((source, out, "Q3_K"), "choose from F16, BF16"),
        ((source, out, "Q8_0", "-t", 0), "threads must be"),
        ((quantized, out, "Q4_0"), "already quantized"),
        ((damaged, out, "Q8_0"), "blk.1.ffn_down.weight is damaged"),
        ((source, source, "Q8_0"), "part of the source"),
        ((source, tmp_path / "alias.gguf", "Q8_0"), "part of the source"),
        ((first_shard, tmp_path / "split-00002-of-00002.gguf", "Q8_0"), "part of the source"),
        ((folder, folder / "model.safetensors", "Q8_0"), "part of the source"),
        ((source, folder, "Q8_0"), "not a regular file"),
        ((source, tmp_path / "absent" / "out.gguf", "Q8_0"), "cannot write"),
    ]:
        assert quantize(*arguments) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]
        assert contents(tmp_path) == before


def test_an_interrupted_write_leaves_nothing(source, tmp_path):
    def interrupt(tensor, rows):
        if tensor.name.startswith("blk.1."):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_gguf(tmp_path / "out.gguf", open_checkpoint(source), 2, interrupt)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_full_disk_leaves_nothing(source, tmp_path):
    script = (
        "import resource; from llathe.cli.main import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); raise SystemExit(main())"
    )
    command = [sys.executable, "-c", script, "quantize", source, tmp_path / "out.gguf", "Q8_0"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("llathe: cannot write")
    assert list(tmp_path.iterdir()) == [source]
