"""Qwen3-Next: Qwen3.5-MoE's layers, with neighbouring value heads sharing a query and a key."""

from dataclasses import replace

from llathe.graph import Node
from llathe.models.family import family
from llathe.models.qwen35 import DENSE, convert_layers, delta_net_hybrid, expert_keys, hybrid_keys
from llathe.models.transformer import Transformer


@family(
    "qwen3next",
    replace(
        DENSE,
        name="qwen3_next",
        extra_keys=lambda config: hybrid_keys(config) | expert_keys(config),
        tensor_names={
            **DENSE.tensor_names,
            "linear_attn.in_proj_qkvz": "ssm_in",
            "linear_attn.in_proj_ba": "ssm_ba",
        },
        convert=convert_layers,
    ),
)
def qwen3_next(model: Transformer) -> Node:
    return delta_net_hybrid(model, tiled=False)
