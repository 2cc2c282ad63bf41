"""Snapshots of an engine's counters and requests, for monitoring. They hold no user text."""

from dataclasses import dataclass
from typing import Literal

State = Literal["waiting", "prompt", "decoding", "ended"]


@dataclass
class Counters:
    """Totals since the engine started.

    A step that has any prompt tokens counts wholly as `prompt_seconds`. `guessed_tokens` are draft
    tokens.
    """

    requests: int = 0
    cancelled_requests: int = 0
    failed_requests: int = 0
    preemptions: int = 0
    steps: int = 0
    computed_prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    guessed_tokens: int = 0
    accepted_tokens: int = 0
    prompt_seconds: float = 0
    decode_seconds: float = 0


@dataclass(frozen=True)
class Progress:
    """One request's progress. `computed_tokens` are those in the KV cache, cache hits included."""

    id: int
    state: State
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int
    generated_tokens: int


@dataclass(frozen=True)
class Status:
    """The engine's load: its requests, and its KV cache pages. Those neither used nor cached are
    free.
    """

    running: int
    waiting: int
    pages: int
    used_pages: int
    cached_pages: int
    page_size: int
    counters: Counters
