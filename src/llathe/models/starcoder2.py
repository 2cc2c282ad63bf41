"""StarCoder2: layer norms, biases and a plain MLP, with rotary positions."""

from llathe.formats.config import sliding_window_keys
from llathe.formats.model_type import TANH_GELU, ModelType
from llathe.graph import Node
from llathe.models.family import family
from llathe.models.rotary import rotary
from llathe.models.transformer import Transformer


@family(
    "starcoder2",
    ModelType(
        "starcoder2",
        TANH_GELU,
        config_names={"layer_norm_epsilon": "layer_norm_eps", "norm_epsilon": "layer_norm_eps"},
        defaults={"tie_word_embeddings": True},
        layer_norm=True,
        extra_keys=sliding_window_keys,
        tensor_names={"mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"},
    ),
)
def starcoder2(model: Transformer) -> Node:
    rotation = rotary(model)
    x = model.embed()
    for block in model.blocks():
        x += block.attention(block.layer_norm(x, "attn_norm"), rotation, window=block.window())
        x += block.mlp(block.layer_norm(x, "ffn_norm"), "gelu")
    return model.logits(model.layer_norm(x, "output_norm"))
