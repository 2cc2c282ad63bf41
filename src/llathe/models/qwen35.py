"""Qwen3.5, dense and with experts: Gated DeltaNet, and gated attention in every fourth layer."""

from llathe.graph import Node
from llathe.models.block import Block
from llathe.models.experts import gated_shared_expert, has_dense_mlp, routed_experts, softmax_router
from llathe.models.family import family
from llathe.models.rotary import rotary
from llathe.models.scans import delta_net
from llathe.models.transformer import Transformer


@family("qwen35")
@family("qwen35moe")
def qwen35(model: Transformer, *, tiled: bool = True) -> Node:
    # For text, the sections of multimodal RoPE all have the same position: it is plain RoPE.
    rotation = rotary(model)
    x = model.embed()
    for block in model.blocks():
        normed = block.rms_norm(x, "attn_norm")
        if is_recurrent(block):
            x += delta_net(block, normed, tiled=tiled)
        else:
            x += block.attention(normed, rotation, qk_norm=True, gated=True)
        normed = block.rms_norm(x, "post_attention_norm")
        if has_dense_mlp(block):
            x += block.gated_mlp(normed, "silu")
        else:
            x += routed_experts(block, normed, "silu", softmax_router(model))
            x += gated_shared_expert(block, normed)
    return model.logits(model.rms_norm(x, "output_norm"))


def is_recurrent(block: Block) -> bool:
    if flags := block.model.by_layer("attention.recurrent_layers", (bool, int)):
        return bool(flags[block.index])
    return (block.index + 1) % block.model.settings.integer("full_attention_interval", 4) != 0
