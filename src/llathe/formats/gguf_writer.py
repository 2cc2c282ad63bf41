"""Writes a checkpoint as one GGUF file, a few rows at a time.

The gguf package's writer takes only whole tensors, and opens the file itself.
"""

import struct
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from llathe.atomic import replacing
from llathe.errors import ModelError
from llathe.formats.checkpoint import Checkpoint
from llathe.formats.gguf_reader import ARRAY, BOOL, NUMBERS, STRING
from llathe.formats.tensor import Bytes, Tensor

VERSION, ALIGNMENT = 3, 32
CHUNK_WEIGHTS = 2**19
KINDS = {np.dtype(bool if kind == BOOL else name): kind for kind, name in NUMBERS.items()}
PYTHON_NUMBERS = {int: np.uint32, float: np.float32}

Chunk = tuple[Tensor, int, Bytes]


def write_gguf(
    path: Path,
    checkpoint: Checkpoint,
    threads: int = 1,
    advance: Callable[[Tensor, int], None] = lambda tensor, rows: None,
) -> None:
    """Write atomically, with `threads` reading ahead. `advance(tensor, rows)` reports progress."""
    header = _header(checkpoint)
    chunks = _read_ahead(checkpoint.tensors.values(), threads)
    with replacing(path) as file, closing(chunks):
        file.write(header + bytes(-len(header) % ALIGNMENT))
        for tensor, stop, rows in chunks:
            file.write(rows.data)
            if stop == tensor.rows:
                file.write(bytes(-tensor.nbytes % ALIGNMENT))
            advance(tensor, len(rows))


def _read_ahead(tensors: Iterable[Tensor], threads: int) -> Generator[Chunk, None, None]:
    """Every tensor's rows in order, as chunks of (tensor, end row, bytes) read on `threads`."""

    def read(tensor: Tensor, start: int, stop: int) -> Chunk:
        return tensor, stop, tensor.read(start, stop)

    pending: deque[Future[Chunk]] = deque()
    executor = ThreadPoolExecutor(threads, "llathe writer")
    try:
        for tensor in tensors:
            step = CHUNK_WEIGHTS // tensor.columns or 1
            for start in range(0, tensor.rows, step):
                pending.append(executor.submit(read, tensor, start, min(start + step, tensor.rows)))
                if len(pending) > 4 * threads:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def _header(checkpoint: Checkpoint) -> bytes:
    metadata, tensors = checkpoint.metadata, checkpoint.tensors
    parts = [b"GGUF", struct.pack("<IQQ", VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        try:
            parts += [_string(key), _value(value)]
        except (OverflowError, UnicodeError):
            raise ModelError(f"{checkpoint.path}: GGUF cannot hold the value of {key}") from None
    offset = 0
    for name, tensor in tensors.items():
        rank, sizes = len(tensor.shape), reversed(tensor.shape)
        parts += [_string(name), struct.pack(f"<I{rank}QIQ", rank, *sizes, tensor.type.id, offset)]
        offset += tensor.nbytes + -tensor.nbytes % ALIGNMENT
    return b"".join(parts)


def _value(value: Any) -> bytes:
    """Encode a metadata value and its GGUF type, which follows from its Python type."""
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    numbers = np.asarray(value, PYTHON_NUMBERS.get(type(value)))
    if numbers.ndim:
        return struct.pack("<IIQ", ARRAY, KINDS[numbers.dtype], len(numbers)) + numbers.tobytes()
    return struct.pack("<I", KINDS[numbers.dtype]) + numbers.tobytes()


def _string(text: str) -> bytes:
    data = text.encode()
    return len(data).to_bytes(8, "little") + data
