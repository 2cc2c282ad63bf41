"""Token healing: a prompt that ends inside a word gives its last tokens back, to be drawn again.

A model has hardly ever seen " th" followed by "e", since its training text had " the" as one token.
So " th" is taken off the prompt, and the answer must start with a token whose text starts so.
"""

from bisect import bisect_left
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from llathe.text import Tokenizer

MOST_HEALED = 8


def split_tail(tokenizer: Tokenizer, tokens: list[int]) -> tuple[list[int], tuple[int, ...]]:
    """`tokens` as a start and a tail: the longest end whose text a longer token starts with."""
    vocabulary, text, cut = _vocabulary(tokenizer), b"", len(tokens)
    for index in reversed(range(len(tokens))[-MOST_HEALED:]):
        if not 0 <= tokens[index] < tokenizer.size or not vocabulary.is_text[tokens[index]]:
            break
        text = tokenizer.piece(tokens[index]) + text
        found = vocabulary.starting_with(text)
        if found and tokenizer.piece(found[-1]) != text:
            cut = index
    return tokens[:cut], tuple(tokens[cut:])


def healing_tokens(tokenizer: Tokenizer, tail: Sequence[int], answer: Sequence[int]) -> list[int]:
    """The tokens that may follow `answer`, or none if it has written the text of `tail` again.

    They are those that cover all that is left of it, and the tail's own next token. Other short
    ones would lead to spellings that the model has never seen.
    """
    if len(answer) >= len(tail) or tuple(answer) != tuple(tail[: len(answer)]):
        return []
    left = tail[len(answer) :]
    return [left[0], *_vocabulary(tokenizer).starting_with(b"".join(map(tokenizer.piece, left)))]


class _Vocabulary:
    """The tokens that plain text can encode to, sorted by their bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = tokenizer.pieces()
        self.is_text = [
            bool(piece)
            and not tokenizer.is_control(token)
            and tokenizer.marker(piece.decode(errors="replace")) != token
            for token, piece in enumerate(pieces)
        ]
        texts = (token for token, is_text in enumerate(self.is_text) if is_text)
        self._tokens = sorted(texts, key=pieces.__getitem__)
        self._pieces = [pieces[token] for token in self._tokens]

    def starting_with(self, text: bytes) -> list[int]:
        first = bisect_left(self._pieces, text)
        stop = bisect_left(self._pieces, True, first, key=lambda x: not x.startswith(text))
        return self._tokens[first:stop]


_vocabularies: WeakKeyDictionary[Tokenizer, _Vocabulary] = WeakKeyDictionary()


def _vocabulary(tokenizer: Tokenizer) -> _Vocabulary:
    if tokenizer not in _vocabularies:
        _vocabularies[tokenizer] = _Vocabulary(tokenizer)
    return _vocabularies[tokenizer]
