"""Multi-head latent attention: the cache holds one compressed row a token, for all heads.

A head's key and value are linear in the latent. So its key matrix is applied to the query instead,
and its value matrix to the result, and the latent is never expanded.
"""

from collections.abc import Callable

from llathe.formats.stacks import reshaped, slice_each
from llathe.formats.tensor import Tensor
from llathe.formats.transforms import Transposer, as_float16
from llathe.frozen import Frozen
from llathe.graph import Attention, Concatenate, HeadLinear, Linear, Node, Norm, Rotary
from llathe.models.block import Block
from llathe.models.transformer import Transformer

NORM_EPSILON = 1e-6
"""Of the two norms inside attention, whatever the model's other norms use."""


class LatentSizes(Frozen):
    """A head's key has `plain` columns that come from the `latent`, then `rotated` shared ones."""

    latent: int
    plain: int
    rotated: int
    value: int

    @classmethod
    def of(cls, model: Transformer) -> "LatentSizes":
        # Newer files give the cache's sizes under the usual keys, and a head's under their own.
        settings = model.settings
        suffix = "_mla" if "attention.key_length_mla" in settings else ""
        key = settings.integer(f"attention.key_length{suffix}", least=3)
        rotated = settings.integer("rope.dimension_count", most=key - 1)
        value = settings.integer(f"attention.value_length{suffix}")
        return cls(settings.integer("attention.kv_lora_rank"), key - rotated, rotated, value)


def latent_attention(
    block: Block,
    x: Node,
    rotary: Rotary,
    scale: float,
    adjust_queries: Callable[[Node], Node] | None = None,
) -> Node:
    """Self-attention with all its projections: [rows, width] to [rows, width]."""
    model, sizes = block.model, LatentSizes.of(block.model)
    key_matrices, value_matrices = _head_matrices(block, sizes)
    plain, rotated = _queries(block, x, sizes)
    queries: Node = Concatenate(rotated, HeadLinear(plain, key_matrices), model.heads)
    if adjust_queries:
        queries = adjust_queries(queries)
    latent, key = model.fused_linear(x, block.named("attn_kv_a_mqa"), sizes.latent, sizes.rotated)
    keys = Concatenate(key, _norm(block, latent, "attn_kv_a_norm"))
    y = Attention(queries, keys, None, keys.width, scale, rotary, latent_size=sizes.latent)
    return model.linear(HeadLinear(y, value_matrices), block.named("attn_output"), model.width)


def split_keys_and_values(both: Tensor, heads: int, plain: int) -> tuple[Tensor, Tensor]:
    """[heads * (plain + value), latent] as [heads, latent, plain] and [heads, value, latent]."""
    rows = both.rows // heads
    both = reshaped(both, heads, rows)
    keys, values = slice_each(both, 0, plain), slice_each(both, plain, rows)
    # A quantized block runs along a row, so it cannot be transposed.
    return Transposer().transposed(as_float16(keys) if keys.type.quantized else keys), values


def _head_matrices(block: Block, sizes: LatentSizes) -> tuple[Tensor, Tensor]:
    model, heads = block.model, block.model.heads
    if block.has("attn_kv_b.weight") and not block.has("attn_k_b.weight"):
        rows = heads * (sizes.plain + sizes.value)
        both = model.tensor(block.named("attn_kv_b.weight"), rows, sizes.latent)
        return split_keys_and_values(both, heads, sizes.plain)
    return (
        model.tensor(block.named("attn_k_b.weight"), heads, sizes.latent, sizes.plain),
        model.tensor(block.named("attn_v_b.weight"), heads, sizes.value, sizes.latent),
    )


def _queries(block: Block, x: Node, sizes: LatentSizes) -> tuple[Node, Node]:
    """Every head's plain part [rows, heads * plain], and its rotated part."""
    model, name, size = block.model, "attn_q.weight", sizes.plain + sizes.rotated
    if rank := model.settings.integer("attention.q_lora_rank", 0, least=0):
        x = _norm(block, model.linear(x, block.named("attn_q_a"), rank), "attn_q_a_norm")
        name = "attn_q_b.weight"
    weight = model.tensor(block.named(name), model.heads * size, x.width)
    heads = reshaped(weight, model.heads, size)
    plain, rotated = slice_each(heads, 0, sizes.plain), slice_each(heads, sizes.plain, size)
    return Linear(x, reshaped(plain, plain.rows)), Linear(x, reshaped(rotated, rotated.rows))


def _norm(block: Block, x: Node, name: str) -> Node:
    return Norm(x, block.model.vector(block.named(f"{name}.weight"), x.width), NORM_EPSILON)
