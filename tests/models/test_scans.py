"""Models with Gated DeltaNet or Mamba-2: their layouts, their description and damage to them."""

import json

import numpy as np
import pytest
from support.forward import exact_logits
from support.tiny_folder import write_tiny_folder
from support.tiny_hybrid import write_tiny_qwen35

import llathe
from llathe.cli.main import main
from llathe.errors import ModelError
from llathe.formats.quantize import quantize_checkpoint
from llathe.formats.stacks import gather_rows
from llathe.formats.tensor import Tensor
from llathe.jit import select_tier
from llathe.models import build, open_checkpoint

TOKENS = list(range(12))
CONFIGS = {
    "qwen3_5_text": {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_local_experts": 0},
    "nemotron_h": {"hybrid_override_pattern": "M*"},
}


@pytest.fixture
def file(tmp_path):
    def write(family="qwen35", settings=None, **options):
        if family != "qwen35":
            usual = open_checkpoint(write(**options)).metadata
            own = {k.removeprefix("qwen35."): v for k, v in usual.items() if "qwen35." in k}
            settings = own | {"rope.dimension_sections": None} | (settings or {})
        metadata = {f"{family}.{key}": value for key, value in (settings or {}).items()}
        metadata["general.architecture"] = family
        return write_tiny_qwen35(tmp_path / f"{family}.gguf", metadata=metadata, **options)

    return write


@pytest.fixture
def info(monkeypatch):
    """`llathe info`, without the self-test of the processor's kernels."""
    monkeypatch.setattr("llathe.cli.info.trusted_tier", select_tier)
    return lambda *arguments: main(["info", *map(str, arguments)])


def logits(path):
    checkpoint = open_checkpoint(path)
    assert build(checkpoint).notes == ()
    return exact_logits(checkpoint, TOKENS)


def take(path, *names):
    """These matrices of the first layer, and the changes that remove them."""
    tensors, names = open_checkpoint(path).tensors, [f"blk.0.{name}.weight" for name in names]
    return [tensors[name].floats() for name in names], dict.fromkeys(names)


def test_qwen35_may_stack_its_projections(file):
    expected = logits(file())
    (qkv, gate, beta, alpha), tensors = take(
        file(), "attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"
    )
    tensors["blk.0.attn_qkv_gate.weight"] = np.concatenate([qkv, gate])
    tensors["blk.0.ssm_beta_alpha.weight"] = np.concatenate([beta, alpha])
    np.testing.assert_array_equal(logits(file(tensors=tensors)), expected)


def test_qwen3_next_may_order_its_projections_by_group(file):
    def by_group(*matrices):
        return np.concatenate([x.reshape(2, -1, 64) for x in matrices], 1).reshape(-1, 64)

    expected = logits(file("qwen3next"))
    (qkv, gate, beta, alpha), tensors = take(
        file(), "attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"
    )
    tensors["blk.0.ssm_in.weight"] = by_group(*np.split(qkv, [32, 64]), gate)
    tensors["blk.0.ssm_ba.weight"] = by_group(beta, alpha)
    np.testing.assert_array_equal(logits(file("qwen3next", tensors=tensors)), expected)


@pytest.mark.parametrize("head", [[], [False]])
def test_a_list_of_recurrent_layers_overrides_the_interval(file, head):
    settings = {"full_attention_interval": 4, "block_count": 5, "nextn_predict_layers": 1}
    settings["attention.recurrent_layers"] = [True, False, True, False, *head]
    actual = exact_logits(open_checkpoint(file(settings=settings)), TOKENS)
    np.testing.assert_array_equal(actual, logits(file()))


def test_any_range_of_gathered_rows_can_be_read():
    values, rows = np.arange(16, dtype=np.float32).reshape(8, 2), np.array([4, 5, 6, 0, 1, 7, 3])
    gathered = gather_rows("gathered", Tensor.from_floats("whole", values), rows)
    for start in range(8):
        for stop in range(start, 8):
            np.testing.assert_array_equal(gathered.floats(start, stop), values[rows[start:stop]])


def test_quantizing_leaves_the_convolution_and_the_decays(file):
    tensors = quantize_checkpoint(open_checkpoint(file()), "Q8_0").tensors
    types = {name[6:]: t.type.name for name, t in tensors.items() if name.startswith("blk.0.ssm")}
    assert {name for name in types if types[name] != "F32"} == {
        f"ssm_{name}.weight" for name in ("alpha", "beta", "out")
    }


def test_info_counts_the_layers_of_each_kind_and_the_state(file, info, capsys):
    path = file(layers=3, hidden=32)
    assert info(path, "--json") == 0
    model = json.loads(capsys.readouterr().out)["model"]
    assert (model["layers"], model["attention_layers"], model["recurrent_layers"]) == (3, 1, 2)
    assert (model["mlp_width"], model["heads"], model["kv_bytes_per_token"]) == (32, 4, 128)
    # Each of four heads has a 16 by 16 matrix, and three past queries, keys and values.
    assert model["recurrent_bytes_per_sequence"] == 2 * 4 * (16 * 16 + 3 * 48) * 4
    assert info(path) == 0
    assert "2 layers, beside 1 of attention; their state is 12.50 KiB" in capsys.readouterr().out


def test_a_model_may_have_no_attention_at_all(file, info):
    path = file(layers=1)
    assert info(path) == 0
    with llathe.load(path, device="reference") as model:
        tokens = model.generate(TOKENS, max_tokens=1, temperature=0).tokens
    assert tokens == [logits(path)[-1].argmax()]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ssm.state_size": None}, "lacks qwen35.ssm.state_size"),
        ({"ssm.state_size": 8}, r"blk.0.attn_qkv.weight has shape \[128, 64\].*\[96, 64\]"),
        ({"ssm.group_count": 3}, "group_count must be a divisor of the 4"),
        ({"ssm.inner_size": 65}, "inner_size must be a multiple of the 4"),
        ({"ssm.inner_size": 2**30}, "blk.0.attn_qkv.weight has shape"),
        ({"ssm.conv_kernel": 1}, "conv_kernel must be a whole number from 2"),
        ({"ssm.conv_kernel": 3}, "blk.0.ssm_conv1d.weight has shape"),
        ({"full_attention_interval": 0}, "full_attention_interval must be"),
        ({"full_attention_interval": 3}, "lacks tensor blk.1.attn_qkv.weight"),
        ({"attention.recurrent_layers": [True]}, "recurrent_layers must be a list of 4"),
        ({"attention.head_count_kv": [0, 2, 0]}, "head_count_kv must be a list of 4"),
        ({"attention.head_count_kv": [0, -2, 0, 2]}, "head_count_kv must be a list of whole"),
        ({"attention.head_count_kv": [0, 0, 0, 2]}, "layer 1 has attention, but no heads"),
        ({"attention.head_count": [0, 0, 0, 0]}, "head_count must be positive for some layer"),
    ],
)
def test_wrong_settings_are_refused(file, settings, message):
    with pytest.raises(ModelError, match=message):
        build(open_checkpoint(file(settings=settings)))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("ssm_a", None, "lacks tensor blk.2.ssm_a"),
        ("ssm_a", [-1, -1, 1, -1], "blk.2.ssm_a holds a positive decay rate"),
        ("ssm_a", [-1, -1, np.nan, -1], "blk.2.ssm_a holds NaN or infinity"),
        ("ssm_dt.bias", [0, 0, np.inf, 0], "blk.2.ssm_dt.bias holds NaN or infinity"),
        ("ssm_conv1d.weight", np.full((128, 4), np.nan), "ssm_conv1d.weight holds NaN"),
        ("ssm_norm.weight", np.ones(64), r"blk.2.ssm_norm.weight has shape \[64\]"),
    ],
)
def test_damaged_tensors_are_refused(file, name, values, message):
    tensors = {f"blk.2.{name}": None if values is None else np.array(values, np.float32)}
    with pytest.raises(ModelError, match=message):
        build(open_checkpoint(file(tensors=tensors)))


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("qwen3_5_text", {"layer_types": ["mamba", "x"]}, "layer_types must be a list of linear"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "4 recurrent heads do not form 3 equal"),
        ("qwen3_5_text", {}, r"blk.0.ssm_a.weight has shape \[5\].*calls for \[4\]"),
        ("granitemoehybrid", {"layer_types": ["mamba"]}, "layer_types must be a list of 2"),
        ("granitemoehybrid", {"time_step_limit": [0.1, 9]}, r"must be \[0, Infinity\]"),
        ("nemotron_h", {"hybrid_override_pattern": "M?"}, "pattern must be a string of M"),
        ("nemotron_h", {"layers_block_type": []}, "layers_block_type must be a list of mamba"),
        ("nemotron_h", {"mamba_hidden_act": "gelu"}, "mamba_hidden_act must be silu"),
    ],
)
def test_wrong_folders_are_refused(tmp_path, model_type, config, message):
    config = {"model_type": model_type} | CONFIGS[model_type] | config
    weights = {"model.layers.0.linear_attn.A_log": np.zeros(5, np.float32)}
    with pytest.raises(ModelError, match=message):
        open_checkpoint(write_tiny_folder(tmp_path, config=config, weights=weights))
