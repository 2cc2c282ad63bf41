"""The encoders, judged by the gguf package's encoders and decoders."""

import gguf
import numpy as np
import pytest

from llathe.errors import ModelError
from llathe.formats.quantize.convert import quantize_tensor
from llathe.formats.tensor import (
    BF16,
    F16,
    F32,
    MXFP4,
    Q4_0,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    Tensor,
)

PLAIN = [F16, BF16, Q8_0, Q4_0, MXFP4]
SEARCHED = {Q5_0: 32, Q5_1: 32, Q4_K: 16, Q5_K: 32, Q6_K: 64}


def each(types):
    return pytest.mark.parametrize("type", types, ids=lambda type: type.name)


def hard_rows():
    """[?, 512]: all sizes of weights, outliers, one-sided and constant blocks, and ties."""
    random = np.random.default_rng(0)
    noise = random.standard_normal((8, 512))
    rows = [noise * size for size in (1e-7, 1e-4, 0.02, 1, 1e4)]
    rows += [random.standard_t(1.5, (8, 512)), abs(noise) + 3, -abs(noise) - 3]
    rows += [np.full((1, 512), value) for value in (0, 0.3, -0.3, 65504, -65504)]
    rows += [
        random.choice([-65504, 65504], (2, 512)),
        noise * np.repeat(np.logspace(-4, 0, 16), 32),
    ]
    ties = random.integers(-254, 255, (8, 512)) / 2
    ties[:, 5::32] = 127
    return np.concatenate([*rows, ties, random.integers(-16, 17, (8, 512)) / 2], dtype=np.float32)


def gguf_bytes(values, type):
    return gguf.quantize(values, gguf.GGMLQuantizationType(type.id)).view(np.uint8)


def stored_as(values, type):
    return Tensor.from_bytes("w", type, values.shape, gguf_bytes(values, type))


@each(PLAIN)
def test_plain_types_have_the_reference_bytes(type):
    values = hard_rows()
    encoded = quantize_tensor(stored_as(values, F32), type).read()
    np.testing.assert_array_equal(encoded, gguf_bytes(values, type))


@pytest.mark.parametrize(("given", "wanted"), [(F16, BF16), (BF16, F16), (F16, Q8_0), (BF16, Q4_0)])
def test_sixteen_bit_sources(given, wanted):
    source = stored_as(hard_rows()[:40], given)
    encoded = quantize_tensor(source, wanted).read()
    np.testing.assert_array_equal(encoded, gguf_bytes(source.floats(), wanted))


@pytest.mark.parametrize("columns", [1, 31, 33])
def test_rows_of_floats_may_have_any_width(columns):
    values = hard_rows()[20:23, :columns].copy()
    tensor = quantize_tensor(stored_as(values, F32), F16)
    np.testing.assert_array_equal(tensor.floats(), values.astype(np.float16))
    assert tensor.read(1, 1).shape == (0, 2 * columns)


@each([Q5_0, Q5_1])
def test_small_blocks_do_not_depend_on_their_neighbours(type):
    values = hard_rows()
    whole = quantize_tensor(stored_as(values, F32), type).floats()
    part = quantize_tensor(stored_as(values[:, 32:128].copy(), F32), type).floats()
    np.testing.assert_array_equal(part, whole[:, 32:128])


@each(SEARCHED)
def test_searched_types_beat_a_grid_that_spans_each_sub_block(type):
    values = np.random.default_rng(1).standard_t(6, (64, 512)).astype(np.float32) / 50
    top = SEARCHED[type] - 1
    parts = values.reshape(-1, 16 if type == Q6_K else 32)
    high, low = parts.max(1, keepdims=True), parts.min(1, keepdims=True)
    if type in (Q5_0, Q6_K):
        low, step = 0, np.maximum(high, -low) / ((top + 1) / 2)
    else:
        step = (high - low) / top
    spanned = np.rint((parts - low) / step) * step + low  # With exact scales, which is generous.
    decoded = quantize_tensor(stored_as(values, F32), type).floats()
    gain = 0.95 if type == Q5_0 else 0.9  # It has the fewest grids to choose from.
    assert np.sum((decoded - values) ** 2) < gain * np.sum((spanned - parts) ** 2)


@each(SEARCHED)
def test_searched_types_keep_every_weight_within_two_steps(type):
    values = hard_rows()
    decoded = quantize_tensor(stored_as(values, F32), type).floats()
    blocks, errors = values.reshape(-1, 256), abs(decoded - values).reshape(-1, 256)
    step = 2 * abs(blocks).max(1) / (SEARCHED[type] - 1)
    assert (errors.max(1) <= 2 * step + 2.0**-24).all()
    assert not decoded[~values.any(1)].any()


@each([*PLAIN, *SEARCHED])
def test_bytes_depend_on_neither_the_tier_nor_the_rows_asked_for(type, monkeypatch):
    source = stored_as(hard_rows(), F32)
    monkeypatch.delenv("LLATHE_ISA", raising=False)
    best = quantize_tensor(source, type).read()
    monkeypatch.setenv("LLATHE_ISA", "generic")
    generic = quantize_tensor(source, type)
    np.testing.assert_array_equal(np.vstack([generic.read(0, 7), generic.read(7)]), best)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("given", [F32, F16, BF16], ids=lambda type: type.name)
@each([F16, Q8_0])
def test_weights_that_are_not_finite_are_refused(type, given, value):
    values = np.ones((3, 32), np.float32)
    values[2, 31] = value
    with pytest.raises(ModelError, match=r"tensor w is damaged: .* (nan|inf)"):
        quantize_tensor(stored_as(values, given), type).read()


@pytest.mark.parametrize(("type", "value"), [(F16, -65520), (Q4_K, 1e9), (BF16, 3.4e38)])
def test_weights_that_would_overflow_are_refused(type, value):
    with pytest.raises(ModelError, match=f"too large for {type.name}"):
        quantize_tensor(stored_as(np.full((1, 256), value, np.float32), F32), type).read()
