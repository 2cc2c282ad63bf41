"""Folders whose matrices are stored as MXFP4 or FP8 codes, with their scales beside them."""

import numpy as np
import pytest
from support.tiny_folder import FP8, folder_weights, write_tiny_folder

from llathe.errors import ModelError
from llathe.formats.quantize import quantize_checkpoint
from llathe.models import open_checkpoint

MODULE, NAME = "model.layers.0.mlp.up_proj", "blk.0.ffn_up.weight"
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = {0x00: 0, 0x01: 2**-9, 0x07: 7 * 2**-9, 0x08: 2**-6, 0x38: 1, 0xC3: -2.75, 0x7E: 448}

random = np.random.default_rng(0)
BLOCKS = random.integers(256, size=(96, 2, 16), dtype=np.uint8)
EXPONENTS = random.integers(120, 130, (96, 2), np.uint8)
MXFP4_PARTS = {"_blocks": BLOCKS, "_scales": EXPONENTS}
CODES = random.choice(list(E4M3), (96, 64)).astype(np.uint8).view(FP8)
SCALES = (2.0 ** random.integers(-5, 5, (3, 2))).astype(np.float32)


def open_with(folder, method, parts, **settings):
    """The tiny Llama, with `parts` in place of one matrix."""
    weights = folder_weights()
    del weights[f"{MODULE}.weight"]
    weights |= {MODULE + suffix: values for suffix, values in parts.items()}
    config = {"quantization_config": {"quant_method": method, **settings}}
    return open_checkpoint(write_tiny_folder(folder, config=config, weights=weights))


def test_mxfp4_keeps_its_values_and_its_size_even_in_another_mix(tmp_path):
    checkpoint = open_with(tmp_path, "mxfp4", MXFP4_PARTS)
    codes = np.stack([BLOCKS & 15, BLOCKS >> 4], -1).reshape(96, 2, 32)
    expected = (E2M1[codes] * 2.0 ** (EXPONENTS[..., None] - 127.0)).reshape(96, 64)
    for each in (checkpoint, quantize_checkpoint(checkpoint, "Q8_0")):
        assert each.tensors[NAME].nbytes == BLOCKS.nbytes + EXPONENTS.nbytes
        np.testing.assert_array_equal(each.tensors[NAME].floats(5, 90), expected[5:90])


@pytest.mark.parametrize(
    ("scales", "settings"), [(SCALES[0, :1], {}), (SCALES, {"weight_block_size": [40, 40]})]
)
def test_fp8_is_scaled_by_matrix_or_by_ragged_block(tmp_path, scales, settings):
    parts = {".weight": CODES, ".weight_scale_inv": scales, ".activation_scale": SCALES[0, :1]}
    checkpoint = open_with(tmp_path, "fp8", parts, **settings)
    factors = np.kron(scales, np.ones((40, 40)))[:96, :64] if settings else scales
    expected = np.vectorize(E4M3.get, [float])(CODES) * factors
    np.testing.assert_array_equal(checkpoint.tensors[NAME].floats(5, 90), expected[5:90])
    assert not [name for name in checkpoint.tensors if "scale" in name]


def test_fp8s_nan_stays_nan(tmp_path):
    codes = np.full((96, 64), 0x7F, np.uint8)
    codes[1::2] = 0xFF
    parts = {".weight": codes.view(FP8), ".weight_scale_inv": SCALES[0, :1]}
    assert np.isnan(open_with(tmp_path, "fp8", parts).tensors[NAME].floats()).all()


@pytest.mark.parametrize(
    ("method", "parts", "message"),
    [
        ("mxfp4", {"_blocks": BLOCKS}, "lacks tensor .*up_proj_scales"),
        ("mxfp4", {"_scales": EXPONENTS}, "up_proj_scales is not part of any known matrix"),
        ("mxfp4", MXFP4_PARTS | {"_scales": EXPONENTS[1:]}, "not the two parts of an MXFP4"),
        ("fp8", {".weight": CODES}, "lacks tensor .*weight_scale_inv"),
        ("fp8", {".weight": CODES, ".weight_scale_inv": SCALES}, "a float for each 96 by 64"),
    ],
)
def test_codes_and_scales_that_do_not_pair_are_refused(tmp_path, method, parts, message):
    with pytest.raises(ModelError, match=message):
        open_with(tmp_path, method, parts)
