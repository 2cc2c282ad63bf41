"""A model's forward pass, as a list of nodes in execution order."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from llathe.graph.attention import Attention
from llathe.graph.ops import Embed, Node, SelectRows
from llathe.graph.state import State


@dataclass(frozen=True, repr=False)
class Graph:
    """Nodes in topological order. The last is the logits of the batch's output rows."""

    nodes: tuple[Node, ...]

    @classmethod
    def of(cls, logits: Node) -> "Graph":
        """The graph that computes `logits`, dropping unwanted rows as early as it can.

        Whatever no operator that mixes rows depends on (the last layer's MLP, the output matrix)
        runs on the output rows alone.
        """
        nodes = _in_order([logits])
        sources = [n for n in nodes if n.mixes_rows or n.reads_positions or not n.inputs]
        on_all_rows = set(_in_order(sources))
        selected: dict[Node, Node] = {}
        for node in nodes:
            inputs: dict[str, Any] = {name: selected[x] for name, x in node.inputs.items()}
            selected[node] = SelectRows(node) if node in on_all_rows else replace(node, **inputs)
        return cls(tuple(_in_order([selected[logits]])))

    @property
    def logits(self) -> Node:
        return self.nodes[-1]

    @property
    def states(self) -> list[State]:
        """What its layers keep for each sequence."""
        return [node.state for node in self.nodes if node.state]

    @property
    def attentions(self) -> list[Attention]:
        return [node for node in self.nodes if isinstance(node, Attention)]

    def table_rows(self, index: str) -> int | None:
        """How many tokens or positions can be embedded; None if nothing looks them up."""
        tables = [n.table for n in self.nodes if isinstance(n, Embed) and n.index == index]
        return min((table.rows for table in tables), default=None)


def _in_order(roots: Iterable[Node]) -> list[Node]:
    """A topological sort, without recursion: a deep model would overflow Python's stack."""
    done: dict[Node, None] = {}
    stack = list(roots)
    while stack:
        waiting = [x for x in stack[-1].inputs.values() if x not in done]
        if waiting:
            stack.append(waiting[0])
        else:
            done[stack.pop()] = None
    return list(done)
