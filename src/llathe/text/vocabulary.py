"""A tokenizer's data, whatever its source."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, field
from enum import Enum, IntEnum
from typing import Literal

from llathe.frozen import Frozen
from llathe.text.pre_tokenizers import PreTokenizer

SPACE = "▁"
"""How SentencePiece writes a space."""
_MOST_TOKENS = 1 << 22


class TokenType(IntEnum):
    """The types of tokens, as GGUF and SentencePiece both number them."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Prefix(Enum):
    """Where a space is added before text: SentencePiece's dummy prefix, or `add_prefix_space`."""

    NEVER = "never"
    ALWAYS = "always"  # at the start and after each special token
    UNLESS_SPACED = "unless spaced"  # likewise, unless a space is there already
    FIRST = "first"  # at the start alone, unless a space is there already


class WordPiece(Frozen):
    """The options of BERT's normalizer."""

    lowercases: bool = True
    strips_accents: bool = True
    splits_ideographs: bool = True


class Unigram(Frozen):
    """The options of SentencePiece's normalizer."""

    character_map: bytes = b""
    collapses_spaces: bool = True


class Vocabulary(Frozen, eq=False):
    """Without an `algorithm`, it is BPE: over bytes if there is a `pre_tokenizer`, and else
    SentencePiece's over characters.
    """

    __repr__ = object.__repr__  # Its fields would list every token.

    _: KW_ONLY
    tokens: Sequence[str]
    kinds: Sequence[int]
    algorithm: WordPiece | Unigram | None = None
    pre_tokenizer: PreTokenizer | None = None
    merges: Sequence[str] | None = None
    """Pairs such as "t he", in the order that they merge. Without them, `scores` decide."""
    scores: Sequence[float] = ()
    prefix: Prefix = Prefix.NEVER
    normal_form: Literal["NFC", "NFD", "NFKC", "NFKD"] | None = None
    strip_before: frozenset[int] = frozenset()
    strip_after: frozenset[int] = frozenset()
    """Special tokens that swallow the white space beside them."""
    roles: Mapping[str, int] = field(default_factory=dict)
    """The ids of those of `ROLES` that the model has."""
    other_ends: Sequence[int] = ()
    infill: Sequence[int] = ()
    """The prefix, suffix and middle markers, if the file declares all three."""
    wants_bos: bool = False
    closing: int | None = None
    """The token that follows each text that an embedder or a reranker reads."""
    doubles_closing: bool = False
    """Whether it stands twice between the texts of a pair, as in RoBERTa."""
    chat_template: str | None = None
    tool_template: str | None = None
    """Some models have a second chat template, for conversations with tools."""


ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
"""Hugging Face's names and GGUF's."""


def padding_token(index: int) -> str:
    return f"[PAD{index}]"


def type_bytes(tokens: Sequence[str], kinds: Sequence[int]) -> list[int]:
    """The kinds, with SentencePiece's tokens for bytes typed as such."""
    spelled = {f"<0x{byte:02X}>" for byte in range(256)}
    pairs = zip(tokens, kinds, strict=True)
    return [TokenType.BYTE if token in spelled else kind for token, kind in pairs]


def list_tokens(tokens: Mapping[int, str]) -> tuple[list[str], list[int]]:
    """Tokens and their kinds as lists, with padding in any gaps."""
    if not 0 <= min(tokens) <= max(tokens) < _MOST_TOKENS:
        raise ValueError(f"token ids run from {min(tokens)} to {max(tokens)}")
    ids = range(max(tokens) + 1)
    normal, unused = int(TokenType.NORMAL), int(TokenType.UNUSED)
    return (
        [tokens[index] if index in tokens else padding_token(index) for index in ids],
        [normal if index in tokens else unused for index in ids],
    )
