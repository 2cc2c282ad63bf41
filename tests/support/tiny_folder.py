"""The tiny random Llama as a Hugging Face folder, without tokenizer files."""

import json

import numpy as np
from support.tiny import TOKENS, tiny_weights

CONFIG = {
    "model_type": "llama",
    "vocab_size": len(TOKENS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
}
NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "blk.": "model.layers.",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "output": "lm_head",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
DTYPES = {"float32": "F32", "float16": "F16", "bool": "BOOL", "int8": "I8", "uint8": "U8"}
FP8 = np.dtype(np.uint8, metadata={"stands for": "F8_E4M3"})


def folder_weights(**options):
    """`tiny_weights` under transformers' names, with each head's even rows before its odd ones."""
    weights = {}
    for name, values in tiny_weights(**options).items():
        if "attn_q" in name or "attn_k" in name:
            heads = values.reshape(-1, options.get("head_size", 16), values.shape[1])
            values = np.concatenate([heads[:, 0::2], heads[:, 1::2]], 1).reshape(values.shape)
        for ours, theirs in NAMES.items():
            name = name.replace(ours, theirs)
        weights[name] = values
    return weights


def write_safetensors(path, weights):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, values in weights.items():
        offsets = [end, end := end + values.nbytes]
        dtype = "F8_E4M3" if values.dtype.metadata else DTYPES[values.dtype.name]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    data = b"".join(values.tobytes() for values in weights.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_tiny_folder(folder, *, config=None, weights=None, shards=1):
    """By default the same model as `write_tiny_gguf`'s. `config` adds or replaces keys."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | (config or {}), indent=2))
    weights = weights or folder_weights()
    if shards == 1:
        write_safetensors(folder / "model.safetensors", weights)
        return folder
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    places = {name: files[i % shards] for i, name in enumerate(weights)}
    for file in files:
        write_safetensors(folder / file, {n: w for n, w in weights.items() if places[n] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder
