"""Quantization of float weights to GGUF's types, at load or for writing a file."""

from llathe.formats.quantize.convert import quantize_checkpoint
from llathe.formats.quantize.mixes import MIXES, find_mix

__all__ = ["MIXES", "find_mix", "quantize_checkpoint"]
