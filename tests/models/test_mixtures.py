"""Mixtures of experts in GGUF files and folders: their layouts, and what may be wrong with them."""

import numpy as np
import pytest
from support.forward import exact_logits
from support.tiny import tiny_experts, write_tiny_mixtral
from support.tiny_folder import folder_weights, write_tiny_folder

import llathe
from llathe.errors import ModelError
from llathe.models import build, open_checkpoint

TOKENS = list(range(20))
EXPERTS = {name: values for name, values in tiny_experts().items() if values is not None}
CONFIG = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
CONFIG |= {"rope_theta": 10000}
MODULE = "model.layers.1.block_sparse_moe"
ROUTER = "blk.1.ffn_gate_inp.weight"


def stack(layer, part):
    return EXPERTS[f"blk.{layer}.ffn_{part}_exps.weight"]


def gate_and_up(layer):
    return np.concatenate([stack(layer, "gate"), stack(layer, "up")], 1)


@pytest.fixture
def file(tmp_path):
    return lambda **options: write_tiny_mixtral(tmp_path / "tiny.gguf", **options)


@pytest.fixture
def folder(tmp_path):
    """Writes the same model as `file`. `changes` add or replace tensors, and None removes one."""

    def write(*, stacked=False, config=None, changes=None):
        weights = {name: values for name, values in folder_weights().items() if "mlp." not in name}
        for layer in range(2):
            module = f"model.layers.{layer}.{'mlp' if stacked else 'block_sparse_moe'}"
            weights[f"{module}.gate.weight"] = EXPERTS[f"blk.{layer}.ffn_gate_inp.weight"]
            if stacked:
                weights[f"{module}.experts.gate_up_proj"] = gate_and_up(layer)
                weights[f"{module}.experts.down_proj"] = stack(layer, "down")
                continue
            for name, part in {"w1": "gate", "w2": "down", "w3": "up"}.items():
                for expert, matrix in enumerate(stack(layer, part)):
                    weights[f"{module}.experts.{expert}.{name}.weight"] = matrix
        weights = {n: w for n, w in (weights | (changes or {})).items() if w is not None}
        return write_tiny_folder(tmp_path / "in", config=CONFIG | (config or {}), weights=weights)

    return write


def logits(path):
    checkpoint = open_checkpoint(path)
    assert build(checkpoint).notes == ()
    return exact_logits(checkpoint, TOKENS)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_folder_in_either_layout_agrees_with_the_gguf(file, folder, stacked):
    np.testing.assert_allclose(logits(folder(stacked=stacked)), logits(file()), atol=1e-5)


def test_a_gguf_may_fuse_gate_and_up(file):
    tensors = {f"blk.1.ffn_{part}_exps.weight": None for part in ("gate", "up")}
    tensors["blk.1.ffn_gate_up_exps.weight"] = gate_and_up(1)
    np.testing.assert_array_equal(logits(file(tensors=tensors)), logits(file()))


def test_an_old_gguf_has_a_tensor_for_each_expert(file):
    tensors = {}
    for part in ("gate", "up", "down"):
        tensors[f"blk.1.ffn_{part}_exps.weight"] = None
        tensors |= {f"blk.1.ffn_{part}.{n}.weight": x for n, x in enumerate(stack(1, part))}
    np.testing.assert_array_equal(logits(file(tensors=tensors)), logits(file()))
    with pytest.raises(ModelError, match=r"lacks tensor blk\.1\.ffn_up\.2\.weight"):
        logits(file(tensors=tensors | {"blk.1.ffn_up.2.weight": None}))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("expert_count", 3, "expert_count must be 4, the rows of tensor blk.0.ffn_gate_inp"),
        ("expert_count", 2**31 - 1, "expert_count must be 4"),
        ("expert_count", 0, "lacks tensor blk.0.ffn_up.weight"),
        ("expert_used_count", 5, "expert_used_count must be a whole number from 1 to 4"),
        ("expert_used_count", 0, "expert_used_count must be a whole number from 1 to 4"),
    ],
)
def test_a_wrong_count_in_a_gguf_is_named(file, key, value, message):
    with pytest.raises(ModelError, match=message):
        build(open_checkpoint(file(metadata={f"llama.{key}": value})))


@pytest.mark.parametrize("part", ["gate_inp", "gate_exps", "up_exps", "down_exps"])
def test_a_missing_tensor_or_one_that_lacks_an_expert_is_named(file, part):
    name = f"blk.1.ffn_{part}.weight"
    for values in (None, EXPERTS[name][:3]):
        with pytest.raises(ModelError, match=f"tensor {name}"):
            build(open_checkpoint(file(tensors={name: values})))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {"num_local_experts": 3}}, r"experts\.3\.w1.* gives only 3 experts"),
        ({"config": {"num_local_experts": 5}}, r"lacks tensor .*experts\.4\.w1.* gives 5 experts"),
        ({"config": {"num_local_experts": 5}, "stacked": True}, "expert_count must be 4"),
        ({"config": {"num_experts_per_tok": 5}}, "num_experts_per_tok must be .* from 1 to 4"),
        ({"changes": {f"{MODULE}.experts.2.w3.weight": None}}, r"lacks tensor .*experts\.2\.w3"),
        (
            {"changes": {f"{MODULE}.experts.2.w3.weight": stack(1, "up")[2, 1:]}},
            r"experts\.2\.w3\.weight is F32 \[95, 64\], unlike",
        ),
        ({"changes": {f"{MODULE}.experts.w3.weight": stack(1, "up")}}, "holds both"),
    ],
)
def test_a_folder_whose_experts_do_not_fit_is_refused(folder, options, message):
    with pytest.raises(ModelError, match=message):
        build(open_checkpoint(folder(**options)))


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_damaged_router_is_named(file, value, device):
    router = EXPERTS[ROUTER].copy()
    router[3, 5] = value
    path = file(tensors={ROUTER: router})
    with (
        pytest.raises(ModelError, match=f"router's tensor {ROUTER} holds NaN"),
        llathe.load(path, device=device, threads=1) as model,
    ):
        model.logits(TOKENS)


def test_a_damaged_selection_bias_is_named(file):
    tensors = {"blk.0.exp_probs_b.bias": np.array([0, np.nan, 0, 0], np.float32)}
    with pytest.raises(ModelError, match=r"tensor blk\.0\.exp_probs_b\.bias holds NaN"):
        build(open_checkpoint(file(tensors=tensors)))


def test_a_router_that_is_given_nan_fails_the_request(file):
    path = file(tensors={"blk.1.ffn_norm.weight": np.full(64, np.nan, np.float32)})
    with llathe.load(path, threads=1) as model, pytest.raises(ModelError, match="not finite"):
        model.generate("a", max_tokens=2)
