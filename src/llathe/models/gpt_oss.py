"""gpt-oss: experts with biases and clamped gates, attention sinks, and alternating windows."""

from llathe.graph import Node
from llathe.models.experts import routed_experts, softmax_router
from llathe.models.family import family
from llathe.models.layers import Transformer
from llathe.models.rotary import rotary


@family("gpt-oss")
def gpt_oss(model: Transformer) -> Node:
    # Most converted files do not say that it was trained without rounding the ends of YaRN's ramp.
    rotation, router = rotary(model, truncate=False), softmax_router(model)
    x = model.embed()
    for block in model.blocks():
        window = block.window(period=2, size=128)
        x += block.attention(block.rms_norm(x, "attn_norm"), rotation, window=window, sinks=True)
        x += routed_experts(block, block.rms_norm(x, "post_attention_norm"), "clamped", router)
    return model.logits(model.rms_norm(x, "output_norm"))
