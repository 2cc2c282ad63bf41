"""Granite and Granite-MoE: Llama with scales on embeddings, scores, branches and logits."""

from dataclasses import replace

from llathe.formats.fields import Fields
from llathe.formats.folder_experts import expert_keys
from llathe.formats.model_type import SILU, Keys, ModelType
from llathe.graph import Experts, Linear, Node
from llathe.models.experts import has_shared_expert, routed_experts, shared_expert, softmax_router
from llathe.models.family import family
from llathe.models.llama import permute_qk
from llathe.models.rotary import rotary
from llathe.models.scans import mamba2
from llathe.models.transformer import Transformer


def scale_keys(config: Fields) -> Keys:
    return {
        "attention.scale": config.number("attention_multiplier", 1),
        "embedding_scale": config.number("embedding_multiplier", 1),
        "residual_scale": config.number("residual_multiplier", 1),
        "logit_scale": config.number("logits_scaling", 1),
    }


def mixture_keys(config: Fields) -> Keys:
    shared = config.integer("shared_intermediate_size", 0, least=0)
    return scale_keys(config) | expert_keys(config) | {"expert_shared_feed_forward_length": shared}


DENSE = ModelType("granite", SILU, extra_keys=scale_keys, convert=permute_qk)
MIXTURE = replace(
    DENSE,
    name="granitemoe",
    extra_keys=mixture_keys,
    tensor_names={
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps",
        "shared_mlp.input_linear": "ffn_gate_up_shexp",
        "shared_mlp.output_linear": "ffn_down_shexp",
    },
)


@family("granite", DENSE)
@family("granitemoe", MIXTURE, replace(MIXTURE, name="granitemoeshared"))
def granite(model: Transformer) -> Node:
    # llama.cpp reads a scale of 0 as none, and `finetuned` as whether there is RoPE at all.
    embedding_scale, residual_scale, logit_divisor = (
        model.settings.number(key, 0, least=0) or 1
        for key in ("embedding_scale", "residual_scale", "logit_scale")
    )
    has_rope = model.settings.flag("rope.scaling.finetuned", True)
    rotation = rotary(model, interleaved=True) if has_rope else None
    x = model.embed(embedding_scale)
    for block in model.blocks():
        normed = block.rms_norm(x, "attn_norm")
        y = block.attention(normed, rotation) if block.kv_heads else mamba2(block, normed)
        x += _scaled(y, residual_scale)
        normed = block.rms_norm(x, "ffn_norm")
        if model.has_experts:
            routed = routed_experts(block, normed, "silu", softmax_router(model))
            x += _scaled(routed, residual_scale)
            if has_shared_expert(block):
                x += _scaled(shared_expert(block, normed), residual_scale)
        else:
            x += _scaled(block.gated_mlp(normed, "silu"), residual_scale)
    return _scaled(model.logits(model.rms_norm(x, "output_norm")), 1 / logit_divisor)


def _scaled(y: Node, scale: float) -> Node:
    """scale * y, as a part of y's own operator."""
    if isinstance(y, Experts):
        return replace(y, router=replace(y.router, scale=scale))
    assert isinstance(y, Linear)
    return replace(y, scale=scale)
