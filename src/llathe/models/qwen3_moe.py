"""Qwen3-MoE and Qwen3-Coder: Qwen3 with routed experts."""

from llathe.graph import Node
from llathe.models.experts import routed_experts, softmax_router
from llathe.models.family import family
from llathe.models.layers import Transformer
from llathe.models.rotary import rotary


@family("qwen3moe")
def qwen3_moe(model: Transformer) -> Node:
    rotation, router = rotary(model), softmax_router(model)
    x = model.embed()
    for block in model.blocks():
        normed = block.rms_norm(x, "attn_norm")
        x += block.attention(normed, rotation, window=block.window(), qk_norm=True)
        x += routed_experts(block, block.rms_norm(x, "ffn_norm"), "silu", router)
    return model.logits(model.rms_norm(x, "output_norm"))
