"""A model's forward pass, as a list of nodes in execution order."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from llathe.graph.attention import Attention, SharedAttention
from llathe.graph.batch import Rows
from llathe.graph.ops import Embed, Input, Node, SelectRows, require
from llathe.graph.state import Recurrent, State


@dataclass(frozen=True, repr=False)
class Graph:
    """Nodes in topological order. The last is the logits of the batch's output rows.

    `hidden` is a second result, if there is one: what the output matrix multiplies.
    """

    nodes: tuple[Node, ...]
    hidden: Node | None = None

    @classmethod
    def of(cls, logits: Node, hidden: Rows | None = None) -> "Graph":
        """The graph that computes `logits`, dropping unwanted rows as early as it can.

        Whatever no operator that mixes rows depends on (the last layer's MLP, the output matrix)
        runs on the output rows alone. `hidden` says for which rows the second result is wanted.
        """
        nodes = _in_order([logits])
        sources = [n for n in nodes if n.mixes_rows or n.reads_positions or not n.inputs]
        # It is a copy, so that the logits are fused and rounded just as they are without it.
        second = replace(logits.inputs["x"]) if hidden == "tokens" else None
        on_all_rows = set(_in_order([*sources, second] if second else sources))
        selected: dict[Node, Node] = {}
        for node in nodes:
            inputs: dict[str, Any] = {name: selected[x] for name, x in node.inputs.items()}
            selected[node] = SelectRows(node) if node in on_all_rows else replace(node, **inputs)
        if hidden == "outputs":
            second = replace(selected[logits].inputs["x"])
        results = [selected[logits], second] if second else [selected[logits]]
        return cls(tuple(_in_order(results)), second)

    def __post_init__(self) -> None:
        for index, node in enumerate(self.nodes):
            if isinstance(node, SharedAttention):
                require(node.owner in self.nodes[:index], "a layer shares no earlier one's cache")

    @property
    def logits(self) -> Node:
        return self.nodes[-1]

    @property
    def input(self) -> Input | None:
        return next((node for node in self.nodes if isinstance(node, Input)), None)

    @property
    def states(self) -> list[State]:
        """What its layers keep for each sequence."""
        return [node.state for node in self.nodes if node.state]

    @property
    def slot_bytes(self) -> int:
        """One sequence's recurrent state, of all layers."""
        return sum(state.bytes for state in self.states if isinstance(state, Recurrent))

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
