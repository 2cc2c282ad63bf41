"""Translates Gemma 4's Hugging Face folders, whose layers differ in their heads and MLPs."""

from dataclasses import replace
from typing import Any

import numpy as np

from llathe.formats.config import MOST_HEAD_SIZE, MOST_LAYERS, sliding_window_keys
from llathe.formats.fields import Fields
from llathe.formats.folder_experts import expert_keys
from llathe.formats.model_type import TANH_GELU, Changes, Keys, ModelType, Tensors
from llathe.models.gemma2 import DEFAULTS, GEMMA2

SLIDING, GLOBAL = "sliding_attention", "full_attention"


def adjust_config(config: Fields) -> dict[str, Any]:
    """GGUF's plain keys describe the global layers, where a config's describe the sliding ones."""
    layers = config.integer("num_hidden_layers", most=MOST_LAYERS)
    kinds = [SLIDING if (layer + 1) % 6 else GLOBAL for layer in range(layers)]
    if "layer_types" in config:
        kinds = config.array("layer_types", (str,), layers)
    kinds = [*kinds[:-1], GLOBAL]  # transformers makes the last layer global in any case.
    size, kv_heads = _global_heads(config, kinds)
    # With "vision", only an image's tokens see later ones.
    if config.get("use_bidirectional_attention", False) not in (False, "vision"):
        config.refuse("use_bidirectional_attention", "vision or null")
    return {
        "layer_types": kinds,
        "head_dim": size,
        "sliding_head_dim": config.integer("head_dim", most=MOST_HEAD_SIZE),
        "num_global_key_value_heads": kv_heads,
        "use_bidirectional_attention": False,
    }


def _global_heads(config: Fields, kinds: list[str]) -> tuple[int, int]:
    """The global layers' head size and KV heads, from either of the ways that configs give them."""
    size, kv_heads = config.integer("head_dim"), config.integer("num_key_value_heads")
    if "per_layer_config" not in config:
        if config.flag("attention_k_eq_v", False):
            kv_heads = config.integer("num_global_key_value_heads", kv_heads)
        return config.integer("global_head_dim", 512), kv_heads
    layers = config.section("per_layer_config")
    # A layer's number may be padded with zeros.
    given = {key.lstrip("0") or "0": layers.section(key) for key in layers.values}
    last = given.get(str(len(kinds) - 1), Fields({}, layers.where))
    expected = {str(layer): last.values for layer, kind in enumerate(kinds) if kind == GLOBAL}
    found = {layer: fields.values for layer, fields in given.items() if fields.values}
    known = set(last.values) <= {"head_dim", "num_key_value_heads"}
    if not known or found != (expected if last.values else {}):
        config.refuse("per_layer_config", "one head size and KV head count for all global layers")
    return last.integer("head_dim", size), last.integer("num_key_value_heads", kv_heads)


def extra_keys(config: Fields) -> Keys:
    keys, size = sliding_window_keys(config), config.integer("sliding_head_dim")
    slides = keys["attention.sliding_window_pattern"]
    shared = config.integer("num_kv_shared_layers", 0, least=0, most=len(slides) - 1)
    kv_heads = [config.integer(f"num{kind}_key_value_heads") for kind in ("", "_global")]
    keys |= {
        "attention.key_length_swa": size,
        "attention.value_length_swa": size,
        "rope.dimension_count_swa": size,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": config.integer("hidden_size_per_layer_input", least=0),
        "final_logit_softcapping": config.number("final_logit_softcapping", 0, least=0),
    }
    if len(set(kv_heads)) > 1:
        keys["attention.head_count_kv"] = np.where(slides, *kv_heads).astype(np.int32)
    if config.flag("use_double_wide_mlp", False):
        hidden = config.integer("intermediate_size", most=2**30 - 1)
        widths = [hidden] * (len(slides) - shared) + [2 * hidden] * shared
        keys["feed_forward_length"] = np.array(widths, np.int32)
    if config.flag("enable_moe_block", False):
        keys |= expert_keys(config)
        keys["expert_feed_forward_length"] = config.integer("moe_intermediate_size")
    return keys


def rename_scales(tensors: Tensors, keys: Keys) -> Changes:
    """In GGUF, `scale` takes the place of `weight` in a name."""
    changes: Changes = {}
    for name, tensor in tensors.items():
        if name.endswith(".scale.weight"):
            changes |= {name: None, name.removesuffix(".weight"): tensor}
    return changes


TEXT = ModelType(
    "gemma4_text",
    TANH_GELU,
    config_names={
        "hidden_activation": "hidden_act",
        "num_experts": "num_local_experts",
        "top_k_experts": "num_experts_per_tok",
        "expert_intermediate_size": "moe_intermediate_size",
    },
    defaults={
        **DEFAULTS,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    },
    adjust_config=adjust_config,
    extra_keys=extra_keys,
    tensor_names={
        **GEMMA2.tensor_names,
        "layer_scalar": "layer_output_scale",
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        **{f"post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in (1, 2)},
        **{f"experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate", "up", "gate_up", "down")},
    },
    skipped_tensors=(r"(vision|audio)_(tower|embedder)\.", r"embed_(vision|audio)\."),
    convert=rename_scales,
)
UNIFIED_DEFAULTS = {"sliding_window": 1024, "hidden_size_per_layer_input": 0}
UNIFIED_TEXT = replace(
    TEXT,
    name="gemma4_unified_text",
    defaults={**TEXT.defaults, **UNIFIED_DEFAULTS, "max_position_embeddings": 262144},
)
MODEL_TYPES = (
    TEXT,
    UNIFIED_TEXT,
    replace(TEXT, name="gemma4", section="text_config"),
    replace(UNIFIED_TEXT, name="gemma4_unified", section="text_config"),
)
