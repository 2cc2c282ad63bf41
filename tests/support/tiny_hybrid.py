"""A seeded random Qwen3.5, with the tiny Llama's tokenizer."""

import numpy as np
from support.tiny import write_tiny_gguf


def tiny_delta_net(random, width, key_heads, value_heads, size):
    """One layer's tensors. Its heads remember from a few tokens to a few hundred."""
    values = value_heads * size
    channels = 2 * key_heads * size + values
    matrices = {
        "attn_qkv": (channels, width),
        "attn_gate": (values, width),
        "ssm_beta": (value_heads, width),
        "ssm_alpha": (value_heads, width),
        "ssm_conv1d": (channels, 4),
        "ssm_out": (width, values),
    }
    return {f"{name}.weight": _matrix(random, *shape) for name, shape in matrices.items()} | {
        "ssm_a": -np.geomspace(0.003, 0.3, value_heads, dtype=np.float32),
        "ssm_dt.bias": random.standard_normal(value_heads, np.float32) / 2,
        "ssm_norm.weight": _norm(random, size),
    }


def write_tiny_qwen35(
    path,
    *,
    layers=4,
    interval=2,
    context=2048,
    width=64,
    hidden=96,
    heads=4,
    kv_heads=2,
    head_size=16,
    key_heads=2,
    value_heads=4,
    state_size=16,
    metadata=None,
    tensors=None,
    seed=0,
    **options,
):
    """Every `interval`-th layer is attention, and the others are Gated DeltaNet.

    `metadata`, `tensors` and `options` are those of `write_tiny_gguf`.
    """
    random, weights = np.random.default_rng(seed + 1), {}
    for layer in range(layers):
        block = {"ffn_norm.weight": None, "post_attention_norm.weight": _norm(random, width)}
        if (layer + 1) % interval:
            block |= {f"attn_{name}.weight": None for name in ("q", "k", "v", "output")}
            block |= tiny_delta_net(random, width, key_heads, value_heads, state_size)
        else:
            block["attn_q.weight"] = _matrix(random, 2 * heads * head_size, width)
            block |= {f"attn_{name}_norm.weight": _norm(random, head_size) for name in "qk"}
        weights |= {f"blk.{layer}.{name}": values for name, values in block.items()}
    settings = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "full_attention_interval": interval,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": head_size // 2,
        "rope.dimension_sections": [head_size // 4, 0, 0, 0],
        "rope.freq_base": 10000.0,
        "ssm.conv_kernel": 4,
        "ssm.state_size": state_size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * state_size,
    }
    entries = {f"qwen35.{key}": value for key, value in settings.items()}
    return write_tiny_gguf(
        path,
        layers=layers,
        width=width,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        seed=seed,
        metadata=entries | {"general.architecture": "qwen35"} | (metadata or {}),
        tensors=weights | (tensors or {}),
        **options,
    )


def _matrix(random, rows, columns):
    return random.standard_normal((rows, columns), np.float32) * columns**-0.5


def _norm(random, size):
    return 1 + random.standard_normal(size, np.float32) / 8
