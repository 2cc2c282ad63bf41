"""MatMulNBits against its definition."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.nbits import random_operands

from llathe import RequestError
from llathe.backends.cpu.kernels.arithmetic import choose_arithmetic
from llathe.backends.cpu.kernels.blockwise import blockwise
from llathe.jit import select_tier
from llathe.ops import MatMulNBits


@pytest.mark.parametrize(
    ("bits", "block_size", "zero_points", "level"),
    [
        (4, 16, "packed", 4),
        (4, 32, None, 4),
        (4, 64, None, 4),
        (4, 256, "float", 4),
        (8, 64, None, 4),
        (8, 16, None, 4),
        (8, 256, "packed", 4),
        (4, 32, "packed", 1),
        (8, 16, None, 1),
    ],
)
def test_results_with_the_same_bits_for_any_rows(bits, block_size, zero_points, level):
    k, n = 300, 37
    *operands, weights = random_operands(k, n, bits, block_size, zero_points)
    matmul = MatMulNBits(
        *operands, k=k, n=n, bits=bits, block_size=block_size, accuracy_level=level
    )
    a = np.random.default_rng(1).standard_normal((3, 5, k), np.float32)
    a[0, 0] = 1
    got, want = matmul(a), a @ weights.T
    # Tiers with no dot product for whole bytes give those weights 16-bit activations.
    layout = blockwise(bits, block_size, 4 if zero_points else 0)
    arithmetic = choose_arithmetic(select_tier()[0], layout, "int8")
    bound = 1e-6 if level == 1 else {"int16": 1e-4, "int8": 1e-2}[arithmetic.activations.name]
    assert got.dtype == np.float32 and got.flags.c_contiguous
    assert np.linalg.norm(got - want) < bound * np.linalg.norm(want)
    np.testing.assert_array_equal(matmul(a[1, 2]), got[1, 2])
    assert matmul(a[:0]).shape == (0, 5, n)


def test_so_many_rows_that_a_last_chunk_could_come_out_tiny():
    matmul = MatMulNBits(*random_operands(64, 32, 4, 32)[:3], k=64, n=32)
    a = np.random.default_rng(0).standard_normal((35_718, 64), np.float32)
    np.testing.assert_array_equal(matmul(a)[-9:], matmul(a[-9:]))


def test_many_threads_and_many_matrices():
    matmuls = [MatMulNBits(*random_operands(64, 32, 4, 32, seed=s)[:3], k=64, n=32) for s in (0, 1)]
    inputs = [np.random.default_rng(i).standard_normal((1 + i % 2 * i, 64)) for i in range(200)]

    def multiply(index):
        return matmuls[index % 3 % 2](inputs[index % 200]).tolist()

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(multiply, range(200))) == [multiply(i) for i in range(200)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 3}, "bits must be"),
        ({"block_size": 24}, "block_size must be"),
        ({"accuracy_level": 5}, "accuracy_level must be"),
        ({"k": 0}, "k must be"),
        ({"n": 2.0}, "n must be"),
        ({"k": 65}, r"b has shape \[8, 2, 16\], but must have \[8, 3, 16\]"),
        ({"b": np.zeros((8, 2, 16))}, "b must be uint8"),
        ({"scales": np.zeros((2, 8))}, "scales has shape"),
        ({"scales": "big"}, "scales must hold real numbers"),
        ({"zero_points": np.zeros((8, 2), np.uint8)}, "zero_points has shape"),
        ({"a": np.zeros(63)}, "last size must be 64"),
        ({"a": 1.0}, "last size must be 64"),
        ({"a": [[1], [1, 2]]}, "a is not an array"),
    ],
)
def test_bad_arguments(change, message):
    b, scales, *_ = random_operands(64, 8, 4, 32)
    arguments = {"b": b, "scales": scales, "k": 64, "n": 8, "a": np.zeros(64)} | change
    a = arguments.pop("a")
    with pytest.raises(RequestError, match=message):
        MatMulNBits(**arguments)(a)
