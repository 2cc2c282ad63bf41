"""llama.cpp's infill sampler, which ends a completion where the model becomes unsure."""

from collections import defaultdict
from collections.abc import Collection

from llathe.text import Tokenizer

END_PREFERENCE = 3
LEAST_PROBABILITY = 0.2


def infill_survivors(
    ranked: dict[int, float], tokenizer: Tokenizer, ends: Collection[int]
) -> list[int]:
    """The tokens to keep of {token: probability}, the best first. Empty if the answer must end."""
    ending = sum(p for token, p in ranked.items() if token in ends)
    if END_PREFERENCE * ending * len(ranked) > 1 - ending:
        return [token for token in ranked if token in ends]
    merged = _merge_prefixes(ranked, tokenizer)
    kept = {token: p for token, p in merged.items() if p >= LEAST_PROBABILITY or token in ends}
    if not (texts := sum(token not in ends for token in kept)):
        return []
    least = sum(kept.values()) / (texts + 1)
    return [token for token, p in kept.items() if p >= least or token in ends]


def _merge_prefixes(ranked: dict[int, float], tokenizer: Tokenizer) -> dict[int, float]:
    """Where one token's text starts another's, the likelier takes the probability of both."""
    pieces = {token: tokenizer.piece(token) for token in ranked if not tokenizer.is_control(token)}
    starting = defaultdict(list)
    for token, piece in pieces.items():
        for length in range(1, len(piece) + 1):
            starting[piece[:length]].append(token)
    merged = dict(ranked)
    for short, piece in pieces.items():
        for long in starting[piece]:
            if long != short and short in merged and long in merged:
                winner, loser = (long, short) if merged[long] > merged[short] else (short, long)
                merged[winner] += merged.pop(loser)
    return merged
