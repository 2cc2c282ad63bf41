"""What a model computes (`Graph`) and what it computes it on (`Batch`)."""

from llathe.graph.attention import Attention, Rotary
from llathe.graph.batch import Batch, Rows, Span, SpanRows
from llathe.graph.cost import Cost
from llathe.graph.experts import Experts, Gate, Router
from llathe.graph.graph import Graph
from llathe.graph.ops import (
    Activation,
    Add,
    Concatenate,
    Embed,
    GatedLinear,
    HeadLinear,
    Linear,
    Multiply,
    Node,
    Norm,
    ScaleByPosition,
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
    "Concatenate",
    "Cost",
    "Embed",
    "Experts",
    "Gate",
    "GatedLinear",
    "Graph",
    "HeadLinear",
    "Linear",
    "Multiply",
    "Node",
    "Norm",
    "Paged",
    "Recurrent",
    "Rotary",
    "Router",
    "Rows",
    "ScaleByPosition",
    "SelectRows",
    "SoftCap",
    "Span",
    "SpanRows",
    "State",
    "Window",
]
