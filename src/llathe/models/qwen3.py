"""Qwen3: QK norm, which normalizes each head's queries and keys before RoPE."""

from llathe.formats.model_type import SILU, ModelType
from llathe.graph import Node
from llathe.models.family import family
from llathe.models.qwen2 import window_keys
from llathe.models.rotary import rotary
from llathe.models.transformer import Transformer


@family(
    "qwen3",
    ModelType(
        "qwen3", SILU, defaults={"sliding_window": 4096, "head_dim": 128}, extra_keys=window_keys
    ),
)
def qwen3(model: Transformer) -> Node:
    rotation = rotary(model)
    x = model.embed()
    for block in model.blocks():
        normed = block.rms_norm(x, "attn_norm")
        x += block.attention(normed, rotation, window=block.window(), qk_norm=True)
        x += block.gated_mlp(block.rms_norm(x, "ffn_norm"), "silu")
    return model.logits(model.rms_norm(x, "output_norm"))
