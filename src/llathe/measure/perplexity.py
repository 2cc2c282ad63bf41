"""Perplexity, and KL divergence from a base model, by llama-perplexity's method.

A text is cut into chunks that are run apart. Only the second half of each is scored, so that every
prediction has some context.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from llathe.api import Model
from llathe.errors import RequestError
from llathe.formats.tensor import Floats
from llathe.text import Tokenizer

Ids = NDArray[np.int32]
LEAST_CONTEXT = 3
FLOOR = -16
"""Log-probabilities below this are too small to count, and a base file does not keep them."""

COMPARISON = np.dtype(
    [(name, np.float64) for name in ("loss", "base_loss", "divergence", "same_top")]
)
"""Of one position. A loss is the next token's negative log-probability."""


def cut_text(tokenizer: Tokenizer, text: str, context: int) -> Ids:
    """Tokenize into [chunks, context], without a final newline or a last partial chunk."""
    tokens = tokenizer.encode(text.removesuffix("\n"), bos=tokenizer.wants_bos)
    if len(tokens) < 2 * context:
        raise RequestError(
            f"the text has {len(tokens)} tokens, but chunks of {context} need at least "
            f"{2 * context}: give a longer text or a smaller -c"
        )
    return np.array(tokens[: len(tokens) - len(tokens) % context], np.int32).reshape(-1, context)


def scored_tokens(chunk: Ids) -> Ids:
    return chunk[len(chunk) // 2 + 1 :]


def predict(model: Model, tokenizer: Tokenizer, chunk: Ids) -> Floats:
    """Log-probabilities [scored tokens, vocabulary]. A BOS takes the first token's place."""
    tokens = chunk[:-1].tolist()
    if tokenizer.wants_bos:
        tokens[0] = tokenizer.bos
    rows = model.logits(tokens, len(chunk) // 2)
    for row in rows:  # One at a time, they stay in the processor's cache.
        row -= row.max()
        row -= np.log(np.exp(row).sum())
    return rows


def losses(rows: Floats, chunk: Ids) -> NDArray[np.float64]:
    return -rows[np.arange(len(rows)), scored_tokens(chunk)].astype(np.float64)


def compare(rows: Floats, base_rows: Iterable[Floats], chunk: Ids) -> NDArray[np.void]:
    """A COMPARISON for each row of log-probabilities."""

    def positions() -> Iterator[tuple[float, float, float, bool]]:
        for row, base, token in zip(rows, base_rows, scored_tokens(chunk), strict=True):
            likely = np.flatnonzero(base > FLOOR)
            kept = base[likely]
            divergence = (np.exp(kept) * (kept - row[likely])).sum(dtype=np.float64)
            yield -row[token], -base[token], divergence, row.argmax() == base.argmax()

    return np.fromiter(positions(), COMPARISON)
