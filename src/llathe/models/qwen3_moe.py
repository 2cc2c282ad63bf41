"""Qwen3-MoE and Qwen3-Coder: Qwen3 with routed experts."""

from llathe.formats.config import sliding_window_keys
from llathe.formats.fields import Fields
from llathe.formats.model_type import SILU, Keys, ModelType
from llathe.graph import Node
from llathe.models.experts import has_dense_mlp, routed_experts, softmax_router
from llathe.models.family import family
from llathe.models.qwen2_moe import mixture_keys
from llathe.models.rotary import rotary
from llathe.models.transformer import Transformer


def extra_keys(config: Fields) -> Keys:
    """With `use_sliding_window`, every layer uses the window."""
    slides = config.flag("use_sliding_window", False)
    return mixture_keys(config) | (sliding_window_keys(config) if slides else {})


@family(
    "qwen3moe",
    ModelType(
        "qwen3_moe",
        SILU,
        config_names={"num_experts": "num_local_experts"},
        defaults={"sliding_window": 4096},
        extra_keys=extra_keys,
    ),
)
def qwen3_moe(model: Transformer) -> Node:
    rotation, router = rotary(model), softmax_router(model)
    x = model.embed()
    for block in model.blocks():
        normed = block.rms_norm(x, "attn_norm")
        x += block.attention(normed, rotation, window=block.window(), qk_norm=True)
        normed = block.rms_norm(x, "ffn_norm")
        if has_dense_mlp(block):
            x += block.gated_mlp(normed, "silu")
        else:
            x += routed_experts(block, normed, "silu", router)
    return model.logits(model.rms_norm(x, "output_norm"))
