"""Byte-pair encoding of plain text, in its byte-level and its SentencePiece form.

The tokenizers package would slow every start: importing it and building SmolLM2's tokenizer takes
120 ms, against 40 ms here. Nor does it merge by scores, as GGUF's SentencePiece vocabularies do.
"""

import heapq
import re
import unicodedata
from collections.abc import Callable, Collection
from functools import cached_property, lru_cache

from llathe.errors import ModelError
from llathe.text.vocabulary import SPACE, TokenType, Vocabulary

# Byte-level tokens write the bytes that do not print as the characters from 256 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_SPELL = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}
_UNSPELL = {character: byte for byte, character in _SPELL.items()}
_ALPHABET = frozenset(chr(_SPELL.get(byte, byte)) for byte in range(256))

_CACHED_WORDS, _CACHED_LENGTH = 8192, 64


def spell(data: bytes) -> str:
    """Bytes as a byte-level vocabulary writes them."""
    return data.decode("latin-1").translate(_SPELL)


def merge(word: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """BPE on one word: merge adjacent symbols, lowest rank first and then leftmost.

    It starts from characters and ends when no pair has a rank. A heap keeps this O(n log n).
    """
    # A symbol lives at the index of its first character, so its length leads to the next one.
    symbols = list(word)
    previous = list(range(-1, len(word)))
    pairs: list[tuple[float, int, int, int]] = []

    def offer(start: int, middle: int) -> None:
        if start >= 0 and middle < len(word):
            order = rank(symbols[start], symbols[middle])
            if order is not None:
                heapq.heappush(pairs, (order, start, middle, middle + len(symbols[middle])))

    for middle in range(1, len(word)):
        offer(middle - 1, middle)
    while pairs:
        _, start, middle, end = heapq.heappop(pairs)
        if len(symbols[start]) == middle - start and len(symbols[middle]) == end - middle:
            symbols[start], symbols[middle] = word[start:end], ""
            previous[end] = start
            offer(previous[start], start)
            offer(start, end)
    return [symbol for symbol in symbols if symbol]


class Encoder:
    """A BPE encoder of plain text, which never produces one of the `reserved` tokens."""

    def __init__(self, vocabulary: Vocabulary, reserved: Collection[str]) -> None:
        self._vocabulary = vocabulary
        tokens, merges = vocabulary.tokens, vocabulary.merges
        self._ids = dict(zip(tokens, range(len(tokens)), strict=True))
        for token in reserved:
            self._ids.pop(token, None)
        self._ranks = dict(zip(merges, range(len(merges)), strict=True)) if merges else {}
        self._rank = self._rank_by_score if merges is None else self._rank_by_merges
        self._encode_cached = lru_cache(_CACHED_WORDS)(self._encode_word)

    def encode(self, text: str) -> list[int]:
        vocabulary = self._vocabulary
        if vocabulary.normal_form:
            text = unicodedata.normalize(vocabulary.normal_form, text)
        if vocabulary.pre_tokenizer:
            words = vocabulary.pre_tokenizer.split(text)
        else:
            words = self._word_start.split(text.replace(" ", SPACE))
        ids: list[int] = []
        for word in words:
            ids += (self._encode_cached if len(word) <= _CACHED_LENGTH else self._encode_word)(word)
        return ids

    @cached_property
    def _word_start(self) -> re.Pattern[str]:
        """Where SentencePiece text can be cut with no change in its ids: no token spans there."""
        joined = " ".join(self._vocabulary.tokens)
        inside = set(re.findall(f"(?<=[^ {SPACE}]){SPACE}(?<=(.).)", joined, re.DOTALL))
        return re.compile(f"(?<=[^{SPACE}{re.escape(''.join(inside))}])(?={SPACE})")

    def _encode_word(self, word: str) -> tuple[int, ...]:
        if pre_tokenizer := self._vocabulary.pre_tokenizer:
            word = spell(word.encode())
            if pre_tokenizer.ignore_merges and word in self._ids:
                return (self._ids[word],)
        ids = []
        for symbol in merge(word, self._rank):
            ids += [self._ids[symbol]] if symbol in self._ids else self._fall_back(symbol)
        return tuple(ids)

    def _fall_back(self, symbol: str) -> list[int]:
        if self._vocabulary.pre_tokenizer:
            # Some vocabularies lack a few bytes, and their models were trained without them.
            return [self._ids[character] for character in symbol if character in self._ids]
        spelled = [f"<0x{byte:02X}>" for byte in symbol.replace(SPACE, " ").encode()]
        if all(token in self._ids for token in spelled):
            return [self._ids[token] for token in spelled]
        if "unk" not in self._vocabulary.roles:
            raise ModelError(f"the vocabulary has no tokens for {symbol!r}")
        return [self._vocabulary.roles["unk"]]

    def _rank_by_merges(self, left: str, right: str) -> float | None:
        return self._ranks.get(f"{left} {right}")

    def _rank_by_score(self, left: str, right: str) -> float | None:
        index = self._ids.get(left + right)
        return None if index is None else -self._vocabulary.scores[index]


def token_bytes(vocabulary: Vocabulary, index: int) -> bytes:
    """The text that a token stands for, which may be a part of a character."""
    token, kind = vocabulary.tokens[index], vocabulary.kinds[index]
    if vocabulary.pre_tokenizer and kind == TokenType.NORMAL and _ALPHABET.issuperset(token):
        return token.translate(_UNSPELL).encode("latin-1")
    if kind == TokenType.UNUSED:
        return b""
    if kind == TokenType.BYTE and re.fullmatch("<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    if not vocabulary.pre_tokenizer and kind != TokenType.CONTROL:
        token = token.replace(SPACE, " ")
    return token.encode(errors="replace")
