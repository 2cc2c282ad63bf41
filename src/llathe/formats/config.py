"""Translates a Hugging Face config.json and generation_config.json into GGUF's keys."""

from pathlib import Path
from typing import Any

import numpy as np

from llathe.errors import ModelError
from llathe.formats.checkpoint import PREDICTION_HEAD_NOTE
from llathe.formats.fields import Fields
from llathe.formats.folder_quantization import Quantization
from llathe.formats.model_type import Keys, ModelType, ModelTypes
from llathe.formats.rope_config import translate_rope
from llathe.formats.tensor import Floats
from llathe.frozen import Frozen

MOST_LAYERS, MOST_HEAD_SIZE = 4096, 4096
DEFAULTS = {"rms_norm_eps": 1e-6, "layer_norm_eps": 1e-5, "rope_theta": 10000}
FIXED_FLAGS = {"use_bidirectional_attention": False}
"""Embedding models of any family may set this, and most families' graphs are causal."""
SAMPLING_PREFIX = "general.sampling."
SAMPLING_NAMES = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
"""The sampling settings of generation_config.json, each with its name after SAMPLING_PREFIX."""


class Translation(Frozen):
    """A config.json in GGUF's terms. `vectors` are the settings that GGUF stores as tensors."""

    architecture: str
    model_type: ModelType
    keys: Keys
    vectors: dict[str, Floats]
    tied: bool
    quantization: Quantization | None
    prediction_layers: range
    """The layers after the model's own, which hold a multi-token prediction head."""
    notes: tuple[str, ...]


def translate_config(path: Path, model_types: ModelTypes) -> Translation:
    whole = Fields.read(path)
    quantization = Quantization.of(whole, path.parent)
    architecture, model_type, config = _text_model(whole, model_types)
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
    vectors: dict[str, Floats] = {}
    if model_type.rope:
        rope_keys, vectors = translate_rope(config, head_size)
        keys |= rope_keys
    keys |= model_type.extra_keys(config)
    tied = config.flag("tie_word_embeddings", False) or whole.flag("tie_word_embeddings", False)
    predicting = config.integer("num_nextn_predict_layers", 0, least=0, most=MOST_LAYERS)
    notes = [PREDICTION_HEAD_NOTE] if predicting else []
    for tower in ("vision", "audio"):
        if f"{tower}_config" in whole:
            notes.append(f"the {tower} tower is skipped: only the text model is loaded")
    head = range(layers, layers + predicting)
    return Translation(
        architecture, model_type, keys, vectors, tied, quantization, head, tuple(notes)
    )


def sampling_keys(path: Path) -> dict[str, Any]:
    """The GGUF keys for the numbers in a generation_config.json, which a model need not have."""
    settings = Fields.read(path).values if path.exists() else {}
    keys: dict[str, Any] = {}
    for name, key in SAMPLING_NAMES.items():
        value: Any = settings.get(name)
        if type(value) in (int, float) and abs(value) < 2**31:
            whole = name == "top_k" and value % 1 == 0
            keys[SAMPLING_PREFIX + key] = np.int32(value) if whole else float(value)
    return keys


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


def _text_model(config: Fields, model_types: ModelTypes) -> tuple[str, ModelType, Fields]:
    """The architecture, the model type, and its settings under Llama's names, with defaults."""
    name = config.text("model_type")
    known = {
        each.name: (architecture, each)
        for architecture, types in model_types.items()
        for each in types
        if each.name != name or each.applies(config)
    }
    if name not in known:
        raise ModelError(
            f"{config.where}: model type {name!r} is not supported; "
            f"these are: {', '.join(sorted(known))}"
        )
    architecture, model_type = known[name]
    if model_type.section:
        config = config.section(model_type.section)
    names = model_type.config_names
    renamed = {usual: config.get(key) for key, usual in names.items() if key in config}
    config = Fields({**DEFAULTS, **model_type.defaults, **config.values, **renamed}, config.where)
    config = Fields({**config.values, **model_type.adjust_config(config)}, config.where)
    config.choice("hidden_act", model_type.activations, model_type.activations[0])
    for flag, supported in {**FIXED_FLAGS, **model_type.fixed_flags}.items():
        if config.flag(flag, supported) != supported:
            config.refuse(flag, str(supported).lower())
    return architecture, model_type, config
