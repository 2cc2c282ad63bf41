"""Gemma 4's attention: sliding and global layers with heads of their own, and shared caches."""

import numpy as np

from llathe.graph import Attention, Linear, Node, Norm, SharedAttention
from llathe.models.block import Block
from llathe.models.rotary import rotary, window_rotary
from llathe.models.transformer import Transformer

SHARED_LAYERS = "attention.shared_kv_layers"
KEY_AND_VALUE_TENSORS = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")


class AttentionLayers:
    """Builds each layer's attention, in order.

    A layer from `first_shared` on reads the cache of the last earlier layer of its kind, sliding or
    global, and has no keys or values of its own.
    """

    def __init__(self, model: Transformer) -> None:
        settings = model.settings
        shared = settings.integer(SHARED_LAYERS, 0, least=0, most=model.depth - 1)
        self.first_shared = model.depth - shared
        self._window = settings.integer("attention.sliding_window")
        self._slides = settings.array("attention.sliding_window_pattern", (bool, int), model.depth)
        if set(self._slides) != set(self._slides[: self.first_shared]):
            settings.refuse(SHARED_LAYERS, "few enough to leave a cache for each kind of layer")

        size = settings.integer("attention.key_length_swa", most=4096)
        for key, expected in (("value_length", model.head_size), ("value_length_swa", size)):
            if settings.integer(f"attention.{key}", expected) != expected:
                settings.refuse(f"attention.{key}", f"{expected}, as for keys")
        # Both are by whether a layer slides.
        self._heads = {
            False: (model.head_size, rotary(model)),
            True: (size, window_rotary(model, size)),
        }
        self._owners: dict[bool, Attention] = {}
        model.tensor("rope_freqs.weight", None)  # Without it, every pair of a head would rotate.

    def __call__(self, block: Block, x: Node) -> Node:
        """Self-attention with its projections: [rows, width] to [rows, width]."""
        model, slides = block.model, bool(self._slides[block.index])
        size, rotation = self._heads[slides]
        caches = block.index < self.first_shared
        projections = _project(block, x, size, caches=caches, slides=slides)
        queries = model.rms_norm(projections[0], block.named("attn_q_norm"), size)
        y: Node
        if caches:
            keys = model.rms_norm(projections[1], block.named("attn_k_norm"), size)
            epsilon = model.settings.number("attention.layer_norm_rms_epsilon")
            values = Norm(projections[2], np.ones(size, np.float32), epsilon)
            window = self._window if slides else None
            y = self._owners[slides] = Attention(queries, keys, values, size, 1, rotation, window)
        else:
            # The published checkpoints have these tensors in every layer.
            model.ignored.update(map(block.named, KEY_AND_VALUE_TENSORS))
            y = SharedAttention(queries, self._owners[slides])
        return model.linear(y, block.named("attn_output"), model.width)


def _project(block: Block, x: Node, size: int, *, caches: bool, slides: bool) -> list[Linear]:
    """Queries and, if the layer `caches` them, keys and values. Global values may be the keys."""
    model = block.model
    query_width, key_width = block.heads * size, block.kv_heads * size
    if block.has("attn_qkv.weight"):
        return model.fused_linear(x, block.named("attn_qkv"), query_width, key_width, key_width)
    queries = model.linear(x, block.named("attn_q"), query_width)
    if not caches:
        return [queries]
    keys = model.linear(x, block.named("attn_k"), key_width)
    if slides or block.has("attn_v.weight"):
        return [queries, keys, model.linear(x, block.named("attn_v"), key_width)]
    return [queries, keys, keys]
