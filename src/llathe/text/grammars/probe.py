"""Asks llguidance what it makes of a small schema."""

import json
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from llathe.text.grammars.native import native_call

if TYPE_CHECKING:
    from llguidance import LLTokenizer


def forced_text(schema: dict[str, Any]) -> str | None:
    """The text that every answer starts with, or None if llguidance cannot use the schema."""
    return _forced_text(json.dumps(schema))


@lru_cache(maxsize=256)
def _forced_text(schema: str) -> str | None:
    from llguidance import LLMatcher

    with native_call():
        matcher = LLMatcher(_bytes(), f"start: %json {schema}", log_level=0)
        text = matcher.compute_ff_bytes().decode(errors="ignore")
    return None if matcher.is_error() else text


@cache
def _bytes() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
