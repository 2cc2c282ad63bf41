"""The cases of Gemma 4 and LFM2, whose layers differ in kind, in heads and in width."""

from support import tiny
from support.families import Case, rope

ARCHITECTURES = {"gemma4", "lfm2", "lfm2moe"}
SLIDING, GLOBAL = "sliding_attention", "full_attention"
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, GLOBAL] * 2,
    "head_dim": 16,
    "global_head_dim": 48,
    "sliding_window": 11,
    "pad_token_id": 0,
    "final_logit_softcapping": 3.0,
    "rms_norm_eps": 0.01,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 200.0},
        GLOBAL: {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.25},
    },
}
UNIFIED = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
DENSE = UNIFIED | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3}
EXPERTS |= {"moe_intermediate_size": 32}
# Each kind has two caches, so that sharing the wrong one shows.
SMALL = GEMMA4 | {"num_hidden_layers": 7, "num_kv_shared_layers": 3, "use_double_wide_mlp": True}
SMALL |= {"layer_types": [SLIDING, GLOBAL, SLIDING, GLOBAL, SLIDING, SLIDING, GLOBAL]}
SMALL |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": len(tiny.TOKENS)}
# In trained models, these weights make up for unscaled scores and for the router's 1 / sqrt(width).
FACTORS = {"self_attn.k_norm.weight": 0.3, "router.scale": 20}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
GEMMA4_TOWERS = {
    "vision_config": TOWER | {"num_key_value_heads": 1, "position_embedding_size": 4},
    "audio_config": TOWER | {"output_proj_dims": 8},
}
UNIFIED_TOWERS = {
    "vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 4},
    "audio_config": {"audio_embed_dim": 8},
}

LFM2 = rope() | {"num_hidden_layers": 4, "norm_eps": 0.01, "conv_L_cache": 4}
LFM2 |= {"layer_types": ["conv", "conv", GLOBAL, "conv"]}
LFM2_DENSE = LFM2 | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.1}
LFM2_MOE = LFM2 | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
LFM2_MOE |= {"num_dense_layers": 1}
LFM2_TOWERS = {"vision_config": TOWER | {"patch_size": 4}, "projector_hidden_size": 8}

CASES = {
    "gemma4": Case("gemma4_text", DENSE, factors=FACTORS),
    "gemma4-moe": Case("gemma4_text", DENSE | EXPERTS, factors=FACTORS),
    "gemma4-e2b": Case("gemma4", SMALL, towers=GEMMA4_TOWERS, factors=FACTORS),
    "gemma4-unified": Case("gemma4_unified", UNIFIED, towers=UNIFIED_TOWERS, factors=FACTORS),
    "lfm2": Case("lfm2", LFM2_DENSE),
    "lfm2-with-images": Case(
        "lfm2_vl", LFM2_DENSE | {"conv_bias": True}, converts=False, towers=LFM2_TOWERS
    ),
    "lfm2-moe": Case("lfm2_moe", LFM2_MOE),
    "lfm2-moe-scaled": Case(
        "lfm2_moe",
        LFM2_MOE | {"norm_topk_prob": False, "routed_scaling_factor": 1.5},
        converts=False,
    ),
}
