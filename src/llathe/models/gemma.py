"""Gemma and CodeGemma: scaled embeddings and a GELU gate."""

from llathe.formats.model_type import TANH_GELU, Keys, ModelType, Tensors
from llathe.formats.transforms import as_float32
from llathe.graph import Node
from llathe.models.family import family
from llathe.models.rotary import rotary
from llathe.models.transformer import Transformer


def add_one_to_norms(tensors: Tensors, keys: Keys) -> Tensors:
    """Gemma's norms multiply by 1 + weight, and GGUF stores the sum."""
    return {
        name: as_float32(tensor, plus=1)
        for name, tensor in tensors.items()
        if name.endswith("norm.weight")
    }


GEMMA = ModelType(
    "gemma",
    (*TANH_GELU, "gelu"),  # The first Gemma's configs say "gelu" and mean the tanh form.
    config_names={"hidden_activation": "hidden_act"},
    defaults={"head_dim": 256, "tie_word_embeddings": True},
    convert=add_one_to_norms,
)


@family("gemma", GEMMA)
def gemma(model: Transformer) -> Node:
    rotation = rotary(model)
    x = model.embed(scale=model.width**0.5)
    for block in model.blocks():
        x += block.attention(block.rms_norm(x, "attn_norm"), rotation)
        x += block.gated_mlp(block.rms_norm(x, "ffn_norm"), "gelu")
    return model.logits(model.rms_norm(x, "output_norm"))
