"""LFM2 and its mixture of experts: most layers have a gated short convolution for attention."""

from dataclasses import replace

import numpy as np

from llathe.formats.fields import Fields
from llathe.formats.folder_experts import expert_keys
from llathe.formats.model_type import SILU, Changes, Keys, ModelType, Tensors
from llathe.formats.stacks import reshaped
from llathe.formats.transforms import as_float32
from llathe.graph import Convolution, Filter, Multiply, Node
from llathe.models.block import Block
from llathe.models.experts import (
    SIGMOID,
    expert_count,
    has_dense_mlp,
    routed_experts,
    softmax_router,
)
from llathe.models.family import family
from llathe.models.rotary import rotary
from llathe.models.transformer import Transformer


def layer_keys(config: Fields) -> Keys:
    """A layer without KV heads has a convolution."""
    layers = config.integer("num_hidden_layers")
    attends = np.ones(layers, bool)
    if "layer_types" in config:
        kinds = config.array("layer_types", (str,), layers)
        if not set(kinds) <= {"conv", "full_attention"}:
            config.refuse("layer_types", "a list of conv and full_attention")
        attends = np.array(kinds) == "full_attention"
    elif "full_attn_idxs" in config:
        listed = config.array("full_attn_idxs", (int,))
        attends = np.array([layer in listed for layer in range(layers)])
    return {
        "attention.head_count_kv": attends * np.int32(config.integer("num_key_value_heads")),
        "shortconv.l_cache": config.integer("conv_L_cache", 3),
    }


def dense_keys(config: Fields) -> Keys:
    """The config's MLP width is by default a plain MLP's, of which a gated one has two thirds."""
    hidden = config.integer("intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        hidden = int(config.number("block_ffn_dim_multiplier", 1) * (2 * hidden // 3))
        hidden += -hidden % config.integer("block_multiple_of", 256)
    return layer_keys(config) | {"feed_forward_length": hidden}


def mixture_keys(config: Fields) -> Keys:
    keys = layer_keys(config) | expert_keys(config)
    return keys | {
        "leading_dense_block_count": config.integer("num_dense_layers", 2, least=0),
        "expert_feed_forward_length": config.integer("moe_intermediate_size"),
        "expert_gating_func": SIGMOID,
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.number("routed_scaling_factor", 1),
    }


def flatten_filters(tensors: Tensors, keys: Keys) -> Changes:
    """transformers has [channels, 1, taps], and GGUF [channels, taps]."""
    return {
        name: as_float32(reshaped(tensor, tensor.rows))
        for name, tensor in tensors.items()
        if name.endswith(".shortconv.conv.weight")
    }


MATRICES = {"w1": "gate", "w3": "up", "w2": "down"}
DENSE = ModelType(
    "lfm2",
    SILU,
    config_names={
        "norm_eps": "rms_norm_eps",
        "block_ff_dim": "intermediate_size",
        "tie_embedding": "tie_word_embeddings",
    },
    defaults={
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
    extra_keys=dense_keys,
    tensor_names={
        "embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "self_attn.out_proj": "attn_output",
        **{f"conv.{x}": f"shortconv.{x}" for x in ("in_proj", "conv", "out_proj")},
        **{f"feed_forward.{w}": f"ffn_{x}" for w, x in MATRICES.items()},
    },
    skipped_tensors=(r"vision_tower\.", r"modal_projector\."),
    convert=flatten_filters,
)
MIXTURE = replace(
    DENSE,
    name="lfm2_moe",
    config_names={**DENSE.config_names, "num_experts": "num_local_experts"},
    fixed_flags={"use_expert_bias": True},
    extra_keys=mixture_keys,
    tensor_names={
        **DENSE.tensor_names,
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert": "exp_probs_b",
        **{f"feed_forward.experts.{w}": f"ffn_{x}_exps" for w, x in MATRICES.items()},
        **{f"feed_forward.experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate_up", "down")},
    },
)


@family("lfm2", DENSE, replace(DENSE, name="lfm2_vl", section="text_config"))
@family("lfm2moe", MIXTURE)
def lfm2(model: Transformer) -> Node:
    rotation = rotary(model)
    x = model.embed()
    for block in model.blocks():
        normed = block.rms_norm(x, "attn_norm")
        if block.kv_heads:
            x += block.attention(normed, rotation, window=block.window(), qk_norm=True)
        else:
            x += _short_convolution(block, normed)
        normed = block.rms_norm(x, "ffn_norm")
        x += block.gated_mlp(normed, "silu") if has_dense_mlp(block) else _experts(block, normed)
    return model.logits(model.rms_norm(x, "token_embd_norm"))  # It is the final norm.


def _short_convolution(block: Block, x: Node) -> Node:
    """out(C * convolve(B * y)), where B, C and y are projections of x."""
    model, name = block.model, block.named("shortconv")
    b, c, y = model.fused_linear(x, f"{name}.in_proj", *[model.width] * 3)
    taps = model.settings.integer("shortconv.l_cache")
    weight = block.finite("shortconv.conv.weight", model.width, taps)
    mixed = Convolution(Multiply(b, y), Filter(weight, model.bias(f"{name}.conv", model.width)))
    return model.linear(Multiply(c, mixed), f"{name}.out_proj", model.width)


def _experts(block: Block, x: Node) -> Node:
    """Experts are chosen by a sigmoid plus a bias, and weighed by the sigmoid alone."""
    model, settings = block.model, block.model.settings
    if settings.integer("expert_gating_func", SIGMOID) != SIGMOID:
        settings.refuse("expert_gating_func", f"{SIGMOID}, the sigmoid")
    block.finite("exp_probs_b.bias", expert_count(model))  # It is not optional here.
    scale = settings.number("expert_weights_scale", 0, least=0) or 1
    router = replace(softmax_router(model), scoring="sigmoid", scale=scale)
    return routed_experts(block, x, "silu", router)
