import numpy as np
import pytest

from llathe.backends.cpu.memory import Recycler
from llathe.jit import CACHE_LINE, address_of


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[1:, :8][0], lambda x: x.view(np.int32).T, memoryview]
)
def test_a_result_is_not_used_again_while_any_view_of_it_is_kept(keep):
    recycler = Recycler()
    kept = keep(recycler.take(4, 64))
    for _ in range(2):
        assert not np.shares_memory(recycler.take(4, 64), kept)


def test_a_dropped_result_is_used_again_unless_most_of_it_would_be_idle():
    recycler = Recycler()
    recycler.take(8, 64)[:] = 7
    assert (recycler.take(5, 64) == 7).all()
    assert recycler.take(1, 64).base.base.obj.nbytes < 2 * 4 * 64


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_result_is_writable_and_starts_a_cache_line(rows):
    result = (recycler := Recycler()).take(rows, 64)
    assert result.shape == (rows, 64) and result.flags.writeable
    assert not rows or address_of(result) == recycler.address
    assert recycler.address % CACHE_LINE == 0
