"""Granite 4, dense and with experts: Granite with Mamba-2 in the layers that have no KV heads."""

from dataclasses import replace

import numpy as np

from llathe.formats.fields import Fields
from llathe.formats.folder_scans import convert_mamba2, refuse_step_limits, scan_keys, scan_names
from llathe.formats.model_type import Changes, Keys, Tensors
from llathe.formats.stacks import halves
from llathe.graph import Node
from llathe.models.family import family
from llathe.models.granite import MIXTURE, granite, mixture_keys, scale_keys
from llathe.models.llama import permute_qk
from llathe.models.transformer import Transformer

HAS_ATTENTION = {
    "mamba": False,
    "linear_attention": False,
    "attention": True,
    "full_attention": True,
}
"""By a layer's type, in the older and the newer spelling."""


def extra_keys(config: Fields) -> Keys:
    refuse_step_limits(config)
    kinds = config.array("layer_types", (str,), config.integer("num_hidden_layers"))
    if not set(kinds) <= set(HAS_ATTENTION):
        config.refuse("layer_types", f"a list of {', '.join(HAS_ATTENTION)}")
    kv_heads = config.integer("num_key_value_heads", config.integer("num_attention_heads"))
    heads = config.integer("mamba_n_heads", 128)
    keys = scan_keys(
        heads=heads,
        head_size=config.integer("mamba_expand", 2) * config.integer("hidden_size") // heads,
        groups=config.integer("mamba_n_groups", 1),
        key_size=config.integer("mamba_d_state", 256),
        taps=config.integer("mamba_d_conv", 4),
    )
    counts = [kv_heads if HAS_ATTENTION[kind] else 0 for kind in kinds]
    keys["attention.head_count_kv"] = np.array(counts, np.int32)
    keys["rope.scaling.finetuned"] = config.text("position_embedding_type", "") == "rope"
    if config.integer("num_local_experts", least=0):
        return keys | mixture_keys(config)
    width = config.integer("shared_intermediate_size")
    return keys | scale_keys(config) | {"feed_forward_length": width}


def convert(tensors: Tensors, keys: Keys) -> Changes:
    """Without routed experts, the shared one is the layer's MLP."""
    changes = {**permute_qk(tensors, keys), **convert_mamba2(tensors, keys)}
    for name, tensor in {} if "expert_count" in keys else tensors.items():
        if name.endswith(".ffn_gate_up_shexp.weight"):
            parts = (name.replace("gate_up_shexp", part) for part in ("gate", "up"))
            changes |= {name: None, **dict(zip(parts, halves(tensor), strict=True))}
        elif name.endswith(".ffn_down_shexp.weight"):
            changes |= {name: None, name.replace("_shexp", ""): tensor}
    return changes


@family(
    "granitehybrid",
    replace(
        MIXTURE,
        name="granitemoehybrid",
        defaults={"num_local_experts": 8, "shared_intermediate_size": 1024},
        extra_keys=extra_keys,
        tensor_names={**MIXTURE.tensor_names, **scan_names("mamba")},
        convert=convert,
    ),
)
def granite_hybrid(model: Transformer) -> Node:
    return granite(model)
