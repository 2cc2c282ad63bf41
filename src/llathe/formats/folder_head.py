"""Brings a folder's multi-token prediction head to GGUF's layout: one block after the last."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from llathe.formats.model_type import Keys, Tensors

HEAD_MODULES = {
    **{name: f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    "shared_head.norm": "nextn.shared_head_norm",
    "shared_head.head": "nextn.shared_head_head",
}
"""The modules that only a head's layer has, each with its GGUF name."""


def as_layer(stored: Tensors, layer: int, starts: Mapping[str, str]) -> Tensors:
    """A head's tensors under the names of that `layer`, by `ModelType.head_names`.

    Any later layers of the head are left out, as the first can draft any number of tokens.
    """
    tensors = {}
    for name, tensor in stored.items():
        for start, replacement in {rf"layers\.{layer}\.": "", **starts}.items():
            if match := re.match(rf"(?:model\.)?{start}", name):
                own = f"model.layers.{layer}.{replacement}{name[match.end() :]}"
                tensors[own] = replace(tensor, name=own)
                break
    return tensors


def head_keys(keys: Keys) -> Keys:
    """The hyperparameters that change when a head, which has attention, becomes the last block."""
    changes = {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
    for key in ("attention.recurrent_layers", "attention.head_count_kv", "feed_forward_length"):
        if isinstance(values := keys.get(key), np.ndarray):
            changes[key] = np.append(values, False if values.dtype == bool else values.max())
    return changes
