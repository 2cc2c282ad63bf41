"""From a graph to fused stages and the buffers between them: once, for every back end."""

from llathe.plan.attention import AttentionShape, QueryTile, query_tiles
from llathe.plan.buffers import Buffer, share_buffers
from llathe.plan.fusion import plan
from llathe.plan.stage import Stage, tensor_role

__all__ = [
    "AttentionShape",
    "Buffer",
    "QueryTile",
    "Stage",
    "plan",
    "query_tiles",
    "share_buffers",
    "tensor_role",
]
