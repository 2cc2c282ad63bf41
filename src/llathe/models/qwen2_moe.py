"""Qwen2-MoE: Qwen2 with routed experts, and a shared expert that has a gate of its own."""

import numpy as np

from llathe.formats.config import sliding_window_keys
from llathe.formats.fields import Fields
from llathe.formats.folder_experts import expert_keys
from llathe.formats.model_type import SILU, Keys, ModelType
from llathe.graph import Node
from llathe.models.experts import gated_shared_expert, has_dense_mlp, routed_experts, softmax_router
from llathe.models.family import family
from llathe.models.rotary import rotary
from llathe.models.transformer import Transformer


def mixture_keys(config: Fields) -> Keys:
    return expert_keys(config) | {
        "expert_feed_forward_length": config.integer("moe_intermediate_size"),
        "expert_weights_norm": config.flag("norm_topk_prob", False),
    }


def extra_keys(config: Fields) -> Keys:
    """With `use_sliding_window`, the even layers below `max_window_layers` use the window."""
    keys = mixture_keys(config)
    keys["expert_shared_feed_forward_length"] = config.integer("shared_expert_intermediate_size")
    if config.flag("use_sliding_window", False):
        layers = np.arange(config.integer("num_hidden_layers"))
        pattern = (layers % 2 == 0) & (layers < config.integer("max_window_layers", 28, least=0))
        keys |= {"attention.sliding_window_pattern": pattern} | sliding_window_keys(config)
    return keys


@family(
    "qwen2moe",
    ModelType(
        "qwen2_moe",
        SILU,
        config_names={"num_experts": "num_local_experts"},
        defaults={"sliding_window": 4096},
        extra_keys=extra_keys,
        tensor_names={
            "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
            **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
        },
    ),
)
def qwen2_moe(model: Transformer) -> Node:
    rotation, router = rotary(model), softmax_router(model, renormalize=False)
    x = model.embed()
    for block in model.blocks():
        x += block.attention(block.rms_norm(x, "attn_norm"), rotation, window=block.window())
        normed = block.rms_norm(x, "ffn_norm")
        if has_dense_mlp(block):
            x += block.gated_mlp(normed, "silu")
        else:
            x += routed_experts(block, normed, "silu", router)
            x += gated_shared_expert(block, normed)
    return model.logits(model.rms_norm(x, "output_norm"))
