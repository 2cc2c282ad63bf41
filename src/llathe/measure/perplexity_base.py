"""llama-perplexity's --kl-divergence-base file: a text's tokens, and a model's predictions.

A header and the tokens come first. Then each scored position has its log-probabilities as 16-bit
codes, on an even scale from the largest down to 16 below it.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from llathe.atomic import replacing
from llathe.errors import ModelError, RequestError
from llathe.formats.file import ModelFile
from llathe.formats.tensor import Floats
from llathe.measure.perplexity import FLOOR, LEAST_CONTEXT, Ids, scored_tokens

MAGIC = b"_logits_"
HEADER = struct.Struct("=8siii")
"""The magic, the tokens in a chunk, the vocabulary's size and the number of chunks."""


def _row_bytes(vocabulary: int) -> int:
    """A scale and a floor in f32, and an even number of codes."""
    return 8 + 2 * (vocabulary + vocabulary % 2)


@contextmanager
def write_base(path: Path, chunks: Ids, vocabulary: int) -> Iterator[Callable[[Floats], None]]:
    """Gives a function to call with each chunk's log-probabilities in turn."""
    if path.is_file() and ModelFile(path).head(len(MAGIC)) not in (MAGIC, b""):
        raise RequestError(f"{path} exists and is not a base file: write to another")
    data = np.zeros(_row_bytes(vocabulary), np.uint8)

    def add(rows: Floats) -> None:
        for row in rows:
            peak = row.max()
            floor = max(row.min(), peak + FLOOR)
            scale = (peak - floor) / 65535
            data[:8].view(np.float32)[:] = scale, floor
            codes = np.rint((np.maximum(row, floor) - floor) / (scale or 1))
            data[8:].view(np.uint16)[:vocabulary] = codes
            file.write(data.data)

    with replacing(path) as file:
        file.write(HEADER.pack(MAGIC, chunks.shape[1], vocabulary, len(chunks)) + chunks.tobytes())
        yield add


class Base:
    """An open base file, whose `chunks` [chunks, context] are ids within its `vocabulary`."""

    def __init__(self, path: Path) -> None:
        self._file = file = ModelFile(path)
        if file.head(len(MAGIC)) != MAGIC:
            raise ModelError(f"{path} is not a base file, as --kl-divergence-base writes them")
        file.require(HEADER.size, "the header")
        _, context, vocabulary, count = HEADER.unpack(file.head(HEADER.size))
        if context < LEAST_CONTEXT or vocabulary < 1 or count < 1:
            raise ModelError(
                f"{path} is damaged: it claims {count} chunks of {context} tokens "
                f"from a vocabulary of {vocabulary}"
            )
        self.vocabulary: int = vocabulary
        self._start = HEADER.size + 4 * count * context
        file.require(self._start, "the text")
        self.chunks: Ids = (
            file.read(HEADER.size, 4 * count * context).view(np.int32).reshape(count, context)
        )
        self._rows = len(scored_tokens(self.chunks[0]))
        file.require(self._start + count * self._rows * _row_bytes(vocabulary), "the last chunk")
        if not 0 <= self.chunks.min() <= self.chunks.max() < vocabulary:
            raise ModelError(f"{path} is damaged: its text has ids outside its vocabulary")

    def rows(self, chunk: int) -> Iterator[Floats]:
        """The log-probabilities at each scored position of a chunk."""
        size = _row_bytes(self.vocabulary)
        for row in range(chunk * self._rows, (chunk + 1) * self._rows):
            data = self._file.read(self._start + row * size, size)
            scale, floor = data[:8].view(np.float32)
            if not (0 <= scale <= 1 and -64 <= floor <= floor + 65535 * scale <= 1e-3):
                raise ModelError(f"{self._file.path} is damaged in chunk {chunk + 1}")
            yield data[8:].view(np.uint16)[: self.vocabulary] * scale + floor
