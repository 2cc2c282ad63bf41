"""Qwen2, Qwen2.5 and Qwen2.5-Coder: Llama with biases on queries, keys and values."""

import numpy as np

from llathe.formats.config import sliding_window_keys
from llathe.formats.fields import Fields
from llathe.formats.model_type import SILU, Keys, ModelType
from llathe.graph import Node
from llathe.models.family import family
from llathe.models.rotary import rotary
from llathe.models.transformer import Transformer


def window_keys(config: Fields) -> Keys:
    """With `use_sliding_window`, the layers from `max_window_layers` on use the window."""
    if not config.flag("use_sliding_window", False):
        return {}
    layers = np.arange(config.integer("num_hidden_layers"))
    pattern = layers >= config.integer("max_window_layers", 28, least=0)
    return {"attention.sliding_window_pattern": pattern} | sliding_window_keys(config)


@family(
    "qwen2", ModelType("qwen2", SILU, defaults={"sliding_window": 4096}, extra_keys=window_keys)
)
def qwen2(model: Transformer) -> Node:
    rotation = rotary(model)
    x = model.embed()
    for block in model.blocks():
        x += block.attention(block.rms_norm(x, "attn_norm"), rotation, window=block.window())
        x += block.gated_mlp(block.rms_norm(x, "ffn_norm"), "silu")
    return model.logits(model.rms_norm(x, "output_norm"))
