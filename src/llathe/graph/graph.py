"""A model's forward pass, as a list of nodes in execution order."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from llathe.formats.adapted import Update, updates_of
from llathe.frozen import Frozen
from llathe.graph.attention import Attention, BidirectionalAttention, SharedAttention
from llathe.graph.batch import Rows
from llathe.graph.ops import Embed, GatedLinear, Input, Linear, Node, Pool, SelectRows, require
from llathe.graph.state import Recurrent, State


class Graph(Frozen):
    """Nodes in topological order. The last is the logits of the batch's output rows, or an
    embedder's vectors.

    `hidden` is a second result, if there is one: what the output matrix multiplies.
    """

    nodes: tuple[Node, ...]
    hidden: Node | None = None

    __repr__ = object.__repr__  # Its fields would list hundreds of nodes.

    @classmethod
    def of(cls, logits: Node, hidden: Rows | None = None) -> "Graph":
        """The graph that computes `logits`, dropping unwanted rows as early as it can.

        Whatever no operator that mixes rows depends on (the last layer's MLP, the output matrix)
        runs on the output rows alone. `hidden` says for which rows the second result is wanted.
        """
        nodes = in_order([logits])
        sources = [n for n in nodes if n.mixes_rows or n.reads_positions or not n.inputs]
        pools = [node for node in nodes if isinstance(node, Pool)]
        require(len(pools) < 2, "a graph can pool only once")
        sources += [pool.x for pool in pools if pool.kind == "mean"]
        # It is a copy, so that the logits are fused and rounded just as they are without it.
        second = replace(logits.inputs["x"]) if hidden == "tokens" else None
        on_all_rows = set(in_order([*sources, second] if second else sources))
        selected: dict[Node, Node] = {}
        for node in nodes:
            if node in on_all_rows:
                selected[node] = replace(pools[0], x=node) if pools else SelectRows(node)
            elif isinstance(node, Pool):
                selected[node] = selected[node.x]
            else:
                inputs: dict[str, Any] = {name: selected[x] for name, x in node.inputs.items()}
                selected[node] = replace(node, **inputs)
        if hidden == "outputs":
            second = replace(selected[logits].inputs["x"])
        results = [selected[logits], second] if second else [selected[logits]]
        return cls(tuple(in_order(results)), second)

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

    @property
    def needs_whole_texts(self) -> bool:
        """Whether a sequence must be one span, as it must for an encoder."""
        return any(isinstance(node, BidirectionalAttention | Pool) for node in self.nodes)

    @property
    def updates(self) -> list[Update]:
        """Those of LoRA adapters that its matmuls apply."""
        matmuls = (node for node in self.nodes if isinstance(node, Linear | GatedLinear))
        return [update for node in matmuls for x in node.matrices for update in updates_of(x)]

    @property
    def adapters(self) -> int:
        return max((update.adapter + 1 for update in self.updates), default=0)

    def table_rows(self, index: str) -> int | None:
        """How many tokens or positions can be embedded; None if nothing looks them up."""
        tables = [n.table for n in self.nodes if isinstance(n, Embed) and n.index == index]
        return min((table.rows for table in tables), default=None)


def in_order(roots: Iterable[Node]) -> list[Node]:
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
