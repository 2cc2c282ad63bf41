"""Reads SentencePiece's `tokenizer.model`, a protocol buffer.

Only a few fields matter, which is too little to depend on protobuf or sentencepiece for.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llathe.errors import ModelError
from llathe.formats.file import ModelFile
from llathe.text.vocabulary import Prefix, TokenType, Vocabulary

# Field numbers, message by message.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _BPE = 3, 2
_CHARACTER_MAP, _ADD_PREFIX, _COLLAPSE_SPACES = 2, 3, 4


def read_sentencepiece(path: Path) -> Vocabulary:
    file = ModelFile(path)
    file.refuse_wrong_format()
    data = file.head(file.size)
    try:
        model = [(number, dict(_fields(value))) for number, value in _fields(data)]
        pieces = [message for number, message in model if number == _PIECE]
        tokens = [piece[_TEXT].decode() for piece in pieces]
        scores = [struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces]
        trainer, normalizer = dict(model)[_TRAINER], dict(model)[_NORMALIZER]
    except (LookupError, ValueError, TypeError, AttributeError, struct.error):
        raise ModelError(f"{path} is cut short or is not a SentencePiece model") from None
    if trainer.get(_ALGORITHM) != _BPE:
        raise ModelError(f"{path} is not a BPE model, the only kind of SentencePiece supported")
    if normalizer.get(_CHARACTER_MAP) or normalizer.get(_COLLAPSE_SPACES, True):
        raise ModelError(f"{path} declares a normalizer, which is not supported")
    return Vocabulary(
        tokens=tokens,
        kinds=[piece.get(_KIND, TokenType.NORMAL) for piece in pieces],
        scores=scores,
        prefix=Prefix.ALWAYS if normalizer.get(_ADD_PREFIX, True) else Prefix.NEVER,
        wants_bos=True,
    )


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """A message's fields by number: integers, and bytes for everything else."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        number, wire = divmod(tag, 8)
        if wire == 0:
            value, at = _varint(data, at)
            yield number, value
        else:
            length, at = _varint(data, at) if wire == 2 else ({1: 8, 5: 4}[wire], at)
            if at + length > len(data):
                raise ValueError("a field runs past the end")
            yield number, data[at : at + length]
            at += length


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 127) << 7 * index
        if data[at + index] < 128:
            return value, at + index + 1
    raise ValueError("an integer is too long")
