"""What a model computes (`Graph`) and what it computes it on (`Batch`)."""

from llathe.graph.batch import Batch, Rows, Span, SpanRows
from llathe.graph.cost import Cost
from llathe.graph.graph import Graph
from llathe.graph.ops import (
    Activation,
    Add,
    Attention,
    Embed,
    GatedLinear,
    Linear,
    Multiply,
    Node,
    Norm,
    Rotary,
    SelectRows,
    SoftCap,
)
from llathe.graph.state import Cache, Paged, Recurrent, State, Window

__all__ = [
    "Activation",
    "Add",
    "Attention",
    "Batch",
    "Cache",
    "Cost",
    "Embed",
    "GatedLinear",
    "Graph",
    "Linear",
    "Multiply",
    "Node",
    "Norm",
    "Paged",
    "Recurrent",
    "Rotary",
    "Rows",
    "SelectRows",
    "SoftCap",
    "Span",
    "SpanRows",
    "State",
    "Window",
]
