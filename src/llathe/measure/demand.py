"""The bytes and multiply-adds that a model asks of any engine, from its shapes alone."""

from collections import Counter

from llathe.backends.program import KV_BYTES_PER_VALUE
from llathe.graph import Graph, SpanRows
from llathe.plan import plan


class Demand:
    def __init__(self, graph: Graph, kv: str) -> None:
        self._costs = Counter((stage.node.cost, stage.out.rows) for stage in plan(graph))
        self._value_bytes = KV_BYTES_PER_VALUE[kv]

    def decoding_bytes(self, start: int, count: int) -> int:
        """To decode `count` tokens from position `start` on."""
        return sum(
            times * cost.bytes([SpanRows(0, 1, position, 0)], self._value_bytes)
            for (cost, _), times in self._costs.items()
            for position in range(start, start + count)
        )

    def prompt_products(self, start: int, count: int) -> int:
        """For `count` tokens from position `start` on, with logits for the last."""
        spans = {
            "tokens": SpanRows(0, count, start, 0),
            "outputs": SpanRows(0, 1, start + count - 1, 0),
        }
        return sum(
            times * cost.multiply_adds(spans[rows].length, [spans[rows]])
            for (cost, rows), times in self._costs.items()
        )
