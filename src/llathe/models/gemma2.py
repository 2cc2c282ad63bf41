"""Gemma 2: norms before and after each sublayer, soft caps, and a window in every other layer."""

import math
from dataclasses import replace

from llathe.formats.config import sliding_window_keys
from llathe.formats.fields import Fields
from llathe.formats.model_type import TANH_GELU, Keys
from llathe.graph import Node
from llathe.models.family import family
from llathe.models.gemma import GEMMA
from llathe.models.rotary import rotary
from llathe.models.transformer import Transformer


def attention_keys(config: Fields) -> Keys:
    """The attention scale, both soft caps and the sliding window."""
    keys = {"attention.scale": 1 / math.sqrt(config.number("query_pre_attn_scalar", 256))}
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        keys[cap] = config.number(cap, 0, least=0)
    return keys | sliding_window_keys(config)


DEFAULTS = {
    **GEMMA.defaults,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
}
GEMMA2 = replace(
    GEMMA,
    name="gemma2",
    activations=TANH_GELU,
    defaults=DEFAULTS | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    extra_keys=attention_keys,
    tensor_names={
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    },
)


@family("gemma2", GEMMA2)
def gemma2(model: Transformer) -> Node:
    rotation = rotary(model)
    # Converted files do not say that the 27B model, which has 46 layers, scales differently.
    scale = (model.heads / model.width) ** 0.5 if model.depth == 46 else None
    score_cap = model.settings.number("attn_logit_softcapping", 50, least=0)
    logit_cap = model.settings.number("final_logit_softcapping", 30, least=0)
    x = model.embed(scale=model.width**0.5)
    for block in model.blocks():
        window = block.window(period=2, size=4096)
        y = block.rms_norm(x, "attn_norm")
        y = block.attention(y, rotation, window=window, scale=scale, soft_cap=score_cap)
        x += block.rms_norm(y, "post_attention_norm")
        y = block.gated_mlp(block.rms_norm(x, "ffn_norm"), "gelu")
        x += block.rms_norm(y, "post_ffw_norm")
    return model.logits(model.rms_norm(x, "output_norm"), logit_cap)
