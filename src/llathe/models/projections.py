"""Splits a fused projection by gathering its matrix's rows at load, so no activation is copied."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from llathe.formats.stacks import gather_rows, grouped_rows
from llathe.graph import Linear


def split_groups(y: Linear, *sizes: int) -> list[Linear]:
    """The parts of a projection whose outputs are groups, each with parts of these `sizes`."""
    return [select_outputs(y, outputs) for outputs in grouped_rows(y.width, *sizes)]


def select_outputs(y: Linear, outputs: NDArray[np.integer]) -> Linear:
    weight = gather_rows(f"{y.weight.name}[{outputs[0]},...,{outputs[-1]}]", y.weight, outputs)
    return replace(y, weight=weight, bias=None if y.bias is None else y.bias[outputs])
