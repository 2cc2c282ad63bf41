import json
import os
from itertools import combinations

import numpy as np
import pytest
from support.tiny import tiny_weights
from support.tiny_folder import folder_weights, write_tiny_folder

from llathe.errors import ModelError
from llathe.formats.tensor import F16, F32
from llathe.models import open_checkpoint

LLAMA3 = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 256}


def open_tiny(folder, **options):
    return open_checkpoint(write_tiny_folder(folder, **options))


@pytest.mark.parametrize("shards", [1, 3])
def test_tensors_have_ggufs_names_and_row_order(tmp_path, shards):
    tensors, expected = open_tiny(tmp_path, shards=shards).tensors, tiny_weights()
    assert tensors.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(tensors[name].floats().reshape(tensors[name].shape), values)


def test_any_range_of_reordered_rows_can_be_read(tmp_path):
    name = "blk.1.attn_q.weight"
    tensor, expected = open_tiny(tmp_path).tensors[name], tiny_weights()[name]
    for start, stop in [(0, 0), (5, 5), *combinations([0, 1, 15, 16, 17, 33, 63, 64], 2)]:
        np.testing.assert_array_equal(tensor.floats(start, stop), expected[start:stop])


def test_vectors_become_f32_and_matrices_keep_their_type(tmp_path):
    weights = {name: values.astype(np.float16) for name, values in folder_weights().items()}
    tensors = open_tiny(tmp_path, weights=weights).tensors.values()
    assert {(len(tensor.shape), tensor.type) for tensor in tensors} == {(1, F32), (2, F16)}


def test_gpt2s_matrices_are_transposed_and_its_masks_dropped(tmp_path):
    matrix = np.arange(35, dtype=np.float16).reshape(5, 7)
    weights = {"h.0.mlp.c_fc.weight": matrix, "h.0.attn.bias": np.ones((1, 1, 4, 4), bool)}
    weights["h.0.attn.masked_bias"] = np.array(-1e4, np.float32)
    tensors = open_tiny(tmp_path, config={"model_type": "gpt2"}, weights=weights).tensors
    assert list(tensors) == ["blk.0.ffn_up.weight"]
    np.testing.assert_array_equal(tensors["blk.0.ffn_up.weight"].floats(2, 6), matrix.T[2:6])


def test_a_tied_models_output_matrix_is_dropped_only_if_it_is_a_copy(tmp_path):
    weights, tied = folder_weights(), {"tie_word_embeddings": True}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    assert "output.weight" not in open_tiny(tmp_path / "a", config=tied, weights=weights).tensors
    weights["lm_head.weight"][-1, -1] += 1
    assert "output.weight" in open_tiny(tmp_path / "b", config=tied, weights=weights).tensors


def test_an_untied_model_needs_its_output_matrix(tmp_path):
    with pytest.raises(ModelError, match=r"no lm_head\.weight"):
        open_tiny(tmp_path, weights=folder_weights(tied=True))


@pytest.mark.parametrize(
    "config",
    [
        {"rope_theta": 500000, "rope_scaling": LLAMA3},
        {"rope_parameters": LLAMA3 | {"rope_theta": 500000.0}},
        {"rope_parameters": {"full_attention": LLAMA3 | {"rope_theta": 5e5}}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, "rope_scaling": LLAMA3},
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "rope_scaling": None},
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "rope_scaling": {}},
    ],
)
def test_every_layout_of_the_rope_keys_is_read(tmp_path, config):
    checkpoint = open_tiny(tmp_path, config=config)
    assert checkpoint.metadata["llama.rope.freq_base"] == 500000
    factors = checkpoint.tensors["rope_freqs.weight"].floats()[0]
    np.testing.assert_allclose(factors, [1, 1, 3.568, 8, 8, 8, 8, 8], rtol=1e-3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rope_scaling": {"type": "novel"}}, "type must be default or linear.*'novel'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type must be.*'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "lacks factor"),
        ({"model_type": "mamba"}, "'mamba' is not supported; these are: .*llama"),
        ({"rope_theta": None}, "lacks rope_theta"),
        ({"hidden_act": "relu"}, "hidden_act must be silu"),
        ({"model_type": "gpt2", "activation_function": "gelu"}, "must be gelu_new"),
        ({"model_type": "gpt2", "scale_attn_weights": False}, "scale_attn_weights must be true"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention must be false"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized for another engine"),
        ({"hidden_size": "64"}, "hidden_size must be a whole number"),
        ({"num_attention_heads": True}, "num_attention_heads must be a whole number"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be a whole number from 1 to 4096"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a number"),
        ({"head_dim": 24}, "does not divide into rotary heads of size 24"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused(tmp_path, config, message):
    with pytest.raises(ModelError, match=message):
        open_tiny(tmp_path, config=config)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    expected, config = open_tiny(tmp_path).metadata, tmp_path / "config.json"
    config.write_text(config.read_text(), encoding, newline="\r\n")
    assert open_checkpoint(tmp_path).metadata == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"a": 1,}', "not valid JSON.*line 1"),
        ("config.json", b"[" * 100_000, "not valid JSON"),
        ("config.json", b"[]", "does not hold a JSON object"),
        ("config.json", b"<html>", "web page"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", b"\xff" * 20, "header claims 18,446,744,073,709,551,615 bytes"),
    ],
    ids=["comma", "nesting", "list", "page", "pointer", "length"],
)
def test_a_wrong_file_is_named(tmp_path, name, content, message):
    (write_tiny_folder(tmp_path) / name).write_bytes(content)
    with pytest.raises(ModelError, match=f"{name}.*{message}"):
        open_checkpoint(tmp_path)


def test_a_cut_download_gives_both_sizes(tmp_path):
    path = write_tiny_folder(tmp_path) / "model.safetensors"
    size = path.stat().st_size
    os.truncate(path, size - 1)
    with pytest.raises(ModelError, match=f"needs {size:,} bytes, but the file has {size - 1:,}"):
        open_checkpoint(tmp_path)


def test_integer_weights_are_refused(tmp_path):
    with pytest.raises(ModelError, match=r"lm_head\.weight: dtype must be F32 .*not 'I8'"):
        open_tiny(tmp_path, weights={"lm_head.weight": np.ones((2, 2), np.int8)})


def test_a_missing_shard_is_named(tmp_path):
    (write_tiny_folder(tmp_path, shards=3) / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(ModelError, match="model-00002-of-00003"):
        open_checkpoint(tmp_path)


def test_an_index_cannot_lead_out_of_its_folder(tmp_path):
    write_tiny_folder(tmp_path)
    index = write_tiny_folder(tmp_path / "inner", shards=2) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "../model.safetensors"}}))
    with pytest.raises(ModelError, match="a file in the same folder"):
        open_checkpoint(index.parent)


def test_pickles_are_refused(tmp_path):
    (write_tiny_folder(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="save the model as safetensors"):
        open_checkpoint(tmp_path)
