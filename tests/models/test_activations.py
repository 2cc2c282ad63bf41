"""An unknown activation is refused, by the graph and by each CPU-side back end's own choice."""

import numpy as np
import pytest

from llathe.backends.cpu.kernels import rows
from llathe.backends.reference import operators
from llathe.errors import ModelError
from llathe.formats.tensor import Tensor
from llathe.graph import Embed, GatedLinear, Linear

MATRIX = Tensor.from_floats("matrix", np.ones((2, 2), np.float32))


@pytest.mark.parametrize("name", ["relu", "SiLU", ""])
def test_a_graph_refuses_it(name):
    with pytest.raises(ModelError, match=f"must be silu or gelu or .*, not '{name}'"):
        Linear(Embed(MATRIX), MATRIX, activation=name)
    with pytest.raises(ModelError, match=f"must be silu or gelu or .*, not '{name}'"):
        GatedLinear(Embed(MATRIX), MATRIX, MATRIX, name)


@pytest.mark.parametrize("activate", [operators.activate, rows.activate])
def test_a_back_end_does_not_take_it_for_the_identity(activate):
    with pytest.raises(AssertionError, match="relu"):
        activate("relu", MATRIX.floats())
