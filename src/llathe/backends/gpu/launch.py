"""One run of a shader, before its buffers are bound."""

from typing import Any, NamedTuple

from llathe.backends.gpu.device import Grid
from llathe.backends.gpu.shader import Shader

BYTE_WORK = 16
"""Multiply-adds that take about as long as reading a byte."""


class Launch(NamedTuple):
    """`bytes` counts the weights or the cache that it reads. Tuning `problem` times it."""

    name: str
    shader: Shader
    arguments: dict[str, Any]
    grid: Grid
    bytes: int = 0
    multiply_adds: int = 0
    operands: str = "f32"
    problem: str = ""

    @property
    def work(self) -> int:
        """In multiply-adds, to judge how long it will take."""
        return self.multiply_adds + BYTE_WORK * self.bytes
