"""The NumPy back end: each operator as its definition, and the oracle for every kernel.

Weights are expanded to float32 and activations are never quantized. Sums are taken in float64,
so results hardly depend on the batch, but the same-bits promise is not made here.
"""

from llathe.backends.reference.program import ReferenceBackend

__all__ = ["ReferenceBackend"]
