"""Divides a step's attention into tiles of queries, each with the pages that it can see."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from llathe.frozen import Frozen
from llathe.graph import Attention, Cache, SpanRows

NO_WINDOW = 2**31
"""Longer than any context."""


class AttentionShape(Frozen):
    """`group` query heads of `size` share each KV head. Layers of one shape share their tiles."""

    kv_heads: int
    group: int
    size: int
    window: int
    cache: Cache

    @classmethod
    def of(cls, node: Attention) -> Self:
        group, window = node.heads // node.kv_heads, min(node.window or NO_WINDOW, NO_WINDOW)
        return cls(node.kv_heads, group, node.head_size, window, node.state.cache)


class QueryTile(NamedTuple):
    """A run of a span's (token, query head) pairs that share a KV head.

    They see `page_count` entries of the span's page table, from `first_page` on.
    """

    span: SpanRows
    first_query: int
    queries: int
    first_page: int
    page_count: int


def query_tiles(
    spans: Iterable[SpanRows], shape: AttentionShape, height: int, page_size: int
) -> list[QueryTile]:
    """Tiles of up to `height` queries, in order."""
    tiles = []
    for span in spans:
        for first in range(0, span.length * shape.group, height):
            queries = min(height, span.length * shape.group - first)
            oldest = max(0, span.position + first // shape.group + 1 - shape.window)
            newest = span.position + (first + queries - 1) // shape.group
            pages = newest // page_size - oldest // page_size + 1
            tiles.append(QueryTile(span, first, queries, oldest // page_size, pages))
    return tiles
