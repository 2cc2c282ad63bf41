"""Llama 2 and 3, and the models that share their layout: CodeLlama, Mistral, Mixtral, SmolLM2."""

import re

from llathe.formats.config import sliding_window_keys
from llathe.formats.folder_experts import expert_keys
from llathe.formats.model_type import SILU, Keys, ModelType, Tensors
from llathe.formats.transforms import interleave_halves
from llathe.graph import Node
from llathe.models.experts import routed_experts, softmax_router
from llathe.models.family import family
from llathe.models.rotary import rotary
from llathe.models.transformer import Transformer


def permute_qk(tensors: Tensors, keys: Keys) -> Tensors:
    """transformers rotates the two halves of each head, and GGUF rotates adjacent pairs."""
    return {
        name: interleave_halves(tensor, keys["attention.key_length"])
        for name, tensor in tensors.items()
        if re.search(r"\.attn_[qk]\.", name)
    }


@family(
    "llama",
    ModelType("llama", SILU, defaults={"max_position_embeddings": 2048}, convert=permute_qk),
    ModelType(
        "mistral",
        SILU,
        defaults={"sliding_window": 4096},
        extra_keys=sliding_window_keys,
        convert=permute_qk,
    ),
    ModelType(
        "mixtral",
        SILU,
        defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6},
        extra_keys=lambda config: sliding_window_keys(config) | expert_keys(config),
        tensor_names={
            "block_sparse_moe.gate": "ffn_gate_inp",
            "block_sparse_moe.experts.w1": "ffn_gate_exps",
            "block_sparse_moe.experts.w2": "ffn_down_exps",
            "block_sparse_moe.experts.w3": "ffn_up_exps",
        },
        convert=permute_qk,
    ),
)
def llama(model: Transformer) -> Node:
    rotation = rotary(model, interleaved=True)
    x = model.embed()
    for block in model.blocks():
        x += block.attention(block.rms_norm(x, "attn_norm"), rotation, window=block.window())
        normed = block.rms_norm(x, "ffn_norm")
        if model.has_experts:
            x += routed_experts(block, normed, "silu", softmax_router(model))
        else:
            x += block.gated_mlp(normed, "silu")
    return model.logits(model.rms_norm(x, "output_norm"))
