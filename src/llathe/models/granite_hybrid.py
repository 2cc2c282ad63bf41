"""Granite 4, dense and with experts: Granite with Mamba-2 in the layers that have no KV heads."""

from dataclasses import replace

import numpy as np

from llathe.formats.fields import Fields
from llathe.formats.folder_scans import convert_mamba2, refuse_step_limits, scan_keys, scan_names
from llathe.formats.model_type import Changes, Keys, ModelType, Tensors
from llathe.formats.stacks import halves
from llathe.models.family import family
from llathe.models.granite import MIXTURE, granite, mixture_keys, scale_keys
from llathe.models.llama import permute_qk

MAMBA, ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")
"""The types of layers, in the older and the newer spelling."""


def attention_layers(config: Fields) -> list[bool]:
    kinds = config.array("layer_types", (str,), config.integer("num_hidden_layers"))
    if not set(kinds) <= {*MAMBA, *ATTENTION}:
        config.refuse("layer_types", "a list of mamba and attention")
    return [kind in ATTENTION for kind in kinds]


def has_experts(config: Fields) -> bool:
    return config.integer("num_local_experts", 8, least=0) > 0


def granite_keys(config: Fields) -> Keys:
    keys = {"rope.scaling.finetuned": config.text("position_embedding_type", "") == "rope"}
    if has_experts(config):
        return keys | mixture_keys(config)
    width = config.integer("shared_intermediate_size")
    return keys | scale_keys(config) | {"feed_forward_length": width}


def mamba_keys(config: Fields) -> Keys:
    refuse_step_limits(config)
    heads = config.integer("mamba_n_heads", 128)
    keys = scan_keys(
        heads=heads,
        head_size=config.integer("mamba_expand", 2) * config.integer("hidden_size") // heads,
        groups=config.integer("mamba_n_groups", 1),
        key_size=config.integer("mamba_d_state", 256),
        taps=config.integer("mamba_d_conv", 4),
    )
    kv_heads = config.integer("num_key_value_heads", config.integer("num_attention_heads"))
    return keys | {
        "attention.head_count_kv": np.array(attention_layers(config), np.int32) * kv_heads
    }


def convert(tensors: Tensors, keys: Keys) -> Changes:
    """Without routed experts, the shared one is the layer's MLP."""
    changes: Changes = dict(permute_qk(tensors, keys))
    for name, tensor in {} if "expert_count" in keys else tensors.items():
        if name.endswith(".ffn_gate_up_shexp.weight"):
            parts = (name.replace("gate_up_shexp", part) for part in ("gate", "up"))
            changes |= {name: None, **dict(zip(parts, halves(tensor), strict=True))}
        elif name.endswith(".ffn_down_shexp.weight"):
            changes |= {name: None, name.replace("_shexp", ""): tensor}
    return changes


HYBRID = replace(
    MIXTURE,
    name="granitemoehybrid",
    applies=lambda config: not all(attention_layers(config)),
    defaults={"num_local_experts": 8, "shared_intermediate_size": 1024},
    extra_keys=lambda config: granite_keys(config) | mamba_keys(config),
    tensor_names={**MIXTURE.tensor_names, **scan_names("mamba")},
    convert=lambda tensors, keys: convert(tensors, keys) | convert_mamba2(tensors, keys),
)


def without_mamba(*, experts: bool) -> ModelType:
    """Some sizes have only attention, and llama.cpp runs those only as plain Granite."""
    return replace(
        HYBRID,
        applies=lambda config: all(attention_layers(config)) and has_experts(config) == experts,
        extra_keys=granite_keys,
        convert=convert,
    )


family("granitehybrid", HYBRID)(granite)
family("granite", without_mamba(experts=False))(granite)
family("granitemoe", without_mamba(experts=True))(granite)
