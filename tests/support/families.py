"""Tiny random transformers checkpoints of every family, with the logits that they should give.

Sizes are awkward, windows are shorter than the test, and norms and biases are random, so that
whatever an implementation leaves out shows.
"""

import json
from dataclasses import dataclass, field

import numpy as np

VOCABULARY = 301
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=75).tolist()
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}


@dataclass(frozen=True)
class Case:
    """`converts` is false where llama.cpp's converter drops something that the case relies on."""

    model_type: str
    config: dict = field(default_factory=dict)
    converts: bool = True
    context: int | None = None
    dtype: str = "float32"
    shard_size: str = "1GB"
    mxfp4: bool = False
    towers: dict | None = None
    """The rest of a multimodal config, of which `config` is the text model's part."""
    factors: dict = field(default_factory=dict)
    """For the random weights whose names end in each key."""


def rope(kind="default", theta=500.0, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **parameters}}


def longrope(original, pairs, **parameters):
    factors = {
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.linspace(1.5, 9, pairs).tolist(),
    }
    sizes = {"max_position_embeddings": 512, "original_max_position_embeddings": original}
    return sizes | rope("longrope", **factors, **parameters)


YARN = {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 24, "sliding_window": 11}
GEMMA2 = GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
GEMMA2 |= {"num_hidden_layers": 3}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 7,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
    },
}
DEEP_GEMMA = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
DEEP_GEMMA |= {"head_dim": 16, "query_pre_attn_scalar": 8}
PHI2 = {"hidden_size": 160, "num_attention_heads": 2, "intermediate_size": 640}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}
GRANITE = {"attention_multiplier": 0.4, "embedding_multiplier": 3.0}
GRANITE |= {"residual_multiplier": 0.6, "logits_scaling": 2.5}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
QWEN2_MOE = QWEN_EXPERTS | {"shared_expert_intermediate_size": 56}
QWEN3_MOE = QWEN_EXPERTS | {"head_dim": 40, "norm_topk_prob": True}
QWEN_RARITIES = QWEN_WINDOW | {"mlp_only_layers": [0]}
GPT_OSS = EXPERTS | {"intermediate_size": 64, "head_dim": 16, "sliding_window": 11}
GPT_OSS |= rope("yarn", **YARN, truncate=False)
MINISTRAL = {"head_dim": 24}
MINISTRAL |= rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3)
DEEPSEEK = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
DEEPSEEK |= {"n_shared_experts": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
DEEPSEEK |= {"kv_lora_rank": 40, "q_lora_rank": 56, "num_key_value_heads": 6}
DEEPSEEK |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 20}
GROUPS = {"n_group": 4, "topk_group": 2}
V2_LITE = {"q_lora_rank": None} | rope("yarn", **YARN, mscale=0.707, mscale_all_dim=0.707)
V3 = GROUPS | rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0)

CASES = {
    "llama": Case("llama", rope() | {"rms_norm_eps": 0.01}),
    "llama-tied-bf16": Case("llama", {"tie_word_embeddings": True}, dtype="bfloat16"),
    "llama-sharded-f16": Case("llama", dtype="float16", shard_size="100KB"),
    "llama-biased": Case("llama", {"attention_bias": True}),
    "llama-linear": Case("llama", rope("linear", factor=3.0)),
    "llama-3": Case("llama", rope("llama3", **LLAMA3)),
    "llama-yarn": Case("llama", rope("yarn", **YARN)),
    "llama-yarn-betas": Case("llama", rope("yarn", **YARN, beta_fast=2.0, truncate=False)),
    "llama-yarn-scale": Case("llama", rope("yarn", **YARN, attention_factor=1.4), converts=False),
    "mistral-nemo": Case("mistral", {"head_dim": 40, "sliding_window": None}),
    "mistral-window": Case("mistral", {"sliding_window": 11}, converts=False),
    "qwen2": Case("qwen2", rope() | {"tie_word_embeddings": True}),
    "qwen2-yarn": Case("qwen2", rope("yarn", **YARN)),
    "qwen2-window": Case("qwen2", QWEN_WINDOW, converts=False),
    "qwen3": Case("qwen3", rope() | {"head_dim": 40}),
    "gemma": Case("gemma", {"head_dim": 24, "num_key_value_heads": 1}),
    "gemma2": Case("gemma2", GEMMA2),
    "gemma2-scalar": Case("gemma2", GEMMA2 | {"query_pre_attn_scalar": 9}, converts=False),
    "gemma2-27b": Case("gemma2", GEMMA2 | DEEP_GEMMA | {"num_hidden_layers": 46}),
    "gemma3": Case("gemma3_text", GEMMA3),
    "gemma3-27b": Case("gemma3_text", GEMMA3 | DEEP_GEMMA | {"num_hidden_layers": 62}),
    "gemma3-with-images": Case("gemma3", GEMMA3 | {"query_pre_attn_scalar": 9}, converts=False),
    "phi2": Case("phi", PHI2 | rope(theta=10000.0, partial_rotary_factor=0.4)),
    "phi3": Case("phi3", rope() | {"sliding_window": 11}),
    "phi3-long": Case("phi3", longrope(32, 6, partial_rotary_factor=0.75)),
    "phi3-short": Case("phi3", longrope(80, 8), context=80),
    "starcoder2": Case("starcoder2", rope() | {"norm_epsilon": 0.01}),
    "starcoder2-window": Case("starcoder2", {"sliding_window": 11}, converts=False),
    "gpt2": Case("gpt2", {"n_ctx": 128, "num_key_value_heads": 6, "intermediate_size": 384}),
    "granite": Case("granite", GRANITE),
    "ministral3": Case("ministral3", MINISTRAL),
    "ministral3-with-images": Case("mistral3", MINISTRAL | {"model_type": "ministral3"}),
}
MIXTURES = {
    "mixtral": Case("mixtral", EXPERTS),
    "qwen2-moe": Case("qwen2_moe", QWEN2_MOE),
    "qwen2-moe-window": Case(
        "qwen2_moe", QWEN2_MOE | QWEN_RARITIES | {"norm_topk_prob": True}, converts=False
    ),
    "qwen3-moe": Case("qwen3_moe", QWEN3_MOE),
    "qwen3-moe-window": Case(
        "qwen3_moe", QWEN3_MOE | QWEN_RARITIES | {"norm_topk_prob": False}, converts=False
    ),
    "granite-moe": Case("granitemoe", GRANITE | EXPERTS | {"tie_word_embeddings": True}),
    "granite-moe-shared": Case(
        "granitemoeshared", GRANITE | EXPERTS | {"shared_intermediate_size": 56}
    ),
    "gpt-oss": Case("gpt_oss", GPT_OSS),
    "gpt-oss-mxfp4": Case("gpt_oss", GPT_OSS, mxfp4=True),
    "deepseek-v2-lite": Case("deepseek_v2", DEEPSEEK | V2_LITE),
    "deepseek-v2": Case("deepseek_v2", DEEPSEEK | GROUPS | {"topk_method": "group_limited_greedy"}),
    "deepseek-v3": Case("deepseek_v3", DEEPSEEK | V3),
    "glm": Case("glm4_moe_lite", DEEPSEEK),
}
CASES |= MIXTURES


def save_checkpoint(case, folder):
    """Save the case's model, and return its float32 logits for TOKENS.

    A mixture is saved as its makers publish it, and in `stacked(folder)` as transformers holds it.
    """
    import torch

    torch.manual_seed(0)
    model = _random_model(case)
    packed = _use_mxfp4_experts(model) if case.mxfp4 else {}
    with torch.no_grad():
        logits = model.eval()(torch.tensor([TOKENS])).logits[0].numpy()
    model.to(getattr(torch, case.dtype)).save_pretrained(folder, max_shard_size=case.shard_size)
    if case in MIXTURES.values():
        model.save_pretrained(stacked(folder), save_original_format=False)
    if packed:
        _save_mxfp4_experts(folder, packed)
    return logits


def stacked(folder):
    return folder.with_name(f"{folder.name}-stacked")


def _random_model(case):
    import torch
    import transformers

    settings = json.loads(json.dumps(COMMON | case.config))  # transformers changes its arguments.
    kind = transformers.AutoModelForCausalLM
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    vision = sizes | {"num_hidden_layers": 1, "num_attention_heads": 1}
    if case.model_type == "gemma3":
        settings = {"text_config": settings, "vision_config": vision, "mm_tokens_per_image": 4}
    elif case.model_type == "mistral3":
        settings = {"text_config": settings, "vision_config": vision, "image_token_index": 999}
        kind = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(case.model_type, **settings)
    # Only the eager form applies Gemma 2's soft cap.
    model = kind.from_config(config, attn_implementation="eager")
    biases = [(name, x) for name, x in model.named_buffers() if name.endswith("correction_bias")]
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *biases]:
            if weight.ndim == 1 or name.endswith("_bias"):
                weight += torch.randn_like(weight) / 4
            elif case.model_type == "gpt_oss" and name.endswith("gate_up_proj"):
                weight.normal_(std=0.4)  # Large enough for the gate's clamps to act.
            else:
                inputs = weight.shape[0 if ".c_" in name and case.model_type == "gpt2" else -1]
                weight.normal_(std=inputs**-0.5)
            weight.copy_(weight.to(getattr(torch, case.dtype)))
    return model


def _use_mxfp4_experts(model):
    """Give gpt-oss's experts the values of random blocks, and return those by parameter."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed = {}
    for name, weight in model.named_parameters():
        if weight.ndim == 3:
            experts, inputs, outputs = weight.shape
            shape = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, shape, dtype=torch.uint8)
            weight.data.copy_(convert_moe_packed_tensors(blocks, scales))
            packed[name] = blocks, scales
    return packed


def _save_mxfp4_experts(folder, packed):
    from safetensors.torch import load, save_file

    weights, config = folder / "model.safetensors", folder / "config.json"
    tensors = load(weights.read_bytes())
    for name, (blocks, scales) in packed.items():
        del tensors[name]
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, weights)
    quantization = {"quantization_config": {"quant_method": "mxfp4"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | quantization))


def to_older_layout(config):
    """Rewrite a config as transformers 4 saved it, with no rope_parameters or layer_types."""
    text = config.get("text_config", config)
    text.pop("layer_types", None)
    rope = text.pop("rope_parameters", {})
    if "full_attention" in rope:
        text["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    text |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type", "default")
    text["rope_scaling"] = None if kind == "default" else rope | {"type": kind}
    return config
