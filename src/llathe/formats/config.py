"""Translates a Hugging Face config.json into GGUF's hyperparameters."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from llathe.errors import ModelError
from llathe.formats.fields import Fields
from llathe.formats.model_type import Keys, ModelType, ModelTypes
from llathe.formats.rope_config import translate_rope
from llathe.formats.tensor import Floats

MOST_LAYERS, MOST_HEAD_SIZE = 4096, 4096
DEFAULTS = {"rms_norm_eps": 1e-6, "layer_norm_eps": 1e-5, "rope_theta": 10000}
FIXED_FLAGS = {"use_bidirectional_attention": False}
"""Embedding models of any family may set this, and attention here is causal."""


@dataclass(frozen=True)
class Translation:
    """A config.json in GGUF's terms. `vectors` are the settings that GGUF stores as tensors."""

    architecture: str
    model_type: ModelType
    keys: Keys
    vectors: dict[str, Floats]
    tied: bool


def translate_config(path: Path, model_types: ModelTypes) -> Translation:
    architecture, model_type, config = _read(path, model_types)
    width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    layers = config.integer("num_hidden_layers", most=MOST_LAYERS)
    head_size = config.integer("head_dim", width // heads, most=MOST_HEAD_SIZE)
    keys: Keys = {
        "block_count": layers,
        "context_length": config.integer("max_position_embeddings"),
        "embedding_length": width,
        "feed_forward_length": config.integer("intermediate_size", 4 * width),
        "vocab_size": config.integer("vocab_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": config.integer("num_key_value_heads", heads),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
    }
    if model_type.layer_norm:
        keys["attention.layer_norm_epsilon"] = config.number("layer_norm_eps")
    else:
        keys["attention.layer_norm_rms_epsilon"] = config.number("rms_norm_eps")
    keys |= model_type.extra_keys(config)
    vectors: dict[str, Floats] = {}
    if model_type.rope:
        rope_keys, vectors = translate_rope(config, head_size)
        keys |= rope_keys
    tied = config.flag("tie_word_embeddings", False)
    return Translation(architecture, model_type, keys, vectors, tied)


def sliding_window_keys(config: Fields) -> Keys:
    """The sliding window's size and the layers that use it, for `ModelType.extra_keys`."""
    keys: Keys = {}
    if "sliding_window" in config:
        keys["attention.sliding_window"] = config.integer("sliding_window", least=0)
    if "layer_types" in config:
        kinds = config.array("layer_types", (str,), config.integer("num_hidden_layers"))
        if not set(kinds) <= {"sliding_attention", "full_attention"}:
            config.refuse("layer_types", "a list of sliding_attention and full_attention")
        keys["attention.sliding_window_pattern"] = np.array(kinds) == "sliding_attention"
    elif "sliding_window_pattern" in config:
        keys["attention.sliding_window_pattern"] = config.integer("sliding_window_pattern")
    return keys


def _read(path: Path, model_types: ModelTypes) -> tuple[str, ModelType, Fields]:
    """The architecture, the model type, and its settings under Llama's names, with defaults."""
    config = Fields.read(path)
    if "quantization_config" in config:
        raise ModelError(
            f"{path.parent} is quantized for another engine (its config has quantization_config): "
            "use the model's float weights or a GGUF file"
        )
    name = config.text("model_type")
    known = {
        each.name: (architecture, each)
        for architecture, types in model_types.items()
        for each in types
    }
    if name not in known:
        raise ModelError(
            f"{path}: model type {name!r} is not supported; these are: {', '.join(sorted(known))}"
        )
    architecture, model_type = known[name]
    if model_type.section:
        config = config.section(model_type.section)
    names = model_type.config_names
    renamed = {usual: config.get(key) for key, usual in names.items() if key in config}
    config = Fields({**DEFAULTS, **model_type.defaults, **config.values, **renamed}, config.where)
    config.choice("hidden_act", model_type.activations, model_type.activations[0])
    for flag, supported in {**FIXED_FLAGS, **model_type.fixed_flags}.items():
        if config.flag(flag, supported) != supported:
            config.refuse(flag, str(supported).lower())
    return architecture, model_type, config
