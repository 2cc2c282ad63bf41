"""Phi-2: attention and the MLP in parallel, and RoPE on only a part of each head."""

from llathe.formats.model_type import TANH_GELU, ModelType
from llathe.graph import Node
from llathe.models.family import family
from llathe.models.rotary import rotary
from llathe.models.transformer import Transformer


@family(
    "phi2",
    ModelType(
        "phi",
        TANH_GELU,
        defaults={"partial_rotary_factor": 0.5},
        fixed_flags={"qk_layernorm": False},
        layer_norm=True,
        tensor_names={
            "final_layernorm": "output_norm",
            "self_attn.dense": "attn_output",
            "mlp.fc1": "ffn_up",
            "mlp.fc2": "ffn_down",
        },
    ),
)
def phi2(model: Transformer) -> Node:
    rotation = rotary(model)
    x = model.embed()
    for block in model.blocks():
        normed = block.layer_norm(x, "attn_norm")
        x += block.attention(normed, rotation)
        x += block.mlp(normed, "gelu")
    return model.logits(model.layer_norm(x, "output_norm"))
