"""A request's random numbers: a function of its seed, the position in the answer and the token.

A draw is by the Gumbel-max trick: the token with the highest sum of logit and noise wins. Two
models that are given the same noise agree with a chance of at least (1 - d) / (1 + d), where d is
the total variation distance between them (Daliri, Musco and Suresh, 2024). One uniform number
looked up in two sorted distributions has no such bound, as one swap of ranks shifts all the rest.
"""

import struct
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Odd multipliers that spread every bit of a counter over the high bits.
MULTIPLIERS = (0x9E3779B1, 0x21F0AAAD, 0x735A2D97)


class Noise(NamedTuple):
    """The two 32-bit keys of one position."""

    first: int
    second: int

    @classmethod
    def at(cls, seed: int, position: int) -> "Noise":
        digest = blake2b(struct.pack("<QQ", seed, position)).digest()
        return cls(*struct.unpack_from("<II", digest))

    def gumbel(self, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
        bits = (tokens.astype(np.uint32) ^ self.first) * MULTIPLIERS[0]
        bits = ((bits ^ bits >> 16) + self.second) * MULTIPLIERS[1]
        bits = (bits ^ bits >> 15) * MULTIPLIERS[2]
        return -np.log(-np.log1p(((bits >> 1) + 0.5) / -(2.0**31)))
