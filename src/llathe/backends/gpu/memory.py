"""Buffers that grow as they are needed: activations, scratch space and the KV cache."""

from contextlib import suppress
from typing import NamedTuple

import wgpu

from llathe.backends.gpu.device import STORAGE, Device
from llathe.backends.gpu.shader import PAGE_SIZE, ceil_div
from llathe.errors import LlatheError
from llathe.plan import AttentionShape, Buffer


class GrowingBuffer:
    """Memory whose contents need not outlast a step."""

    def __init__(self, device: Device, purpose: str, usage: int = STORAGE) -> None:
        self._device, self._purpose, self._usage = device, purpose, usage
        self.handle = device.allocate(64, purpose, usage)

    def grow(self, size: int) -> None:
        """To `size` bytes at least, with a new `handle`."""
        roomy = min(1 << (size - 1).bit_length(), self._device.binding_bytes // 16 * 16)
        self.handle = self._device.allocate(max(size, roomy), self._purpose, self._usage)


class LayerStates(GrowingBuffer):
    """One layer's recurrent states, `slot_bytes` for each slot. Growing keeps them."""

    def __init__(self, device: Device, slot_bytes: int) -> None:
        super().__init__(device, "recurrent states")
        self.slot_bytes = slot_bytes

    def grow(self, size: int) -> None:
        old = self.handle
        # Every layer takes as much room to spare, and a slot of all of them is tens of megabytes.
        with suppress(LlatheError):
            spare = size // self.slot_bytes // 4 * self.slot_bytes
            self.handle = self._device.allocate(size + spare, self._purpose)
        if self.handle is old:
            self.handle = self._device.allocate(size, self._purpose)
        encoder = self._device.encode()
        encoder.copy_buffer_to_buffer(old, 0, self.handle, 0, old.size)
        self._device.submit(encoder.finish())
        self._device.wait()


def stride_of(width: int) -> int:
    """The floats in a row of activations, which is padded with zeros to whole runs of 32."""
    return 32 * ceil_div(width, 32)


class Columns(NamedTuple):
    """A buffer's columns from `start` on: `Rows` in WGSL."""

    buffer: Buffer
    start: int = 0
    together: int = 1
    """How many of the buffer's rows count as one."""

    @property
    def stride(self) -> int:
        return self.together * stride_of(self.buffer.width)

    def after(self, columns: int) -> "Columns":
        return self._replace(start=self.start + columns)


class Slotted(Buffer):
    """A buffer with a row for each of a token's `slots`: its experts, or its heads."""

    slots: int

    def by_token(self) -> Columns:
        return Columns(self, 0, self.slots)


def token_bytes(buffer: Buffer) -> int:
    return 4 * stride_of(buffer.width) * (buffer.slots if isinstance(buffer, Slotted) else 1)


class CachePart(NamedTuple):
    """Some of a layer's KV heads: [heads, pages, a head's page]."""

    cache: wgpu.GPUBuffer
    first_head: int
    heads: int
    pages: int


def head_page_bytes(kv: str, head_size: int) -> int:
    chunks = ceil_div(head_size, 8)
    if kv == "q8_0":
        return PAGE_SIZE * (16 * chunks + 4 * ceil_div(chunks, 4))
    return PAGE_SIZE * chunks * (64 if kv == "f32" else 32)


class LayerCache:
    """One layer's keys and values. What exceeds a binding is split by heads, not by pages, so
    that a dispatch finds a whole sequence in one buffer wherever its pages lie.
    """

    def __init__(self, device: Device, shape: AttentionShape, page_bytes: int) -> None:
        self._device, self._kv_heads, self.page_bytes = device, shape.kv_heads, page_bytes
        self.cache = shape.cache
        self.parts: list[CachePart] = []
        self.pages = 0

    def grow(self, pages: int) -> None:
        """Reallocate for `pages` and copy. On failure the old buffers are kept."""
        device, head_bytes = self._device, pages * self.page_bytes
        together, parts = device.binding_bytes // head_bytes, []
        for first in range(0, self._kv_heads, together):
            heads = min(together, self._kv_heads - first)
            buffer = device.allocate(heads * head_bytes, "the KV cache")
            parts.append(CachePart(buffer, first, heads, pages))
        if self.parts:
            encoder = device.encode()
            for old, new in zip(self._heads(self.parts), self._heads(parts), strict=True):
                encoder.copy_buffer_to_buffer(*old, *new, self.pages * self.page_bytes)
            device.submit(encoder.finish())
            device.wait()
        self.parts, self.pages = parts, pages

    def _heads(self, parts: list[CachePart]) -> list[tuple[wgpu.GPUBuffer, int]]:
        """Where each one starts."""
        return [(p.cache, h * p.pages * self.page_bytes) for p in parts for h in range(p.heads)]
