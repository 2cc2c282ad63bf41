"""gpt-oss: experts with biases and clamped gates, attention sinks, and alternating windows."""

from llathe.formats.config import sliding_window_keys
from llathe.formats.fields import Fields
from llathe.formats.folder_experts import expert_keys
from llathe.formats.model_type import SILU, Changes, Keys, ModelType, Tensors
from llathe.formats.stacks import alternate_rows
from llathe.formats.tensor import MXFP4
from llathe.formats.transforms import Transposer, alternate_columns
from llathe.graph import Node
from llathe.graph.experts import GATE_LIMIT, GATE_SLOPE
from llathe.models.experts import routed_experts, softmax_router
from llathe.models.family import family
from llathe.models.rotary import rotary
from llathe.models.transformer import Transformer


def extra_keys(config: Fields) -> Keys:
    for key, value in {"swiglu_limit": GATE_LIMIT, "swiglu_alpha": GATE_SLOPE}.items():
        if config.number(key, value) != value:
            config.refuse(key, f"{value:g}")
    hidden = {"expert_feed_forward_length": config.integer("intermediate_size")}
    return expert_keys(config) | hidden | sliding_window_keys(config)


def convert_experts(tensors: Tensors, keys: Keys) -> Changes:
    """The gate's outputs alternate with up's, and float matrices are [inputs, outputs]."""
    changes: Changes = {}
    transposer = Transposer()
    for name, tensor in tensors.items():
        if name.endswith("_exps.weight") and tensor.type != MXFP4:
            changes[name] = tensor = transposer.transposed(tensor)
        if ".ffn_gate_up_exps." in name:
            split = alternate_columns if name.endswith(".bias") else alternate_rows
            names = name.replace("gate_up", "gate"), name.replace("gate_up", "up")
            changes |= zip(names, split(tensor), strict=True)
            changes[name] = None
    return changes


YARN = {"factor": 32, "original_max_position_embeddings": 4096, "truncate": False}
GPT_OSS = ModelType(
    "gpt_oss",
    SILU,
    defaults={
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "rope_parameters": {"rope_type": "yarn", **YARN},
        "sliding_window": 128,
    },
    extra_keys=extra_keys,
    tensor_names={
        "self_attn.sinks": "attn_sinks",
        "post_attention_layernorm": "post_attention_norm",
        "mlp.router": "ffn_gate_inp",
    },
    convert=convert_experts,
)


@family("gpt-oss", GPT_OSS)
def gpt_oss(model: Transformer) -> Node:
    # Most converted files do not say that it was trained without rounding the ends of YaRN's ramp.
    rotation, router = rotary(model, truncate=False), softmax_router(model)
    x = model.embed()
    for block in model.blocks():
        window = block.window(period=2, size=128)
        x += block.attention(block.rms_norm(x, "attn_norm"), rotation, window=window, sinks=True)
        x += routed_experts(block, block.rms_norm(x, "post_attention_norm"), "clamped", router)
    return model.logits(model.rms_norm(x, "output_norm"))
