"""Granite and Granite-MoE: Llama with scales on embeddings, scores, branches and logits."""

from dataclasses import replace

from llathe.graph import Experts, Linear, Node
from llathe.models.experts import has_shared_expert, routed_experts, shared_expert, softmax_router
from llathe.models.family import family
from llathe.models.layers import Transformer
from llathe.models.rotary import rotary


@family("granite")
@family("granitemoe")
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
        x += _scaled(block.attention(block.rms_norm(x, "attn_norm"), rotation), residual_scale)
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
