"""A seeded random Llama that is small enough to write in every test that wants a model."""

from pathlib import Path

import gguf
import numpy as np

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "e r", "o n", "r e", "Ġ Ġ", "Ċ Ċ"]
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CONTROL += ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


def _spell_bytes():
    """Byte-level BPE writes unprintable bytes as the characters from 256 on."""
    unprintable = [*range(33), *range(127, 161), 173]
    return [chr(256 + unprintable.index(b) if b in unprintable else b) for b in range(256)]


TOKENS = [*_spell_bytes(), *(merge.replace(" ", "") for merge in MERGES), *CONTROL]
"""Token b is the byte b. There are 272 in all."""
BOS = TOKENS.index("<|endoftext|>")
EOS = TOKENS.index("<|im_end|>")


def tiny_weights(
    *,
    layers=2,
    width=64,
    hidden=96,
    heads=4,
    kv_heads=2,
    head_size=16,
    tied=False,
    padding=0,
    seed=0,
):
    """Float32 arrays under GGUF's names."""
    shapes = {"token_embd": (len(TOKENS) + padding, width), "output_norm": (width,)}
    if not tied:
        shapes["output"] = shapes["token_embd"]
    block = {
        "attn_norm": (width,),
        "attn_q": (heads * head_size, width),
        "attn_k": (kv_heads * head_size, width),
        "attn_v": (kv_heads * head_size, width),
        "attn_output": (width, heads * head_size),
        "ffn_norm": (width,),
        "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }
    shapes |= {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    random = np.random.default_rng(seed)
    weights = {}
    for name, shape in shapes.items():
        noise = random.standard_normal(shape, np.float32)
        weights[f"{name}.weight"] = noise * shape[1] ** -0.5 if len(shape) == 2 else 1 + noise / 8
    return weights


def write_tiny_gguf(
    path,
    *,
    type="F32",
    context=2048,
    layers=2,
    width=64,
    hidden=96,
    heads=4,
    kv_heads=2,
    head_size=16,
    metadata=None,
    tensors=None,
    shard_tensors=0,
    **options,
):
    """Write the model and return the path of its (first) file.

    `type` is the matrices' type, one that `gguf.quantize` makes. `metadata` and `tensors` add or
    replace entries, or remove those given as None. With `shard_tensors`, files hold that many
    tensors each. `options` are `tied`, `padding` (rows of logits past the vocabulary) and `seed`.
    """
    sizes = dict(layers=layers, width=width, hidden=hidden, heads=heads, kv_heads=kv_heads)  # noqa: C408
    weights = tiny_weights(**sizes, head_size=head_size, **options) | (tensors or {})
    kinds = [gguf.TokenType.CONTROL if t in CONTROL else gguf.TokenType.NORMAL for t in TOKENS]
    entries = {
        "general.name": "tiny",
        "llama.block_count": layers,
        "llama.context_length": context,
        "llama.embedding_length": width,
        "llama.feed_forward_length": hidden,
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": kv_heads,
        "llama.attention.key_length": head_size,
        "llama.attention.value_length": head_size,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.dimension_count": head_size,
        "llama.rope.freq_base": 10000.0,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds],
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    } | (metadata or {})

    architecture = entries.pop("general.architecture", "llama")
    writer = gguf.GGUFWriter(Path(path), architecture, split_max_tensors=shard_tensors)
    for key, value in entries.items():
        if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in weights.items():
        if values is not None:
            kind = gguf.GGMLQuantizationType[type if values.ndim == 2 else "F32"]
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    first = writer.format_shard_names(Path(path))[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def tiny_experts(*, layers=2, width=64, hidden=96, experts=4):
    """A mixture's tensors, and None for those of the MLPs that it replaces."""
    shapes = {"gate_inp": (experts, width), "down_exps": (experts, width, hidden)}
    shapes |= dict.fromkeys(("gate_exps", "up_exps"), (experts, hidden, width))
    random, tensors = np.random.default_rng(1), {}
    for layer in range(layers):
        tensors |= {f"blk.{layer}.ffn_{part}.weight": None for part in ("gate", "up", "down")}
        for name, shape in shapes.items():
            noise = random.standard_normal(shape, np.float32)
            tensors[f"blk.{layer}.ffn_{name}.weight"] = noise * shape[-1] ** -0.5
    return tensors


def write_tiny_mixtral(path, *, experts=4, metadata=None, tensors=None, **options):
    """The tiny Llama with experts, of which a token uses two."""
    sizes = {key: options[key] for key in ("layers", "width", "hidden") if key in options}
    metadata = {"llama.expert_count": experts, "llama.expert_used_count": 2} | (metadata or {})
    tensors = tiny_experts(experts=experts, **sizes) | (tensors or {})
    return write_tiny_gguf(path, metadata=metadata, tensors=tensors, **options)


def write_tiny_gemma3(path, *, layers, heads, head_size, window, context):
    """Five layers in six have a sliding window."""
    settings = {"block_count": layers, "context_length": context, "embedding_length": 64}
    settings |= {"feed_forward_length": 96, "attention.head_count": heads}
    settings |= {"attention.head_count_kv": 1, "attention.sliding_window": window}
    settings |= {"attention.key_length": head_size, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {f"gemma3.{key}": value for key, value in settings.items()}
    metadata["general.architecture"] = "gemma3"
    norms = {"attn_q": head_size, "attn_k": head_size, "post_attention": 64, "post_ffw": 64}
    tensors = {
        f"blk.{layer}.{name}_norm.weight": np.ones(size, np.float32)
        for layer in range(layers)
        for name, size in norms.items()
    }
    shape = {"layers": layers, "heads": heads, "kv_heads": 1, "head_size": head_size}
    return write_tiny_gguf(path, **shape, metadata=metadata, tensors=tensors)
