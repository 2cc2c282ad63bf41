"""A request's random numbers: a function of its seed, the position in the answer and the token.

A draw is by the Gumbel-max trick: the token with the highest sum of logit and noise wins. Two
models that are given the same noise agree with a chance of at least (1 - d) / (1 + d), where d is
the total variation distance between them (Daliri, Musco and Suresh, 2024). One uniform number
looked up in two sorted distributions has no such bound, as one swap of ranks shifts all the rest.

The noise is -log of an exponential waiting time. The times of a block of 32 ids are made in two
steps: the shortest, which is 32 times as short as any one and falls on a random id, and then what
each of the others adds to it. As an exponential has no memory, that gives independent times, and
one number bounds the noise of a whole block.
"""

import math
import struct
from hashlib import blake2b

from llathe.jit import Value, f32, f64, i32, i64, select, u32

BLOCK = 32
# Odd multipliers that spread every bit of a counter over the high bits.
MULTIPLIERS = (0x9E3779B1, 0x21F0AAAD, 0x735A2D97)
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD


def position_noise(seed: int, position: int) -> tuple[int, float]:
    """The 64-bit key of the tokens' noise at a position, and one more number, uniform in [0, 1)."""
    key, spare = struct.unpack_from("<QI", blake2b(struct.pack("<QQ", seed, position)).digest())
    return key, spare / 2**32


def gumbel(key: Value, token: Value) -> Value:
    """In a kernel: the noise of a u32 `token`, as f64."""
    shared, own = _block_bits(key, token // BLOCK), _random_bits(key, token)
    added = select(_is_first(shared, token), 0, _exponential(own))
    return -_log(_exponential(shared) / BLOCK + added)


def token_bounds(key: Value, tokens: Value) -> Value:
    """In a kernel: an f32 above the noise of each of the u32 `tokens`."""
    shared, own = _block_bits(key, tokens // BLOCK), _random_bits(key, tokens)
    return _bound(shared.to(f32) / BLOCK + select(_is_first(shared, tokens), 0, own.to(f32)))


def block_bounds(key: Value, blocks: Value) -> Value:
    """In a kernel: an f32 above the noise of all tokens in each of the u32 `blocks`."""
    return _bound(_block_bits(key, blocks).to(f32) / BLOCK)


def _random_bits(key: Value, counters: Value) -> Value:
    """31 random bits, as i32, for each u32."""
    bits = (counters ^ key.to(u32)) * MULTIPLIERS[0]
    bits = ((bits ^ bits >> 16) + (key >> 32).to(u32)) * MULTIPLIERS[1]
    return ((bits ^ bits >> 15) * MULTIPLIERS[2] >> 1).view(i32)


def _block_bits(key: Value, blocks: Value) -> Value:
    return _random_bits(key, blocks | 2**31)


def _is_first(block_bits: Value, tokens: Value) -> Value:
    return (block_bits.view(u32) ^ tokens) % BLOCK < 1


def _exponential(bits: Value) -> Value:
    """-log(1 - u), which is at least u, for the uniform u = (bits + 1/2) / 2**31."""
    return -_log(1 - (bits.to(f64) + 0.5) * 2.0**-31)


def _bound(time: Value) -> Value:
    """A little over -log(time / 2**31), by reading the float's bits as its logarithm."""
    return time.view(i32).to(f32) * (-math.log(2) / 2**23) + ((127 + 31) * math.log(2) + 1e-3)


def _log(x: Value) -> Value:
    """log(x) within 1e-10 of it, as the series of 2 * atanh((m - 1) / (m + 1)) for m near 1."""
    exponent = (x.view(i64) - _ROOT_HALF_BITS) >> 52
    mantissa = (x.view(i64) - (exponent << 52)).view(f64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * ratio * (2 / 11) + 2 / 9
    for power in range(7, 0, -2):
        series = series * (ratio * ratio) + 2 / power
    return series * ratio + exponent.to(f64) * math.log(2)
