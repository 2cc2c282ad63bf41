"""A stage is one operator, with whatever has been fused into it."""

import re

from llathe.formats.tensor import Tensor
from llathe.frozen import Frozen
from llathe.graph import GatedLinear, HeadLinear, Linear, Node, Norm
from llathe.plan.buffers import Buffer


class Stage(Frozen, eq=False):
    """Computes `node` into `out`. `inputs` has a buffer for each of the node's, by the same name.

    A matmul or a mixture of experts may also have a `norm` to apply to its input `x` first, and an
    input `residual` to add last.
    """

    node: Node
    inputs: dict[str, Buffer]
    out: Buffer
    norm: Norm | None = None

    @property
    def name(self) -> str:
        """The operator's, or a matmul's role in any layer: `attn_q` for `blk.3.attn_q.weight`."""
        if not isinstance(node := self.node, Linear | GatedLinear | HeadLinear):
            return re.sub(r"(?<=.)(?=[A-Z])", "_", type(node).__name__).lower()
        return tensor_role(node.matrices[0]) + "_up" * isinstance(node, GatedLinear)


def tensor_role(tensor: Tensor) -> str:
    """A matrix's name in any layer."""
    name = re.sub(r"^blk\.\d+\.|\.weight", "", tensor.name)
    return "output" if name == "token_embd" else name
