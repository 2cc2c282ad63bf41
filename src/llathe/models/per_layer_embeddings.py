"""Per-layer embeddings: a short vector for each token and layer, which gates an added branch."""

import math
from itertools import pairwise

from llathe.graph import Embed, Linear, Multiply, Node, Norm, Slice
from llathe.models.block import Block
from llathe.models.transformer import Transformer


def per_layer_embeddings(model: Transformer, x: Node, split: int) -> list[Node]:
    """Each layer's (norm(project(x) / sqrt(width)) + sqrt(size) * table[token]) / sqrt(2).

    `x` is the token embeddings. The layers from `split` on are projected apart from the earlier
    ones, so that they can run on fewer rows. The list is empty for a model that has none.
    """
    size = model.settings.integer("embedding_length_per_layer_input", least=0)
    if not size:
        return []
    vocabulary = model.tensor("token_embd.weight", None, model.width).rows
    table = model.tensor("per_layer_token_embd.weight", vocabulary, model.depth * size)
    projection = model.tensor("per_layer_model_proj.weight", model.depth * size, model.width)
    weight = model.vector("per_layer_proj_norm.weight", size) / math.sqrt(2)
    epsilon = model.settings.number("attention.layer_norm_rms_epsilon")

    looked_up = Embed(table, math.sqrt(size / 2))
    layers: list[Node] = []
    for start, stop in pairwise(sorted({0, split * size, model.depth * size})):
        projected = Linear(x, projection.slice_rows(start, stop), scale=model.width**-0.5)
        summed = Norm(projected, weight, epsilon) + Slice(looked_up, start, stop)
        layers += [Slice(summed, first, first + size) for first in range(0, stop - start, size)]
    return layers


def per_layer_branch(block: Block, x: Node, embedding: Node) -> Node:
    """norm(project(gelu(gate(x)) * embedding)): [rows, width] to [rows, width]."""
    model = block.model
    gate = model.linear(x, block.named("inp_gate"), embedding.width, "gelu")
    y = model.linear(Multiply(gate, embedding), block.named("proj"), model.width)
    return block.rms_norm(y, "post_norm")
