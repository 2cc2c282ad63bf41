"""DeepSeek-V2, V3 and GLM-4.7-Flash: latent attention, and routed experts beside shared ones."""

from dataclasses import replace

from llathe.errors import ModelError
from llathe.formats.fields import Fields
from llathe.formats.folder_experts import expert_keys
from llathe.formats.model_type import SILU, Changes, Keys, ModelType, Tensors
from llathe.formats.rope_config import rope_parameters, yarn_attention_factor
from llathe.graph import Node
from llathe.models.block import Block
from llathe.models.experts import (
    SIGMOID,
    SOFTMAX,
    grouped_router,
    has_dense_mlp,
    routed_experts,
    shared_expert,
)
from llathe.models.family import Layer, family, prediction_head
from llathe.models.latent_attention import LatentSizes, latent_attention, split_keys_and_values
from llathe.models.query_scaling import query_scaling
from llathe.models.rotary import rotary, yarn_magnitude
from llathe.models.transformer import Transformer


def attention_keys(config: Fields) -> Keys:
    latent, rotated = config.integer("kv_lora_rank"), config.integer("qk_rope_head_dim")
    keys: Keys = {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.integer("q_lora_rank", 0, least=0),
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rotated,
        "attention.value_length": latent,
        "attention.key_length_mla": config.integer("qk_nope_head_dim") + rotated,
        "attention.value_length_mla": config.integer("v_head_dim"),
    }
    if mscale_all_dim := rope_parameters(config).number("mscale_all_dim", 0, least=0):
        keys["rope.scaling.yarn_log_multiplier"] = mscale_all_dim / 10
        keys |= yarn_attention_factor(config, mscale_all_dim=1)
    return keys


def mixture_keys(config: Fields) -> Keys:
    grouped = config.text("topk_method") != "greedy"
    sigmoid = config.choice("scoring_func", ("softmax", "sigmoid")) == "sigmoid"
    return expert_keys(config) | {
        "leading_dense_block_count": config.integer("first_k_dense_replace", 0, least=0),
        "expert_feed_forward_length": config.integer("moe_intermediate_size"),
        "expert_shared_count": config.integer("n_shared_experts", 0, least=0),
        "expert_gating_func": SIGMOID if sigmoid else SOFTMAX,
        "expert_weights_norm": config.flag("norm_topk_prob", False),
        "expert_weights_scale": config.number("routed_scaling_factor"),
        "expert_group_count": config.integer("n_group", 1) if grouped else 1,
        "expert_group_used_count": config.integer("topk_group", 1) if grouped else 1,
    }


def split_kv_b(tensors: Tensors, keys: Keys) -> Changes:
    """GGUF has each head's key matrix, transposed, apart from its value matrix."""
    heads = keys["attention.head_count"]
    plain = keys["attention.key_length_mla"] - keys["rope.dimension_count"]
    shape = (heads * (plain + keys["attention.value_length_mla"]), keys["attention.kv_lora_rank"])
    changes: Changes = {}
    for name, tensor in tensors.items():
        if name.endswith(".attn_kv_b.weight"):
            if tensor.shape != shape:
                raise ModelError(f"tensor {name} has shape {list(tensor.shape)}, not {list(shape)}")
            names = name.replace("kv_b", "k_b"), name.replace("kv_b", "v_b")
            changes |= zip(names, split_keys_and_values(tensor, heads, plain), strict=True)
            changes[name] = None
    return changes


V2 = ModelType(
    "deepseek_v2",
    SILU,
    config_names={"qk_rope_head_dim": "head_dim", "n_routed_experts": "num_local_experts"},
    defaults={
        "q_lora_rank": 1536,
        "n_shared_experts": 2,
        "scoring_func": "softmax",
        "topk_method": "greedy",
        "routed_scaling_factor": 1,
    },
    fixed_flags={"rope_interleave": True},
    extra_keys=lambda config: attention_keys(config) | mixture_keys(config),
    tensor_names={
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
        "mlp.gate.e_score_correction": "exp_probs_b",
        **{f"mlp.shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    },
    head_names={},
    convert=split_kv_b,
)
V3_DEFAULTS = {
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
}
GLM_DEFAULTS = V3_DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.8,
    "n_group": 1,
    "topk_group": 1,
}


@family(
    "deepseek2",
    V2,
    replace(V2, name="deepseek_v3", defaults=V3_DEFAULTS),
    replace(V2, name="glm4_moe_lite", defaults=GLM_DEFAULTS),
)
def deepseek2(model: Transformer) -> Node:
    x, layer = model.embed(), layer_of(model)
    for block in model.blocks():
        x = layer(block, x)
    return model.logits(model.rms_norm(x, "output_norm"))


@prediction_head("deepseek2")
def head_layer(block: Block, x: Node) -> Node:
    return layer_of(block.model)(block, x)


def layer_of(model: Transformer) -> Layer:
    # With `mscale_all_dim`, YaRN's magnitude goes to the whole score and not to the rotated part.
    mscale_all_dim = 10 * model.settings.number("rope.scaling.yarn_log_multiplier", 0, least=0)
    rotation = rotary(model, interleaved=True, mscale_all_dim=1 if mscale_all_dim else 0)
    sizes, scaling = LatentSizes.of(model), query_scaling(model)
    scale = yarn_magnitude(model, mscale_all_dim) ** 2 / (sizes.plain + sizes.rotated) ** 0.5

    def layer(block: Block, x: Node) -> Node:
        x += latent_attention(block, block.rms_norm(x, "attn_norm"), rotation, scale, scaling)
        normed = block.rms_norm(x, "ffn_norm")
        if has_dense_mlp(block):
            x += block.gated_mlp(normed, "silu")
        else:
            x += routed_experts(block, normed, "silu", grouped_router(block))
            if model.settings.integer("expert_shared_count", least=0):
                x += shared_expert(block, normed)
        return x

    return layer
