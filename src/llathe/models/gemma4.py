"""Gemma 4's text models: dense, with experts beside each MLP, or with per-layer embeddings."""

import math
from dataclasses import replace

from llathe.graph import Node, Norm, Slice
from llathe.models.block import Block
from llathe.models.experts import expert_count, routed_experts, softmax_router
from llathe.models.family import family
from llathe.models.gemma4_attention import AttentionLayers
from llathe.models.gemma4_folder import MODEL_TYPES
from llathe.models.per_layer_embeddings import per_layer_branch, per_layer_embeddings
from llathe.models.transformer import Transformer


@family("gemma4", *MODEL_TYPES)
def gemma4(model: Transformer) -> Node:
    attention = AttentionLayers(model)
    logit_cap = model.settings.number("final_logit_softcapping", 0, least=0)
    x = model.embed(scale=model.width**0.5)
    # What follows the last attention that fills a cache runs only on the rows of wanted logits.
    embeddings = per_layer_embeddings(model, x, split=attention.first_shared - 1)
    for block in model.blocks():
        y = attention(block, block.rms_norm(x, "attn_norm"))
        x += block.rms_norm(y, "post_attention_norm")
        y = block.gated_mlp(block.rms_norm(x, "ffn_norm"), "gelu")
        if model.has_experts:
            y = block.rms_norm(y, "post_ffw_norm_1")
            y += block.rms_norm(_experts(block, x), "post_ffw_norm_2")
        x += block.rms_norm(y, "post_ffw_norm")
        if embeddings:
            x += per_layer_branch(block, x, embeddings[block.index])
        x = _scaled(block, x)
    return model.logits(model.rms_norm(x, "output_norm"), logit_cap)


def _experts(block: Block, x: Node) -> Node:
    """The router and the experts each have a norm of the residual stream `x`."""
    model = block.model
    epsilon = model.settings.number("attention.layer_norm_rms_epsilon")
    weight = block.finite("ffn_gate_inp.scale", x.width)[0] / math.sqrt(x.width)
    scales = block.finite("ffn_down_exps.scale", expert_count(model))[0]
    router = replace(softmax_router(model), expert_scales=scales)
    normed = block.rms_norm(x, "pre_ffw_norm_2")
    return routed_experts(block, normed, "gelu", router, routed_by=Norm(x, weight, epsilon))


def _scaled(block: Block, x: Node) -> Node:
    """The whole residual stream, times the layer's scale."""
    name = "layer_output_scale.weight"
    scale = block.finite(name, 1).item() if block.has(name) else 1
    return x if scale == 1 else Slice(x, 0, x.width, scale)
