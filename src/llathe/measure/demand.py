"""A model's roofline cost: the bytes and multiply-adds that any engine needs to run it."""

from dataclasses import dataclass

from llathe.backends.program import KV_BYTES_PER_VALUE, keys_seen
from llathe.graph import GatedLinear, Graph, Linear, Node, SelectRows


@dataclass(frozen=True)
class Demand:
    """Weight bytes, and matmul multiply-adds for each token and for each row of logits."""

    weight_bytes: int
    products_per_token: int
    products_per_output: int
    layers: list[tuple[int | None, float, int]]
    """Attention's window, and its bytes and multiply-adds for each key that a token sees."""

    @classmethod
    def of(cls, graph: Graph, kv: str) -> "Demand":
        selected: set[Node] = set()
        size, products = 0, [0, 0]
        for node in graph.nodes:
            if isinstance(node, SelectRows) or selected.intersection(node.inputs.values()):
                selected.add(node)
            if isinstance(node, Linear | GatedLinear):
                for matrix in (node.weight,) if isinstance(node, Linear) else (node.gate, node.up):
                    size += matrix.nbytes
                    products[node in selected] += matrix.rows * matrix.columns
        value_bytes = KV_BYTES_PER_VALUE[kv]
        layers = [(n.window, 2 * n.keys.width * value_bytes, 2 * n.width) for n in graph.attentions]
        return cls(size, products[False], products[True], layers)

    def decoding_bytes(self, start: int, count: int) -> float:
        """The bytes of weights and KV cache read to decode `count` tokens from position `start`."""
        cached = sum(size * keys_seen(start, count, window) for window, size, _ in self.layers)
        return count * self.weight_bytes + cached

    def prompt_products(self, start: int, count: int) -> int:
        """The multiply-adds to prefill `count` tokens from position `start`."""
        attention = sum(each * keys_seen(start, count, window) for window, _, each in self.layers)
        return count * self.products_per_token + self.products_per_output + attention
