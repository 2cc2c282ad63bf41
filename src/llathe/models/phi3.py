"""Phi-3: Llama with fused projections, and LongRoPE in its long-context versions."""

from llathe.formats.config import sliding_window_keys
from llathe.formats.fields import Fields
from llathe.formats.model_type import SILU, Keys, ModelType
from llathe.graph import Node
from llathe.models.family import family
from llathe.models.rotary import rotary
from llathe.models.transformer import Transformer


def window_keys(config: Fields) -> Keys:
    """Like llama.cpp's converter, this writes 0 for a model without a window."""
    return {"attention.sliding_window": 0} | sliding_window_keys(config)


@family(
    "phi3",
    ModelType(
        "phi3",
        SILU,
        defaults={"rms_norm_eps": 1e-5},
        extra_keys=window_keys,
        tensor_names={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
    ),
)
def phi3(model: Transformer) -> Node:
    rotation = rotary(model)
    x = model.embed()
    for block in model.blocks():
        x += block.attention(block.rms_norm(x, "attn_norm"), rotation, window=block.window())
        x += block.gated_mlp(block.rms_norm(x, "ffn_norm"), "silu", fused=True)
    return model.logits(model.rms_norm(x, "output_norm"))
