"""The bytes and multiply-adds that an operator asks of any back end, from its shapes alone."""

from collections.abc import Iterable, Sequence

from llathe.frozen import Frozen
from llathe.graph.batch import SpanRows


class Cost(Frozen):
    """An operator's work, in terms that a step's size then multiplies."""

    weight_bytes: int = 0
    """Read once in a step."""
    multiply_adds_per_row: int = 0
    elements_per_key: int = 0
    """Read from the KV cache, for each position that a span sees."""
    multiply_adds_per_key: int = 0
    """For each pair of a token and a position that it sees."""
    window: int | None = None
    share_per_token: float = 1.0
    """Of the weights. It is less than 1 for experts, which a step reads only if they are chosen."""
    state_bytes: int = 0
    """Of recurrent state, read and written for each span."""

    def bytes(self, spans: Sequence[SpanRows], bytes_per_element: float) -> int:
        """The most that a step reads."""
        share = min(1, self.share_per_token * sum(span.length for span in spans))
        keys = sum(
            span.length + min(span.position, (self.window or span.position + 1) - 1)
            for span in spans
        )
        cached = keys * self.elements_per_key * bytes_per_element + len(spans) * self.state_bytes
        return round(share * self.weight_bytes + cached)

    def multiply_adds(self, rows: int, spans: Iterable[SpanRows]) -> int:
        pairs = sum(keys_seen(span.position, span.length, self.window) for span in spans)
        return rows * self.multiply_adds_per_row + pairs * self.multiply_adds_per_key


def keys_seen(start: int, count: int, window: int | None) -> int:
    """The keys that `count` queries from position `start` on attend to, summed over the queries."""
    growing = min(count, max(0, (window or start + count) - start))
    return growing * (2 * start + growing + 1) // 2 + (count - growing) * (window or 0)
