"""Constrained decoding with llguidance: masks the tokens that would break a schema or grammar."""

import json
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from llathe.errors import RequestError
from llathe.formats.tensor import Floats
from llathe.text.checks import check_text
from llathe.text.gbnf import to_lark
from llathe.text.grammars.lark import Lark
from llathe.text.grammars.schema import Schema
from llathe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Room for indentation, but not for a model that would write white space for ever.
_JSON_WHITE_SPACE = r" |\n[ \t]{0,20}"

# Row b is what the eight bits of byte b add to their logits.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_PENALTIES = np.where(_BITS, 0, -np.inf).astype(np.float32)


class Constraint:
    """One reply's grammar state. End tokens are allowed only where the text may end."""

    def __init__(self, matcher: "LLMatcher", size: int) -> None:
        self._matcher, self._size = matcher, size

    def mask(self, logits: Floats) -> None:
        """Set the logits [vocabulary] of the tokens that may not come next to -inf."""
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        size = min(self._size, len(logits))
        logits[:size] += _PENALTIES.take(allowed, axis=0).ravel()[:size]
        logits[size:] = -np.inf

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._size)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"the output cannot follow its constraint: {_cause(self._matcher)}")


class Constraints:
    """Compiles constraints for one model. Its vocabulary is indexed when the first one is."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._index: LLTokenizer | None = None

    def compile(
        self,
        json_schema: Schema | Mapping[str, Any] | str | None = None,
        grammar: str | None = None,
    ) -> Constraint:
        """From a schema, as a mapping or as JSON text, or else from a GBNF grammar."""
        from llguidance import LLMatcher, LLParserLimits

        if (json_schema is None) == (grammar is None):
            raise RequestError("give either json_schema or grammar")
        if grammar is None:
            name, source = "JSON schema", f"start: {_schema_rule(json_schema)}"
        elif isinstance(grammar, Lark):
            rules = [f"{rule}: {_schema_rule(schema)}" for rule, schema in grammar.schemas.items()]
            name, source = "grammar", "\n".join([grammar, *rules])
        else:
            name, source = "grammar", to_lark(check_text(grammar, "grammar"))
        with self._lock:
            self._index = self._index or _index_tokens(self._tokenizer)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._index, source, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # A grammar that nothing matches fails here.
        if matcher.is_error():
            raise RequestError(f"the {name} cannot be used: {_cause(matcher)}")
        return Constraint(matcher, self._tokenizer.size)


def _schema_rule(given: object) -> str:
    terms = given if isinstance(given, Schema) else Schema(given)
    try:
        schema = json.loads(terms.value) if isinstance(terms.value, str) else terms.value
        if not isinstance(schema, Mapping):
            raise TypeError(f"it is {schema!r:.40}")
        root = terms.root or {}
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
        options = {"whitespace_pattern": _JSON_WHITE_SPACE}
        return "%json " + json.dumps({**shared, **schema, "x-guidance": options}, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"json_schema must be a JSON object: {error}") from None


class _Tokens:
    """Adapts a tokenizer to llguidance's interface."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id, self.bos_token_id = min(tokenizer.end_tokens), tokenizer.bos
        self.tokens = tokenizer.pieces()
        self.special_token_ids = [
            token
            for token in range(tokenizer.size)
            if tokenizer.is_control(token) or token in tokenizer.end_tokens
        ]
        self._bytes = {piece[0]: i for i, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize text that the grammar forces, as the model would expect to see it."""
        ids = self._tokenizer.encode_fragment(data.decode())
        if b"".join(self.tokens[token] for token in ids) == data:
            return ids
        return [self._bytes[byte] for byte in data if byte in self._bytes]  # It was normalized.


def _index_tokens(tokenizer: Tokenizer) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    if not tokenizer.end_tokens:
        raise RequestError("the model has no end token, so its output cannot be constrained")
    return LLTokenizer(TokenizerWrapper(_Tokens(tokenizer)), eos_token=sorted(tokenizer.end_tokens))


def _cause(matcher: "LLMatcher") -> str:
    error = " ".join(matcher.get_error().removesuffix("<non-verbose/>").split())
    return error.replace("NoExtensionBias", "no token is allowed")[:300]
