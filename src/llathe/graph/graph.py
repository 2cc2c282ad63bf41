"""A model's forward pass, as a list of nodes in execution order."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llathe.graph.ops import Add, Attention, Embed, GatedLinear, Linear, Node, Norm, SelectRows


@dataclass(frozen=True, repr=False)
class Graph:
    """Nodes in topological order. The last is the logits of the batch's output rows."""

    nodes: tuple[Node, ...]

    @classmethod
    def of(cls, logits: Node) -> "Graph":
        """The graph that computes `logits`, dropping unwanted rows as early as it can.

        Only attention looks across rows, so whatever no attention depends on (the last layer's
        MLP, the output matrix) runs on the output rows alone.
        """
        nodes = _in_order([logits])
        sources = [node for node in nodes if isinstance(node, Attention | Embed)]
        on_all_rows = set(_in_order(sources))
        selected: dict[Node, Node] = {}
        for node in nodes:
            inputs: dict[str, Any] = {name: selected[x] for name, x in node.inputs.items()}
            selected[node] = SelectRows(node) if node in on_all_rows else replace(node, **inputs)
        return cls(tuple(_in_order([selected[logits]])))

    @property
    def logits(self) -> Node:
        return self.nodes[-1]

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        """For each node, those that read it, once for each input that it is of theirs."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in node.inputs.values():
                users[source].append(node)
        return users

    def feeds_only_matmuls(self, node: Node) -> bool:
        """Whether it is a norm of whole rows, which its users can apply as they load."""
        kinds = {type(user) for user in self.users[node]}
        whole_rows = isinstance(node, Norm) and len(node.weight) == node.width
        return whole_rows and bool(kinds) and kinds <= {Linear, GatedLinear}

    def feeds_only_a_sum(self, node: Node) -> bool:
        """Whether it is a matmul that can add the sum's other term as it stores."""
        return isinstance(node, Linear) and [type(user) for user in self.users[node]] == [Add]

    def as_residual(self, node: Add) -> tuple[Linear, Node] | None:
        """The sum as such a matmul and the other term, if it has one."""
        for term, other in ((node.right, node.left), (node.left, node.right)):
            if isinstance(term, Linear) and self.feeds_only_a_sum(term):
                return term, other
        return None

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
