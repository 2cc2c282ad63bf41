"""DRY ("don't repeat yourself"): a penalty on each token that would extend a repeated sequence."""

import math
from collections.abc import Iterator, Sequence

from llathe.engine.options import Options
from llathe.engine.sampling.kernels import LARGEST_LOGIT
from llathe.text import Tokenizer

# llama.cpp cuts a breaker to this many bytes, and what follows its first token to this many tokens.
BREAKER_BYTES, BREAKER_TOKENS = 40, 20


class Dry:
    """The penalties of one request. A repetition cannot reach back past a sequence breaker."""

    def __init__(self, options: Options, tokenizer: Tokenizer) -> None:
        self._options, self._tokenizer = options, tokenizer
        self._breakers = [text.encode()[:BREAKER_BYTES] for text in options.dry_sequence_breakers]
        self._known_tails: dict[int, list[list[int]]] = {}

    @staticmethod
    def is_on(options: Options) -> bool:
        return bool(options.dry_multiplier and options.dry_base >= 1 and options.dry_penalty_last_n)

    def penalties(self, history: Sequence[int]) -> dict[int, float]:
        """What to subtract from the logits of the tokens that might follow `history`."""
        options, allowed = self._options, self._options.dry_allowed_length
        count = options.dry_penalty_last_n
        backwards = list(history if count < 0 else history[-count:])[::-1]
        if len(backwards) <= allowed or (limit := self._since_breaker(backwards)) < allowed:
            return {}
        longest = {} if allowed else dict.fromkeys(backwards[:-1], 0)
        for distance, length in _repeats(backwards):
            if length >= allowed:
                token = backwards[distance - 1]
                longest[token] = max(longest.get(token, 0), min(length, limit))
        base = options.dry_base
        most = int(math.log(LARGEST_LOGIT, base)) if base > 1 else 0
        return {
            token: options.dry_multiplier * base ** min(length - allowed, most)
            for token, length in longest.items()
            if token < self._tokenizer.size and [] not in self._tails(token)
        }

    def _since_breaker(self, backwards: list[int]) -> int:
        """How many tokens have followed the last breaker."""
        for distance, token in enumerate(backwards):
            for tail in self._tails(token):
                if len(tail) <= distance and backwards[distance - len(tail) : distance] == tail:
                    return distance - len(tail)
        return len(backwards)

    def _tails(self, token: int) -> list[list[int]]:
        """For each breaker that begins in `token`, the tokens that complete it, backwards. The
        longest is first.
        """
        if token not in self._known_tails:
            piece = self._tokenizer.piece(token) if token < self._tokenizer.size else b""
            tails: list[list[int]] = []
            for breaker in self._breakers:
                if breaker in piece:
                    tails.append([])
                    continue
                for cut in range(1, len(breaker)):
                    # The rest of a split character is no text that could be tokenized.
                    if piece.endswith(breaker[:cut]) and not 0x80 <= breaker[cut] < 0xC0:
                        rest = self._tokenizer.encode_fragment(
                            breaker[cut:].decode(errors="ignore")
                        )
                        tails.append(rest[:BREAKER_TOKENS][::-1])
            self._known_tails[token] = sorted(tails, key=len, reverse=True)
        return self._known_tails[token]


def _repeats(tokens: list[int]) -> Iterator[tuple[int, int]]:
    """(offset, length) wherever the start of `tokens` comes again: the Z algorithm."""
    lengths: dict[int, int] = {}
    left = right = 0  # The match that reaches furthest.
    for offset in [at for at, token in enumerate(tokens) if token == tokens[0]][1:]:
        length = min(lengths[offset - left], right - offset) if offset < right else 0
        while offset + length < len(tokens) and tokens[length] == tokens[offset + length]:
            length += 1
        if offset + length > right:
            left, right = offset, offset + length
        lengths[offset] = length
        yield offset, length
