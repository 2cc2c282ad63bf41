"""Tiny random transformers checkpoints of the families with Gated DeltaNet or Mamba-2.

Some heads remember every token, the text is longer than a chunk, and groups have several heads.
Rows are multiples of 32 wide, so that the same models can be quantized.
"""

import json

import numpy as np
from support import tiny
from support.families import COMMON, GRANITE, Case, rope, stacked

ARCHITECTURES = {"qwen35", "qwen35moe", "qwen3next"}
ARCHITECTURES |= {"granitehybrid", "nemotron_h", "nemotron_h_moe"}
TOKENS = np.random.default_rng(0).integers(len(tiny.TOKENS), size=75).tolist()
SIZES = COMMON | {"vocab_size": len(tiny.TOKENS), "intermediate_size": 160, "num_hidden_layers": 3}
LAYERS = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}

DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "head_dim": 32}
DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
# Older builds of llama.cpp go by the interval alone. `layer_types` overrules it, as in RARITIES.
NEXT = DELTA_NET | LAYERS | {"full_attention_interval": 2} | rope(partial_rotary_factor=0.25)
QWEN35 = NEXT | rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True)
UNEVEN = {"linear_value_head_dim": 12, "linear_conv_kernel_dim": 3, "attention_bias": True}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 64}
RARITIES = UNEVEN | {"norm_topk_prob": False, "mlp_only_layers": [0], "full_attention_interval": 4}

GRANITE4 = GRANITE | LAYERS | {"mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 16}
GRANITE4 |= {"mamba_chunk_size": 16, "shared_intermediate_size": 64, "num_local_experts": 0}
GRANITE4 |= {"num_experts_per_tok": 0}
GRANITE_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32}
GRANITE_EXPERTS |= {"mamba_n_groups": 1}
WITH_ROPE = rope() | {"position_embedding_type": "rope"}

NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 40, "n_groups": 2, "ssm_state_size": 16}
NEMOTRON |= {"head_dim": 32, "chunk_size": 16, "layer_norm_epsilon": 0.01}
NEMOTRON_EXPERTS = NEMOTRON | {"hybrid_override_pattern": "ME*M", "num_hidden_layers": 4}
NEMOTRON_EXPERTS |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
NEMOTRON_EXPERTS |= {"moe_shared_expert_intermediate_size": 64, "routed_scaling_factor": 1.5}
NEMOTRON |= {"hybrid_override_pattern": "M-*M-", "num_hidden_layers": 5}
LATENT = {"moe_latent_size": 64, "n_group": 4, "topk_group": 2, "norm_topk_prob": False}
BIASES = {"use_bias": True, "mlp_bias": True, "use_conv_bias": False}

CASES = {
    "qwen35": Case("qwen3_5_text", QWEN35 | {"tie_word_embeddings": True}),
    "qwen35-with-images": Case("qwen3_5", QWEN35 | UNEVEN, converts=False, dtype="bfloat16"),
    "qwen35-moe": Case("qwen3_5_moe_text", QWEN35 | QWEN_EXPERTS),
    "qwen35-moe-with-images": Case("qwen3_5_moe", QWEN35 | QWEN_EXPERTS, converts=False),
    "qwen3-next": Case("qwen3_next", NEXT | QWEN_EXPERTS),
    "qwen3-next-rarities": Case("qwen3_next", NEXT | QWEN_EXPERTS | RARITIES, converts=False),
    "granite4": Case("granitemoehybrid", GRANITE4 | {"tie_word_embeddings": True}),
    "granite4-moe": Case("granitemoehybrid", GRANITE4 | GRANITE_EXPERTS),
    "granite4-rope": Case("granitemoehybrid", GRANITE4 | WITH_ROPE, converts=False),
    "granite4-attention-only": Case(
        "granitemoehybrid",
        GRANITE4 | WITH_ROPE | {"layer_types": ["full_attention"] * 3},
    ),
    "granite4-moe-attention-only": Case(
        "granitemoehybrid",
        GRANITE4 | GRANITE_EXPERTS | {"layer_types": ["full_attention"] * 3},
        converts=False,
    ),
    "nemotron-h": Case("nemotron_h", NEMOTRON),
    "nemotron-h-biased": Case("nemotron_h", NEMOTRON | BIASES, converts=False),
    "nemotron-h-moe": Case("nemotron_h", NEMOTRON_EXPERTS),
    "nemotron-h-latent": Case("nemotron_h", NEMOTRON_EXPERTS | LATENT),
}


def save_checkpoint(case, folder):
    """Save the model, and return its float32 logits for TOKENS.

    `folder` is as its makers publish it, and `stacked(folder)` as transformers holds it.
    """
    import torch

    torch.manual_seed(0)
    model = _random_model(case)
    with torch.no_grad():
        logits = model.eval()(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    model.to(getattr(torch, case.dtype)).save_pretrained(folder)
    model.save_pretrained(stacked(folder), save_original_format=False)
    if case.model_type.startswith("qwen"):
        _add_prediction_head(folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(_as_published(json.loads(path.read_text()), case)))
    return logits


def _add_prediction_head(path):
    """A copy of the attention layer. transformers saves none, and the converter wants one."""
    from safetensors.torch import load, save_file

    tensors = load(path.read_bytes())
    for name in [name for name in tensors if ".layers.1." in name]:
        tensors[f"mtp.layers.0.{name.partition('.layers.1.')[2]}"] = tensors[name].clone()
    save_file(tensors, path)


def _as_published(config, case):
    """The older spelling of layers' types, which is also what llama.cpp's converter reads."""
    if case.model_type == "granitemoehybrid":
        names = {"linear_attention": "mamba", "full_attention": "attention"}
        config["layer_types"] = [names.get(kind, kind) for kind in config["layer_types"]]
    elif case.model_type == "nemotron_h":
        del config["layers_block_type"]
        config |= {
            key: case.config[key] for key in ("hybrid_override_pattern", "num_hidden_layers")
        }
        if "n_routed_experts" not in case.config:
            config = {key: value for key, value in config.items() if "expert" not in key}
    return config


def _random_model(case):
    import torch
    import transformers

    settings = json.loads(json.dumps(SIZES | case.config))  # transformers changes its arguments.
    kind = transformers.AutoModelForCausalLM
    if case.model_type in ("qwen3_5", "qwen3_5_moe"):
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
        vision |= {"out_hidden_size": 96, "patch_size": 4, "num_position_embeddings": 4}
        settings = {"text_config": settings, "vision_config": vision}
        kind = transformers.AutoModelForImageTextToText
    elif case.towers:
        settings = {"text_config": settings, **json.loads(json.dumps(case.towers))}
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(transformers.AutoConfig.for_model(case.model_type, **settings))
    learned = ("correction_bias", "expert_bias", "layer_scalar")
    buffers = [(name, x) for name, x in model.named_buffers() if name.endswith(learned)]
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *buffers]:
            if name.endswith("A_log"):
                weight.copy_(torch.linspace(-5, 0.5, len(weight))[torch.randperm(len(weight))])
            elif name.endswith("dt_bias"):
                weight.normal_()
            elif weight.ndim == 1:
                weight += torch.randn_like(weight) / 4
            else:
                weight.normal_(std=weight.shape[-1] ** -0.5)
            for suffix, factor in case.factors.items():
                weight *= factor if name.endswith(suffix) else 1
            weight.copy_(weight.to(getattr(torch, case.dtype)))
    return model
