"""Any 64-bit processor: 128-bit vectors, and every primitive by its portable definition."""

from llathe.jit.target import Tier

GENERIC = Tier("generic", lanes=4, registers=16)
