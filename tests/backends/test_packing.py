import os
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from llathe import ModelError
from llathe.backends import capacity
from llathe.backends.cpu import weights
from llathe.backends.cpu.kernels.packing import pack
from llathe.backends.cpu.kernels.weight_types import LAYOUTS
from llathe.formats.file import ModelFile
from llathe.formats.tensor import MXFP4, Q4_0, Q8_0
from llathe.jit import select_tier

TIER, ROWS, BLOCKS, OFFSET = select_tier()[0], 1001, 3, 7


def stored(folder, type):
    data = np.random.default_rng(0).bytes(OFFSET + ROWS * BLOCKS * type.block_bytes)
    (folder / "weights").write_bytes(data)
    shape = (ROWS, BLOCKS * type.block_size)
    return ModelFile(folder / "weights").tensor("weights", type, shape, OFFSET)


def packed(tensor, advance=lambda size: None):
    target = np.zeros(weights.Packing.of_tensor(TIER, tensor).bytes, np.uint8)
    weights.pack_tensors(TIER, 2, {tensor: target}, advance)
    return target


@pytest.mark.parametrize(("type", "scale_bytes"), [(Q4_0, 2), (Q8_0, 2), (MXFP4, 1)])
@pytest.mark.parametrize("fewest_runs", [1, 100])
def test_runs_and_chunks_make_one_matrix(monkeypatch, tmp_path, type, scale_bytes, fewest_runs):
    monkeypatch.setattr(weights, "CHUNK_BYTES", 4000)
    monkeypatch.setattr(weights, "FEWEST_RUNS", fewest_runs)
    tensor, sizes = stored(tmp_path, type), []
    shape = weights.Packing.of_tensor(TIER, tensor)
    rows = np.pad(tensor.read(), ((0, shape.panels * shape.panel_rows - ROWS), (0, 0)))
    blocks = rows.reshape(shape.panels, shape.panel_rows, BLOCKS, -1).swapaxes(1, 2)
    fields = np.split(blocks, range(scale_bytes, type.block_bytes, 4), axis=-1)
    expected = np.concatenate([x.reshape(shape.panels, BLOCKS, -1) for x in fields], axis=-1)
    assert np.array_equal(packed(tensor, sizes.append), expected.ravel())
    assert len(sizes) > 1 and sum(sizes) == tensor.nbytes


@pytest.mark.parametrize("name", LAYOUTS)
def test_no_type_reads_outside_its_block(name):
    """Tracing raises if it would."""
    pack.specialize(TIER, layout=LAYOUTS[name]).trace()


def test_a_file_that_shrinks_is_an_error(tmp_path):
    tensor = stored(tmp_path, Q8_0)
    os.truncate(tmp_path / "weights", tensor.nbytes // 2)
    with pytest.raises(ModelError, match="has shrunk"):
        packed(tensor)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the system takes no such advice")
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_only_what_cannot_stay_cached_is_evicted(monkeypatch, tmp_path, share):
    tensor, advice = stored(tmp_path, Q8_0), []
    memory = SimpleNamespace(available=capacity.WORKING_BYTES + (2 - share) * tensor.nbytes)
    monkeypatch.setattr(weights, "CHUNK_BYTES", 1)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "posix_fadvise", lambda *given: advice.append(given[1:3]))
    packed(tensor)
    evicted = sorted(byte for start, size in advice for byte in range(start, start + size))
    assert evicted == list(range(OFFSET, OFFSET + len(evicted)))
    assert len(evicted) / tensor.nbytes == pytest.approx(share, rel=0.1)
