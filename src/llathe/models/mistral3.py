"""Ministral 3's text model: Llama with queries that grow past the original context."""

from dataclasses import replace

from llathe.formats.config import sliding_window_keys
from llathe.formats.fields import Fields
from llathe.formats.model_type import SILU, Keys, ModelType
from llathe.formats.rope_config import rope_parameters, yarn_attention_factor
from llathe.graph import Node
from llathe.models.family import family
from llathe.models.llama import permute_qk
from llathe.models.query_scaling import query_scaling
from llathe.models.rotary import rotary
from llathe.models.transformer import Transformer


def attention_keys(config: Fields) -> Keys:
    # Mistral Small 3 has a plain Mistral beside its vision tower.
    config.choice("model_type", ("ministral3", "mistral"), "mistral")
    rope, keys = rope_parameters(config), sliding_window_keys(config)
    if "llama_4_scaling_beta" in rope:
        keys["attention.temperature_scale"] = rope.number("llama_4_scaling_beta", least=0)
    if "mscale_all_dim" in rope:
        mscale_all_dim = rope.number("mscale_all_dim", least=0)
        keys["rope.scaling.yarn_log_multiplier"] = mscale_all_dim
        keys |= yarn_attention_factor(config, mscale_all_dim)
    return keys


TEXT_ONLY = ModelType(
    "ministral3",
    SILU,
    defaults={"head_dim": 128, "rms_norm_eps": 1e-5},
    extra_keys=attention_keys,
    skipped_tensors=(r"vision_tower\.", r"modal_projector\."),
    convert=permute_qk,
)


@family("mistral3", TEXT_ONLY, replace(TEXT_ONLY, name="mistral3", section="text_config"))
def mistral3(model: Transformer) -> Node:
    mscale_all_dim = model.settings.number("rope.scaling.yarn_log_multiplier", 0, least=0)
    rotation = rotary(model, interleaved=True, mscale_all_dim=mscale_all_dim)
    scaling = query_scaling(model)
    x = model.embed()
    for block in model.blocks():
        normed = block.rms_norm(x, "attn_norm")
        x += block.attention(normed, rotation, window=block.window(), adjust_queries=scaling)
        x += block.gated_mlp(block.rms_norm(x, "ffn_norm"), "silu")
    return model.logits(model.rms_norm(x, "output_norm"))
