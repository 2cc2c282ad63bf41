"""Nemotron-H and Nemotron 3: each layer is just one of Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

import numpy as np

from llathe.formats.config import MOST_LAYERS
from llathe.formats.fields import Fields
from llathe.formats.folder_experts import expert_keys
from llathe.formats.folder_scans import convert_mamba2, refuse_step_limits, scan_keys, scan_names
from llathe.formats.model_type import SILU, Keys, ModelType
from llathe.graph import Node
from llathe.models.block import Block
from llathe.models.experts import expert_count, grouped_router, has_dense_mlp, routed_experts
from llathe.models.family import family, prediction_head
from llathe.models.llama import permute_qk
from llathe.models.scans import mamba2
from llathe.models.transformer import Transformer

LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
LETTERS |= {"mlp": "-", "moe": "E"}


def layer_pattern(config: Fields) -> str:
    """A letter for each layer, from the config's list of types or from its older string."""
    if (key := "layers_block_type") in config:
        pattern = "".join(LETTERS.get(kind, "?") for kind in config.array(key, (str,)))
        expected = f"a list of {', '.join(LETTERS)}"
    else:
        pattern = config.text(key := "hybrid_override_pattern")
        expected = "a string of M, *, - and E"
    if not 0 < len(pattern) <= MOST_LAYERS or not set(pattern) <= set(LETTERS.values()):
        config.refuse(key, expected)
    return pattern


def extra_keys(config: Fields) -> Keys:
    refuse_step_limits(config)
    config.choice("mamba_hidden_act", SILU, "silu")
    keys = scan_keys(
        heads=config.integer("mamba_num_heads", 128),
        head_size=config.integer("mamba_head_dim", 64),
        groups=config.integer("n_groups", 8),
        key_size=config.integer("ssm_state_size", 128),
        taps=config.integer("conv_kernel", 4),
    )
    pattern, kv_heads = layer_pattern(config), config.integer("num_key_value_heads")
    widths = {"-": config.integer("intermediate_size", 21504)}
    if "E" in pattern:
        keys |= mixture_keys(config)
        widths["E"] = keys["expert_feed_forward_length"]
    return keys | {
        "attention.head_count_kv": np.array([kv_heads * (x == "*") for x in pattern], np.int32),
        "feed_forward_length": np.array([widths.get(x, 0) for x in pattern], np.int32),
        "attention.layer_norm_epsilon": config.number("rms_norm_eps"),
    }


def mixture_keys(config: Fields) -> Keys:
    latent = config.integer("moe_latent_size", 0, least=0)
    return {
        **expert_keys(config),
        "expert_feed_forward_length": config.integer("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.integer("moe_shared_expert_intermediate_size"),
        "expert_shared_count": 1,
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.number("routed_scaling_factor", 1),
        "expert_group_count": config.integer("n_group", 1),
        "expert_group_used_count": config.integer("topk_group", 1),
        **({"moe_latent_size": latent} if latent else {}),
    }


DENSE = ModelType(
    "nemotron_h",
    ("relu2",),
    applies=lambda config: "E" not in layer_pattern(config),
    adjust_config=lambda config: {"num_hidden_layers": len(layer_pattern(config))},
    config_names={
        "mlp_hidden_act": "hidden_act",
        "layer_norm_epsilon": "rms_norm_eps",
        "n_routed_experts": "num_local_experts",
    },
    defaults={"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5},
    rope=False,
    extra_keys=extra_keys,
    tensor_names={
        "embeddings": "token_embd",
        "norm": "attn_norm",
        "norm_f": "output_norm",
        "post_attention_layernorm": "post_attention_norm",
        **scan_names("mixer"),
        **{f"mixer.{x}_proj": f"attn_{x}" for x in "qkv"},
        "mixer.o_proj": "attn_output",
        "mixer.gate": "ffn_gate_inp",
        "mixer.gate.e_score_correction": "exp_probs_b",
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
        **{
            f"mixer.{owner}{x}_proj": f"ffn_{x}{suffix}"
            for owner, suffix in (("", ""), ("experts.", "_exps"), ("shared_experts.", "_shexp"))
            for x in ("up", "down")
        },
    },
    convert=lambda tensors, keys: {**permute_qk(tensors, keys), **convert_mamba2(tensors, keys)},
)
MIXTURE = replace(
    DENSE,
    applies=lambda config: "E" in layer_pattern(config),
    head_names={
        r"mtp\.layers\.1\.norm\.": "post_attention_layernorm.",
        r"mtp\.layers\.1\.final_layernorm\.": "shared_head.norm.",
        r"mtp\.layers\.[01]\.": "",
    },
)


@family("nemotron_h", DENSE)
@family("nemotron_h_moe", MIXTURE)
def nemotron_h(model: Transformer) -> Node:
    # Some files give the epsilon only under LayerNorm's key.
    settings, key = model.settings, "attention.layer_norm_rms_epsilon"
    if key not in settings:
        epsilon = {settings.prefix + key: settings.number("attention.layer_norm_epsilon")}
        model.settings = replace(settings, values={**settings.values, **epsilon})
    x = model.embed()
    for block in model.blocks():
        normed = block.rms_norm(x, "attn_norm")
        if not block.count("feed_forward_length"):
            x += block.attention(normed, None) if block.kv_heads else mamba2(block, normed)
        elif has_dense_mlp(block):
            x += block.mlp(normed, "relu_squared")
        else:
            x = add_experts(block, x, normed)
    return model.logits(model.rms_norm(x, "output_norm"))


@prediction_head("nemotron_h_moe")
def head_layer(block: Block, x: Node) -> Node:
    """A layer of attention and a layer of experts, which GGUF has as one block."""
    x += block.attention(block.rms_norm(x, "attn_norm"), None)
    return add_experts(block, x, block.rms_norm(x, "post_attention_norm"))


def add_experts(block: Block, x: Node, normed: Node) -> Node:
    x += latent_experts(block, normed)
    return x + block.mlp(normed, "relu_squared", suffix="_shexp")


def latent_experts(block: Block, x: Node) -> Node:
    """The routed experts, which may work on a narrower projection of what the router reads."""
    model = block.model
    model.tensor(block.named("exp_probs_b.bias"), expert_count(model))  # It is not optional.
    width = model.settings.integer("moe_latent_size", 0, least=0)
    y = model.linear(x, block.named("ffn_latent_down"), width) if width else x
    y = routed_experts(block, y, "relu_squared", grouped_router(block), routed_by=x, gated=False)
    return model.linear(y, block.named("ffn_latent_up"), model.width) if width else y
