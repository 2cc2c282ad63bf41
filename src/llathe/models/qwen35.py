"""Qwen3.5, dense and with experts: Gated DeltaNet, and gated attention in every fourth layer."""

from dataclasses import replace

import numpy as np

from llathe.formats.fields import Fields
from llathe.formats.folder_scans import convert_delta_net, scan_keys, scan_names, tile_value_heads
from llathe.formats.model_type import SILU, Changes, Keys, ModelType, Tensors
from llathe.formats.rope_config import rope_parameters
from llathe.graph import Node, Rotary
from llathe.models.block import Block
from llathe.models.experts import gated_shared_expert, has_dense_mlp, routed_experts, softmax_router
from llathe.models.family import family, prediction_head
from llathe.models.gemma import add_one_to_norms
from llathe.models.qwen2_moe import mixture_keys
from llathe.models.rotary import rotary
from llathe.models.scans import delta_net
from llathe.models.transformer import Transformer


def hybrid_keys(config: Fields) -> Keys:
    keys = scan_keys(
        heads=config.integer("linear_num_value_heads", 32),
        head_size=config.integer("linear_value_head_dim", 128),
        groups=config.integer("linear_num_key_heads", 16),
        key_size=config.integer("linear_key_head_dim", 128),
        taps=config.integer("linear_conv_kernel_dim", 4),
    )
    keys["full_attention_interval"] = config.integer("full_attention_interval", 4)
    if "layer_types" in config:
        kinds = config.array("layer_types", (str,), config.integer("num_hidden_layers"))
        if not set(kinds) <= {"linear_attention", "full_attention"}:
            config.refuse("layer_types", "a list of linear_attention and full_attention")
        keys["attention.recurrent_layers"] = np.array(kinds) == "linear_attention"
    return keys


def dense_keys(config: Fields) -> Keys:
    """llama.cpp requires the sections of multimodal RoPE, which text does not need."""
    rope, key = rope_parameters(config), "mrope_section"
    sections = rope.array(key, (int,), 3) if key in rope else [11, 11, 10]
    if not all(0 <= section < 2**31 for section in sections):
        rope.refuse(key, "a list of sizes")
    return hybrid_keys(config) | {"rope.dimension_sections": np.array([*sections, 0], np.int32)}


def expert_keys(config: Fields) -> Keys:
    shared = config.integer("shared_expert_intermediate_size", 512)
    return mixture_keys(config) | {"expert_shared_feed_forward_length": shared}


def convert_layers(tensors: Tensors, keys: Keys) -> Changes:
    """Every norm but DeltaNet's multiplies by 1 + weight."""
    others = {name: tensor for name, tensor in tensors.items() if ".ssm_" not in name}
    return {**add_one_to_norms(others, keys), **convert_delta_net(tensors, keys)}


def convert_and_tile(tensors: Tensors, keys: Keys) -> Changes:
    changes = convert_layers(tensors, keys)
    converted = {name: tensor for name, tensor in {**tensors, **changes}.items() if tensor}
    return {**changes, **tile_value_heads(converted, keys)}


DENSE = ModelType(
    "qwen3_5_text",
    SILU,
    config_names={"num_experts": "num_local_experts"},
    defaults={"head_dim": 256, "partial_rotary_factor": 0.25, "norm_topk_prob": True},
    extra_keys=dense_keys,
    tensor_names={
        **scan_names("linear_attn"),
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "post_attention_layernorm": "post_attention_norm",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    },
    skipped_tensors=(r"(^|\.)visual\.",),
    head_names={
        r"mtp\.layers\.0\.": "",
        r"mtp\.fc\.": "eh_proj.",
        r"mtp\.pre_fc_norm_embedding\.": "enorm.",
        r"mtp\.pre_fc_norm_hidden\.": "hnorm.",
        r"mtp\.norm\.": "shared_head.norm.",
    },
    convert=convert_and_tile,
)
MIXTURE = replace(
    DENSE,
    name="qwen3_5_moe_text",
    fixed_flags={"norm_topk_prob": True},
    extra_keys=lambda config: dense_keys(config) | expert_keys(config),
)


@family("qwen35", DENSE, replace(DENSE, name="qwen3_5", section="text_config"))
@family("qwen35moe", MIXTURE, replace(MIXTURE, name="qwen3_5_moe", section="text_config"))
def qwen35(model: Transformer) -> Node:
    return delta_net_hybrid(model, tiled=True)


def delta_net_hybrid(model: Transformer, *, tiled: bool) -> Node:
    # For text, the sections of multimodal RoPE all have the same position: it is plain RoPE.
    rotation = rotary(model)
    x = model.embed()
    for block in model.blocks():
        normed = block.rms_norm(x, "attn_norm")
        if is_recurrent(block):
            x += delta_net(block, normed, tiled=tiled)
        else:
            x += attention(block, normed, rotation)
        x = add_feed_forward(block, x)
    return model.logits(model.rms_norm(x, "output_norm"))


@prediction_head("qwen35", "qwen35moe", "qwen3next")
def head_layer(block: Block, x: Node) -> Node:
    x += attention(block, block.rms_norm(x, "attn_norm"), rotary(block.model))
    return add_feed_forward(block, x)


def attention(block: Block, x: Node, rotation: Rotary | None) -> Node:
    return block.attention(x, rotation, qk_norm=True, gated=True)


def add_feed_forward(block: Block, x: Node) -> Node:
    normed = block.rms_norm(x, "post_attention_norm")
    if has_dense_mlp(block):
        return x + block.gated_mlp(normed, "silu")
    x += routed_experts(block, normed, "silu", softmax_router(block.model))
    return x + gated_shared_expert(block, normed)


def is_recurrent(block: Block) -> bool:
    if flags := block.model.by_layer("attention.recurrent_layers", (bool, int)):
        return bool(flags[block.index])
    return (block.index + 1) % block.model.settings.integer("full_attention_interval", 4) != 0
